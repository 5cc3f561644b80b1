"""Paths, spreads, scopes and the implicit checks, on a modelled cluster."""

import json

import pytest
from ClusterShell.NodeSet import NodeSet

from pytest_fabric.report.hosts import fold
from pytest_fabric.report.summary import summary_json
from tests.support.simulator.model import Model

OVER_IB = "bandwidth:\n  rails: {between: nodes, floor: 1 Gb/s, transport: IB, gpudirect: true}\n"


def channel(transport="IB", nic="mlx5_1:1", gpudirect=True):
    return {"transport": transport, "nic": nic, "gpudirect": gpudirect}


@pytest.mark.parametrize(
    ("channels", "outcome", "message"),
    [
        ([channel("Socket", "eth0", False)], "fail", "GPU 1 used Socket; required IB, GPUDirect"),
        ([channel(), channel(gpudirect=False)], "fail", "GPU 1 went through host memory"),
        ([], "error", "(GPU 1): NCCL's log shows no connection"),
    ],
)
def test_the_path_must_be_proven_on_every_rank(simulate, channels, outcome, message):
    run = simulate(Model([3], rails=2, channels={("n2", 1): channels}), OVER_IB)
    assert run.unmet == {"rails-path-quiet-n2": outcome}
    assert message in run.results["rails-path-quiet-n2"].message
    assert run.causes == ([("node", "n2")] if outcome == "fail" else [])


def test_a_plugins_name_for_infiniband_is_infiniband(simulate):
    assert simulate(Model([2], channels={("n1", 0): [channel("IBext_v8")]}), OVER_IB).verdict == "accept"


def test_two_rails_on_one_nic_fail_only_where_each_was_promised_its_own(simulate):
    plain = "bandwidth: {rails: {between: nodes, floor: 1 Gb/s}}\n"
    promise = plain + "topology: {gpus: {count: 2}, nics: {count: 2}}"
    both = [channel(nic="mlx5_0:1"), channel()]
    model = Model([3], rails=2, channels={("n1", 0): both, ("n1", 1): both, ("n3", 0): [channel()]})
    run = simulate(model, promise)
    assert [label for label in run.unmet if "path" in label] == ["rails-path-quiet-n3"]
    assert "rails 0 and 1 both used mlx5_1:1" in run.results["rails-path-quiet-n3"].message
    recorded = simulate(model, plain)
    assert recorded.verdict == "accept"
    assert json.loads(summary_json(recorded.report))["rails"]["n3"] == {"0": ["mlx5_1:1"], "1": ["mlx5_1:1"]}


@pytest.mark.parametrize(
    "entry",
    [
        "bandwidth: {a: {between: nodes, floor: 1 Gb/s, spread: %s}}",
        "bandwidth: {a: {between: halves, floor: 1 Gb/s, spread: %s}}",
        "bandwidth: {a: {between: peers, floor: 1 Gb/s, spread: %s}}",
        "collectives: {a: {op: reduce, size: 1 GiB, scope: node, ceiling: {p50: 1 s}, spread: %s}}",
    ],
)
def test_spread_catches_a_node_that_meets_the_floor_but_lags_the_rest(simulate, entry):
    model = Model([4, 4], rails=2, slow={("n6", "inside"): 0.7}).slow_node("n6", 0.7)
    run = simulate(model, entry % "20%")
    [(label, outcome)] = run.unmet.items()
    assert (outcome, run.causes) == ("fail", [("node", "n6")])
    assert run.results[label].value == pytest.approx(0.3, abs=0.02)
    assert simulate(model, entry % "35%").verdict == "accept"


def test_an_oversubscribed_spine_does_not_hide_a_node_from_the_spread(simulate):
    thresholds = "bandwidth: {a: {between: nodes, floor: 50 Gb/s, spread: 20%}}"
    assert simulate(Model([4, 4], uplink=1), thresholds).verdict == "accept"
    run = simulate(Model([4, 4], uplink=1).slow_node("n3", 0.5), thresholds)
    assert (run.unmet, ("node", "n3") in run.causes) == ({"a-spread-quiet": "fail"}, True)


def test_a_rail_that_moves_to_its_neighbours_nic_is_seen(simulate):
    def moves(model, wave):
        model.channels = {("n2", 1): [channel(nic="mlx5_0:1")]} if wave > 1 else {}

    promise = "bandwidth: {rails: {between: nodes, floor: 1 Gb/s}}\ntopology: {gpus: {count: 2}, nics: {count: 2}}"
    run = simulate(Model([4], rails=2, before_wave=moves), promise)
    assert [label for label in run.unmet if "path" in label] == ["rails-path-quiet-n2"]


def test_what_every_node_misses_is_no_reason_to_exclude_them_all(simulate):
    sockets = {(f"n{number}", 0): [channel("Socket")] for number in (1, 2, 3)}
    run = simulate(Model([3], channels=sockets), OVER_IB)
    assert (run.verdict, run.causes) == ("reject", [("environment", "n1", "n2", "n3")])


def test_a_scaling_curve_shows_where_it_breaks(simulate):
    curve = "collectives: {a: {op: broadcast, size: 1 GiB, scope: scaling, floor: {busbw: 300 Gb/s}}}"
    run = simulate(Model([4, 4, 2], uplink=0.5), curve)
    assert [len(trial_start.nodes) for trial_start in run.trials] == [2, 4, 8, 10]
    assert list(run.unmet) == [f"a-broadcast-1GiB-busbw-quiet-first{count}" for count in (8, 10)]


def test_checks_inside_nodes_run_on_all_at_once(simulate):
    model = Model([4], rails=2, slow={("n2", "inside"): 0.5})
    run = simulate(model, "bandwidth: {nvlink: {between: peers, floor: 45 GB/s}}")
    assert (run.waves, run.unmet, run.causes) == ({"first": 1}, {"nvlink-quiet-n2": "fail"}, [("node", "n2")])
    assert run.findings[0].command == "nvbandwidth -t device_to_device_memcpy_write_ce"


def test_identical_nodes_groups_the_differences(simulate):
    run = simulate(Model([64], inventories={"n41": {"driver": "570.2"}}), "topology: {identical_nodes: true}")
    assert "63 nodes have 580.1, n41 has 570.2" in run.results["identical_nodes"].message
    assert (run.verdict, run.causes) == ("reject", [("node", "n41")])


@pytest.mark.parametrize(
    ("inventory", "kind", "message"),
    [
        ({"gpus": [{"uuid": "GPU-x", "name": "H100", "bus_id": "0"}]}, "node", "offers 1 GPU, where others offer 2"),
        ({"gpus": [{"uuid": "GPU-n1-0", "name": "H100", "bus_id": "0"}]}, "environment", "same machine as n1"),
        (
            {"gpus": [{"uuid": f"GPU-{name}", "name": "H100", "bus_id": name} for name in "abc"]},
            "environment",
            "offers 3 GPUs, where others offer 2",
        ),
        ({"addresses": {}, "main_interface": None}, "environment", "has no interface"),
    ],
)
def test_an_unfit_node_fails_and_the_others_are_still_measured(simulate, inventory, kind, message):
    whole = "collectives: {sum: {op: all_reduce, size: 1 GiB, floor: {busbw: 1 Gb/s}}}\n"
    thresholds = "bandwidth: {rails: {between: nodes, floor: 1 Gb/s}, cut: {between: halves, floor: 1 Gb/s}}\n" + whole
    run = simulate(Model([4], rails=2, inventories={"n3": inventory}), thresholds)
    errors = ["rails-quiet-n3", "cut-quiet", "sum-all_reduce-1GiB-busbw-quiet"]
    assert run.unmet == {"nodes-n3": "fail", **dict.fromkeys(errors, "error")}
    assert message in run.results["nodes-n3"].message
    assert run.causes == [(kind, "n3")]
    assert len(run.findings[0].checks) == 4


def test_a_profile_chosen_for_one_node_cannot_accept_a_cluster(simulate):
    inside = "bandwidth: {nvlink: {between: peers, floor: 1 GB/s}}"
    assert simulate(Model([2], rails=2), inside).verdict == "accept"
    run = simulate(Model([2], rails=2), inside, automatic=True)
    assert (run.verdict, run.unmet) == ("inconclusive", {"cross_node": "error"})


@pytest.mark.parametrize(
    ("nodes", "folded"),
    [
        (["gpu01", "gpu02", "gpu04"], "gpu[01-02,04]"),
        (["r1n1", "r1n2", "r2n1", "r2n2"], "r1n[1-2],r2n[1-2]"),
        (["10.0.0.1", "10.0.0.2"], "10.0.0.1,10.0.0.2"),
    ],
)
def test_bad_nodes_are_written_as_slurm_reads_them(nodes, folded):
    assert fold(nodes) == folded
    assert list(NodeSet(folded)) == nodes


@pytest.mark.parametrize("name", ["nodes", "connectivity", "cross_node", "logs", "data", "identical_nodes"])
def test_an_entry_may_be_named_like_an_implicit_check(simulate, name):
    thresholds = f"bandwidth: {{{name}: {{between: nodes, floor: 300 Gb/s}}}}"
    assert simulate(Model([4]), thresholds).verdict == "accept"
    assert simulate(Model([4]).slow_node("n2", 0.5), thresholds).unmet == {f"{name}-quiet-n2": "fail"}
