"""What the nodes say of their own place reaches the switch map and the findings."""

import pytest

from pytest_fabric.cluster.launchers.switches import load_switches
from pytest_fabric.errors import InputError
from pytest_fabric.report.terminal import terminal_lines
from pytest_fabric.run.target import Target
from tests.support.agents import site_of
from tests.support.kubernetes_nodes import LEAF, nodes_json
from tests.support.simulator import simulation
from tests.support.simulator.model import Model

LIMITS = "bandwidth: {rails: {between: nodes, floor: 300 Gb/s}}"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Four nodes, of which n3 is slow, and n4 says nothing of its place."""
    folder, model = tmp_path_factory.mktemp("pods"), Model([2, 2], noise=0.001).slow_node("n3", 0.25)
    for number in (1, 2, 3):
        slurm = {"slurm_node": f"n{number}", "slurm_switches": ["top", f"s{number}"]}
        model.inventories[f"n{number}"] = {"kubernetes_node": f"gpu{number}", **slurm}
    simulation.measure(model, LIMITS, folder)
    return simulation.judge(folder).report


@pytest.fixture
def target(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return Target(site_of(hosts="n[1-4]", exec_template="env N={host}"), [], None, None)


def test_a_finding_names_the_pod_and_the_node_to_replace(report):
    [finding] = report.judgement.findings
    assert finding.nodes == ["n3"]
    assert finding.message.endswith(". n3 ran on the Kubernetes node gpu3.")
    assert ("Bad nodes: n3. To keep work off: kubectl cordon gpu3", None) in terminal_lines(report)


def test_without_another_map_the_nodes_slurm_variables_give_one(report, target):
    assert target.switches(report.evidence).paths == {"n1": ("top", "s1"), "n2": ("top", "s2"), "n3": ("top", "s3")}


def test_variables_that_were_copied_from_one_node_give_no_map(report, target, monkeypatch):
    monkeypatch.setitem(report.evidence.inventories, "n2", report.evidence.inventories["n1"])
    assert target.switches(report.evidence) is None


def test_pods_get_the_switches_of_their_nodes_once_they_are_surveyed(report, target, tmp_path):
    (tmp_path / "nodes.json").write_text(nodes_json({"gpu1": {LEAF: "a"}, "gpu3": {LEAF: "b"}, "n4": {LEAF: "b"}}))
    target.use_switch_map(load_switches(tmp_path / "nodes.json"))
    assert target.switches(report.evidence).paths == {"n1": ("a",), "n3": ("b",), "n4": ("b",)}

    (tmp_path / "nodes.json").write_text(nodes_json({"other": {LEAF: "a"}}))
    target.use_switch_map(load_switches(tmp_path / "nodes.json"))
    with pytest.raises(InputError, match="names none of this run's nodes, such as `gpu1`"):
        target.switches(report.evidence)
