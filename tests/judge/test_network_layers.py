"""A network layer measures the NICs, also where NCCL would take NVLink between the nodes."""

from itertools import count

import pytest

from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.cli import main
from pytest_fabric.judge.measured.old_nccl import with_old_nccl_hint
from pytest_fabric.run.stored import judge_folder
from tests.audit.runs import with_ports
from tests.cluster.scan import conftest as scan_fixtures
from tests.support.simulator.model import Model

simulate = scan_fixtures.simulate

LAYER = "extends: network-400g\n"
OFF = {"NCCL_MNNVL_ENABLE": "0"}
OWN_COLLECTIVE = "collectives: {sum: {op: all_reduce, size: 1 GiB, floor: {busbw: 1 GB/s}}}\n"
NVLINK = {"transport": "MNNVL", "nic": None, "gpudirect": True}
NIC = {"transport": "IB", "nic": "mlx5_1:1", "gpudirect": True}
RACK = {"state": "completed", "cluster": "00000001-0000-0000-0000-000000000001", "clique": 2}


@pytest.fixture
def written(tmp_path):
    numbers = count()

    def written(text):
        path = tmp_path / f"{next(numbers)}.yaml"
        path.write_text(text)
        return path

    return written


def trays(channels, rails=(0, 1)):
    """Their ranks log those channels, whatever the run's `env` says."""
    model = with_ports(Model([3], rails=2))
    model.channels = {(node, rail): channels for node in model.nodes for rail in rails}
    return model


def floors(run):
    return [result for result in run.results.values() if result.check.test == "test_floor"]


@pytest.mark.parametrize("layer", ["network-200g", "network-400g"])
def test_a_layer_turns_nvlink_between_nodes_off(written, layer):
    assert load_thresholds(written(f"extends: [gb200-nvl72, {layer}]")).env == OFF


@pytest.mark.parametrize(
    "entry",
    [
        OWN_COLLECTIVE,
        "step_time: {job: {workload: ddp-v1, budget: {p95: 1 s}}}\n",
        "bandwidth: {trays: {between: nodes, floor: 40 GB/s, transport: MNNVL}}\n",
        "bandwidth: {trays: {between: nodes, floor: 600 GB/s}}\n",
        "bandwidth: {rails: null, bisection: null}\n" + OWN_COLLECTIVE,
    ],
)
def test_a_layer_leaves_nvlink_to_a_files_other_entries_unless_the_file_turns_it_off(written, entry):
    thresholds = load_thresholds(written(LAYER + entry + "env: {NCCL_IB_TC: 41}"))
    assert thresholds.env == {"NCCL_IB_TC": "41"}
    explicit = load_thresholds(written(LAYER + entry + "env: {NCCL_MNNVL_ENABLE: 0}"))
    assert explicit.env == load_thresholds(written(explicit.to_yaml())).env == OFF


def test_without_its_nics_only_the_variable_keeps_a_layer_off_nvlink_so_it_stays(written):
    assert load_thresholds(written(LAYER + OWN_COLLECTIVE + "topology: {nics: null, advisory: []}")).env == OFF


@pytest.mark.parametrize(
    "model",
    [lambda: trays([NVLINK]), lambda: trays([NVLINK], rails=[1]), lambda: trays([NVLINK, NIC], rails=[1])],
    ids=["every rank", "one rank", "one rank in part"],
)
@pytest.mark.parametrize(
    "change",
    ["", "topology: {advisory: [nics.distance, nics.errors]}", "topology: {nics: {distance: null}}"],
    ids=["as shipped", "advisory", "removed"],
)
def test_figures_over_nvlink_meet_no_floor_of_a_layer_and_blame_nobody(simulate, model, change):
    run = simulate(model(), LAYER + OWN_COLLECTIVE + change)
    assert (run.verdict, run.findings) == ("inconclusive", [])
    paths = [result for result in run.results.values() if result.check.test == "test_path"]
    assert len(paths) == (0 if change else 3)
    for result in [*paths, *(each for each in floors(run) if each.check.family == "bandwidth")]:
        assert result.outcome == "error"
        assert "NCCL_MNNVL_ENABLE: 0" in result.message
    assert run.results["bisection-quiet"].value is None
    assert run.results["sum-all_reduce-1GiB-busbw-quiet"].met


def test_cuts_alone_do_not_pass_over_nvlink(simulate):
    run = simulate(trays([NVLINK]), LAYER + "bandwidth: {rails: null, bisection: {required: true}}")
    assert (run.verdict, run.unmet["bisection-quiet"]) == ("inconclusive", "error")


def test_a_slow_node_is_still_rejected_where_other_pairs_took_nvlink(simulate):
    run = simulate(trays([NVLINK, NIC], rails=[1]).slow_node("n2", 0.3), LAYER)
    assert (run.verdict, run.causes) == ("reject", [("node", "n2")])


@pytest.mark.parametrize(
    "thresholds",
    [
        "bandwidth: {trays: {between: nodes, floor: 40 GB/s}}",
        "bandwidth: {trays: {between: nodes, floor: 40 GB/s, transport: MNNVL}}\ntopology: {nics: {distance: SYS}}",
    ],
)
def test_a_floor_that_is_not_about_the_nics_may_be_met_over_nvlink(simulate, thresholds):
    assert simulate(trays([NVLINK]), thresholds).verdict == "accept"


def test_a_rack_that_took_nvlink_in_place_of_the_named_transport_is_not_a_list_of_bad_nodes(simulate):
    model = trays([NVLINK])
    del model.channels["n3", 0], model.channels["n3", 1]
    run = simulate(model, "bandwidth: {rails: {between: nodes, floor: 300 Gb/s, transport: IB}}")
    assert run.causes == [("environment", "n1", "n2")]
    assert "NCCL_MNNVL_ENABLE: 0" in run.findings[0].hint


@pytest.mark.parametrize(
    ("fabric", "variables", "entry", "outcome"),
    [
        (RACK, {}, OWN_COLLECTIVE, "error"),
        (RACK, {}, "", "pass"),
        (RACK, OFF, OWN_COLLECTIVE, "pass"),
        (None, {}, OWN_COLLECTIVE, "pass"),
    ],
    ids=["NVLink is on", "the layer turns it off", "the nodes turn it off", "there is none"],
)
def test_a_silent_log_proves_the_nics_only_where_nvlink_cannot_be_taken(simulate, fabric, variables, entry, outcome):
    model = trays([])
    for node, inventory in model.inventories.items():
        gpus = [gpu | {"fabric": fabric} for gpu in model._inventory(node)["gpus"]]
        inventory |= {"gpus": gpus, "variables": variables}
    run = simulate(model, LAYER + entry + "topology: {nics: {distance: null}}")
    assert {result.outcome for result in floors(run) if result.check.family == "bandwidth"} == {outcome}


def test_evidence_without_the_variable_is_judged_unless_an_entry_depends_on_it(simulate, written):
    run = simulate(with_ports(Model([3], rails=2)), LAYER + OWN_COLLECTIVE)
    assert (run.verdict, run.report.evidence.run.env) == ("accept", {})
    assert judge_folder(run.report.folder, written(LAYER)).judgement.verdict == "accept"
    without_nvlink = written(LAYER + OWN_COLLECTIVE + "env: {NCCL_MNNVL_ENABLE: 0}")
    judgement = judge_folder(run.report.folder, without_nvlink).judgement
    assert "not taken with NCCL_MNNVL_ENABLE=0" in judgement.results[-1].message


@pytest.mark.parametrize("change", ["", "topology: {nics: null, advisory: []}"])
def test_imported_logs_are_judged_against_a_file_that_extends_a_layer(captures, tmp_path, written, change):
    log = captures / "nccl-tests/json-all-reduce-h100x8.json"
    assert main(["import", str(log), f"--out={tmp_path / 'logs'}", "--node=n"]) == 0
    judgement = judge_folder(tmp_path / "logs", written(f"extends: [hgx-h100, network-400g]\n{change}")).judgement
    assert [result.outcome for result in judgement.results if result.check.name == "large"] == ["pass"]


class WithNccl(Model):
    version = "2.28.9"

    def _reply(self, member, call, times):
        reply = super()._reply(member, call, times)
        return reply | {"nccl": self.version} if call["method"] == "open_device" else reply


@pytest.mark.parametrize(
    ("version", "layer", "settings", "is_hinted"),
    [
        ("2.28.9", "network-400g", {}, True),
        ("2.9.6", "network-400g", {}, True),
        ("2.29.2", "network-400g", {}, False),
        ("2.28.9", "network-200g", {}, False),
        ("2.28.9", "network-400g", {"variables": {"NCCL_NCHANNELS_PER_NET_PEER": "4"}}, False),
        ("2.28.9", "network-400g", {"nccl_conf": {"/etc/nccl.conf": "NCCL_NCHANNELS_PER_NET_PEER=4"}}, False),
    ],
)
def test_a_miss_that_an_old_nccl_can_explain_says_so(simulate, version, layer, settings, is_hinted):
    model = with_ports(WithNccl([3], rails=2, rate=18e9))
    model.version = version
    for inventory in model.inventories.values():
        inventory |= settings
    run = simulate(model, f"extends: {layer}")
    assert run.verdict == "reject"
    unmet = [result for result in run.results.values() if result.outcome == "fail"]
    hints = [with_old_nccl_hint(finding, unmet, run.report.evidence).hint for finding in run.findings]
    assert hints
    for text in [*hints, *(result.message for result in unmet)]:
        assert (f"NCCL {version}" in text and "NCCL_NCHANNELS_PER_NET_PEER: 4" in text) == is_hinted
