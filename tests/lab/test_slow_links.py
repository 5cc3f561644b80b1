"""Planted slow links, on real traffic. Links run at 200 Mb/s, and the floor is 140."""

from statistics import median

import pytest

from benchmarks.simulator_accuracy import rates_by_situation
from pytest_fabric.evidence.storage import read_evidence
from tests.lab.cluster import Lab
from tests.lab.scenarios import EVERYTHING, RAILS, RAILS_AND_HALVES, assert_rejected, causes, unmet
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import measure


def test_one_slow_node_explains_every_failure(project):
    with Lab([2, 2]) as lab:
        lab.slow_node("n3", 40)
        run = project.fabric(*lab.exec_options(), thresholds=EVERYTHING)
    failed = ["rails-quiet-n3", "bisection-quiet", "sum-all_reduce-256KiB-busbw-quiet"]
    assert_rejected(run, [("node", "n3")], dict.fromkeys(failed, "fail"))
    [finding] = run.summary["findings"]
    assert (finding["rail"], finding["direction"]) == (0, "both")
    assert "iperf3 --bidir -c 10.200.0." in finding["command"]
    assert (run.folder / "bad_nodes.txt").read_text() == "n3\n"
    replay = project.fabric(f"--fabric-evidence={run.folder}")
    assert (replay.summary["checks"], replay.summary["findings"]) == (run.summary["checks"], [finding])


def test_two_slow_nodes(project):
    with Lab([2, 2]) as lab:
        lab.slow_node("n1", 50)
        lab.slow_node("n2", 90)
        run = project.fabric(*lab.exec_options(), thresholds=RAILS)
    assert_rejected(run, [("node", "n1"), ("node", "n2")], {"rails-quiet-n1": "fail", "rails-quiet-n2": "fail"})
    assert "sbatch --exclude='n[1-2]'" in run.output


def test_a_node_slow_in_one_direction(project):
    with Lab([3]) as lab:
        lab.slow_node("n1", 50, "in")
        run = project.fabric(*lab.exec_options(), thresholds=RAILS)
    assert_rejected(run, [("node", "n1")], {"rails-quiet-n1": "fail"})
    assert run.summary["findings"][0]["direction"] == "in"


def test_one_slow_rail(project):
    per_rail = "collectives:\n  sum: {op: all_reduce, size: 128 KiB, scope: rail, floor: {busbw: 80 Mb/s}}"
    with Lab([3], rails=2) as lab:
        lab.slow_node("n2", 40, rail=1)
        run = project.fabric(*lab.exec_options(), "--fabric-interface=rail0,rail1", thresholds=RAILS + per_rail)
    collective = "sum-all_reduce-128KiB-busbw-quiet"
    assert_rejected(run, [("node", "n2")], {"rails-quiet-n2": "fail", collective: "fail"})
    assert run.summary["findings"][0]["rail"] == 1
    assert "1 of 2 flows missed: rail 1 at" in run.checks[collective]["message"]


def test_one_slow_pair(project):
    with Lab([2, 2]) as lab:
        lab.slow_pair("n1", "n3", 50)
        run = project.fabric(*lab.exec_options(), thresholds=RAILS)
    assert_rejected(run, [("pair", "n1", "n3")], {"rails-quiet": "fail"})
    assert (run.folder / "bad_nodes.txt").read_text() == ""


def test_a_slow_last_node_among_five(project):
    with Lab([3, 2]) as lab:
        lab.slow_node("n5", 50)
        run = project.fabric(*lab.exec_options(), thresholds=RAILS_AND_HALVES)
    assert_rejected(run, [("node", "n5")], {"rails-quiet-n5": "fail", "bisection-quiet": "fail"})


def test_an_oversubscribed_uplink(project, tmp_path):
    with Lab([4, 4], uplink=200) as lab:
        switches = f"--fabric-switches={lab.switches_file()}"
        run = project.fabric(*lab.exec_options(), switches, thresholds=RAILS_AND_HALVES)
    assert_rejected(run, [("shared_link", *lab.nodes)], {"bisection-quiet": "fail"})
    assert run.checks["bisection-quiet"]["oversubscription"] == pytest.approx(4, rel=0.15)
    assert "leaf0, leaf1" in run.summary["findings"][0]["message"]
    model = Model([4, 4], rate=200e6 / 8, uplink=1)
    simulated = measure(model, RAILS_AND_HALVES.replace("cpu", "cuda"), tmp_path, switches=True)
    predicted, measured = (
        median(rates_by_situation(evidence, model, None)["4 at once across the uplink"])
        for evidence in (simulated, read_evidence(run.folder))
    )
    assert predicted == pytest.approx(measured, rel=0.1)


def test_an_uplink_that_no_planned_cut_overloads(project):
    """With the hosts in this order, the two flows of each planned cut cross the uplink in opposite directions."""
    thresholds = "device: cpu\nbandwidth: {cut: {between: halves, size: 2 MiB, floor: 150 Mb/s}}"
    with Lab([2, 2], uplink=200) as lab:
        _, reaching = lab.exec_options()
        run = project.fabric("--fabric-hosts=n1,n3,n4,n2", reaching, thresholds=thresholds)
    assert_rejected(run, [("shared_link", "n1", "n2")], {"cut-quiet": "fail"})
    finding = next(each for each in run.summary["findings"] if each["kind"] == "shared_link")
    assert (finding["behind"], finding["capacity"]) == (["n1", "n2"], pytest.approx(200e6 / 8, rel=0.1))


def test_an_uplink_fault_and_a_slow_node_together(project):
    with Lab([3, 3], uplink=200) as lab:
        lab.slow_node("n2", 30)
        run = project.fabric(*lab.exec_options(), thresholds=RAILS_AND_HALVES)
    node, shared = causes(run)
    assert (node, shared[0], "n2" in shared) == (("node", "n2"), "shared_link", False), run.output
    assert (run.verdict, unmet(run)) == ("reject", {"rails-quiet-n2": "fail", "bisection-quiet": "fail"})


@pytest.mark.parametrize("rate", [50, 200])
def test_pair_bandwidth_agrees_with_iperf3(project, rate):
    with Lab([2], rate=rate) as lab:
        thresholds = "device: cpu\nconfidence: none\nbandwidth: {rails: {between: nodes, floor: 1 B/s, min_samples: 3}}"
        run = project.fabric(*lab.exec_options(), thresholds=thresholds)
        # iperf3 gives a mean, which one pause of the machine lowers by more than the tolerance. Ours is a median.
        undisturbed = max(lab.iperf("n1", "n2") for _ in range(3))
    assert run.checks["rails-quiet"]["value"] == pytest.approx(undisturbed, rel=0.03)
