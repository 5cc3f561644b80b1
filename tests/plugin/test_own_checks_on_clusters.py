"""The fixture in a live run on several nodes, which a model of the network stands in for."""

import pytest

from pytest_fabric.run.target import Target
from tests.support.simulator.model import Model

THRESHOLDS = "bandwidth: {pcie: {between: host, floor: 1 GB/s, min_samples: 30}}"


@pytest.fixture
def run_on(project, in_process, monkeypatch):
    def run_on(model, source, *arguments):
        monkeypatch.setattr(Target, "agents", lambda self, env: model)
        project.write("fabric.yaml", THRESHOLDS)
        project.write("mine.py", source)
        return in_process("--fabric", f"--fabric-hosts={','.join(model.nodes)}", *(arguments or ("suites", "mine.py")))

    return run_on


def test_the_figure_is_the_worst_of_the_cluster_or_of_the_node_that_is_named(run_on):
    run = run_on(
        Model([4]).slow_pair("n3", "n4", 0.2),
        """
        from pytest import approx

        def test_it(fabric):
            assert fabric.bandwidth(between="nodes").value == approx(10e9, rel=0.05)
            by_node = [fabric.bandwidth(between="nodes", node=node).value for node in fabric.nodes]
            assert by_node == approx([50e9, 50e9, 10e9, 10e9], rel=0.05)
            assert fabric.collective(op="sendrecv", size="1 GB", scope="pairs", statistic="p50").value > 0.09
            assert fabric.bandwidth(between="halves").value > 9e9
        """,
    )
    assert (run.status, run.verdict) == (0, "accept"), run.output
    assert len(run.records("scanned")) == 3


@pytest.mark.parametrize(
    ("fault", "verdict", "outcome"),
    [({"hanging": {("n2", "n3")}}, "inconclusive", "error"), ({"corrupting": {"n3"}}, "reject", "fail")],
)
@pytest.mark.parametrize("node", [None, "n2"])
def test_one_pair_without_a_sound_figure_leaves_the_scan_without_one(run_on, fault, verdict, outcome, node):
    source = f"def test_it(fabric): print('got', fabric.bandwidth(between='nodes', node={node!r}))"
    run = run_on(Model([4], **fault), source, "mine.py")
    [result] = run.summary["checks"]
    assert (run.status, run.verdict, result["outcome"]) == (1, verdict, outcome)
    assert "got Figure" not in run.output


@pytest.mark.parametrize("arguments", [("mine.py", "suites"), ("suites", "mine.py", "-k", "n1 or mine")])
def test_each_node_is_measured_once_whoever_asks_first_and_the_suites_get_their_samples(run_on, arguments):
    run = run_on(Model([3]), "def test_it(fabric): fabric.bandwidth(between='host')", *arguments)
    assert run.status == 0, run.output
    assert sorted(record["nodes"] for record in run.records("measurement")) == [["n1"], ["n2"], ["n3"]]
    assert run.checks["pcie-quiet-n1"]["samples"] >= 30
