"""What a scan leaves out to save time, and that leaving it out hides no fault and moves no blame."""

import json

import pytest

from pytest_fabric.analysis.blame import Blame
from pytest_fabric.analysis.clear_misses import is_clear_miss
from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.analysis.spread import plain_floor
from pytest_fabric.baseline.figure_changes import figures_of, unmatched_figures
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.cluster.estimate import plan_for
from pytest_fabric.evidence.index import Series
from pytest_fabric.evidence.storage import read_evidence
from tests.support.simulator.clock import Clocked, Costs
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import judge

RAILS = "bandwidth:\n  rails: {between: nodes, floor: 300 Gb/s}\n"
LARGE = RAILS.replace("Gb/s", "Gb/s, size: 4 GiB")
SPREAD = "bandwidth:\n  rails: {between: nodes, spread: 20%}\n"


def single_rails(run):
    """By purpose, the flows that were timed with the other rails idle."""
    found = {}
    for trial in run.report.evidence.trials.values():
        if flows := {flow for flow in trial.flows if not flow.endswith("+")}:
            found.setdefault(trial.start.purpose, set()).update(flows)
    return found


@pytest.mark.parametrize("thresholds", [RAILS, SPREAD], ids=["floor", "spread"])
def test_only_the_rail_that_missed_is_timed_singly_and_only_in_retests(simulate, thresholds):
    run = simulate(Model([6], rails=4).slow_node("n1", 0.5, ["out"], rails=[2]), thresholds)
    [finding] = run.findings
    assert (finding.nodes, finding.rail, finding.direction) == (["n1"], 2, "out")
    assert "all rails busy" not in finding.message.partition(":")[0]
    assert "first" not in single_rails(run)
    assert set().union(*single_rails(run).values()) == {"0>1@2"}


def test_a_rail_that_was_never_timed_singly_is_not_called_fast_enough_alone(simulate):
    [finding] = simulate(Model([3], rails=2).slow_node("n1", 0.5), SPREAD).findings
    assert finding.nodes == ["n1"]
    assert "fast enough alone" not in finding.hint
    [finding] = simulate(Model([4], rails=2, slow={("n3", "bus"): 1}), RAILS).findings
    assert "fast enough alone" in finding.hint


def test_rails_that_share_a_port_are_all_timed_singly(simulate):
    """Together they get half of the port each, so a GPU that can send at only that rate would look like the rest."""
    model = Model([4], rails=2, slow={(f"n{number}", "bus"): 1 for number in range(1, 5)})
    port = {"name": "mlx5_0:1", "physical": "0", "state": "ACTIVE", "rate": 50e9}
    model.inventories = {node: {"ports": [port]} for node in model.nodes}
    run = simulate(model.slow_node("n2", 0.5, rails=[1]), SPREAD)
    assert [(finding.nodes, finding.rail) for finding in run.findings] == [(["n2"], 1)]


def test_a_rail_that_is_missing_from_the_evidence_is_no_pass(simulate):
    folder = simulate(Model([2], rails=2), RAILS).report.folder
    lines = (folder / "evidence.jsonl").read_text().splitlines(keepends=True)
    (folder / "evidence.jsonl").write_text("".join(line for line in lines if json.loads(line).get("flow") != "1>0@1+"))
    assert judge(folder).verdict == "inconclusive"


def test_a_comparison_does_not_miss_rails_that_only_one_run_timed_singly(simulate):
    models = Model([4], rails=2).slow_node("n2", 0.5), Model([4], rails=2)
    slow, healthy = (figures_of(simulate(model, RAILS).report.evidence, []) for model in models)
    assert sum(map(len, slow.values())) > sum(map(len, healthy.values()))
    assert list(unmatched_figures(slow, healthy, set(models[0].nodes))) == []


def test_clear_misses_are_cut_short_only_after_a_full_one_alone(simulate):
    run = simulate(Model([8]).slow_node("n3", 0.3), LARGE)
    assert run.causes == [("node", "n3")]
    trials = run.report.evidence.trials.values()
    counts = [(trial.start.purpose, trial.flows["0>1@0"].count) for trial in trials if "n3" in trial.start.nodes]
    assert counts[:2] == [("first", 8), ("alone", 8)]
    assert {count for _, count in counts[2:]} == {3}
    assert {trial.flows["0>1@0"].count for trial in trials if "n3" not in trial.start.nodes} == {8}


def test_a_narrow_miss_and_a_suspects_pass_get_all_their_samples(simulate):
    for model in Model([6]).slow_node("n3", 0.6), Model([6]).slow_pair("n1", "n6", 0.3):
        trials = simulate(model, LARGE).report.evidence.trials.values()
        assert any(trial.start.follows_miss for trial in trials)
        assert min(series.count for trial in trials for series in trial.flows.values()) == 8


@pytest.mark.parametrize(("seconds", "is_clear"), [([2, 2, 2], True), ([2, 2], False), ([9, 9, 9, 1.4], False)])
def test_a_clear_miss_has_three_samples_and_none_near_the_floor(seconds, is_clear):
    floor = plain_floor(1, Measurement(probe="message", scope="pairs", under="quiet"))
    assert is_clear_miss(Criterion(floor, work=1), Series(seconds)) == is_clear


@pytest.mark.parametrize("thresholds", [RAILS, SPREAD], ids=["floor", "spread"])
def test_several_suspects_are_confirmed_in_one_wave(simulate, thresholds):
    model, slow = Model([16], rails=2), {"n2": 0.5, "n5": 0.3, "n8": 0.4}
    for node, share in slow.items():
        model.slow_node(node, share)
    run = simulate(model, thresholds)
    assert sorted(run.causes) == sorted(("node", node) for node in slow)
    assert not any("all rails busy" in finding.message.partition(":")[0] for finding in run.findings)
    alone = {frozenset(trial.nodes) for trial in run.trials if trial.purpose == "alone"}
    assert (run.waves["confirm"], run.waves["partner"]) == (1, 0)
    assert sum(not slow.keys().isdisjoint(pair) for pair in alone) == len(slow)


@pytest.mark.parametrize(("share", "good_partners"), [(0.3, 1), (0.5, 2), (0.6, 1)])
def test_suspects_that_slow_each_other_are_not_blamed_for_it(simulate, share, good_partners):
    """Each has a slow route, and their uplink carries one flow. Only equal figures confirm, and only for a while."""
    model = Model([2, 3, 3]).slow_uplink(0, 1).slow_pair("n1", "n7", share).slow_pair("n2", "n5", share)
    model.nodes = ["n3", "n1", "n4", "n5", "n2", "n6", "n7", "n8"]
    run = simulate(model, RAILS)
    causes = {(kind, *sorted(nodes)) for kind, *nodes in run.causes if kind != "shared_link"}
    assert causes == {("pair", "n1", "n7"), ("pair", "n2", "n5")}

    wave = min(trial.wave for trial in run.trials if trial.purpose == "confirm")
    lines = (run.report.folder / "evidence.jsonl").read_text().splitlines(keepends=True)
    end = next(place for place, line in enumerate(lines) if json.loads(line).get("wave", 0) > wave)
    (run.report.folder / "evidence.jsonl").write_text("".join(lines[:end]))
    check = run.results["rails-quiet"].check
    blame = Blame(check.measurement, check.limit, read_evidence(run.report.folder))
    assert max(len(each.good_partners) for each in blame.suspicions["n1"]) == good_partners


def test_retests_and_repeats_start_no_groups(simulate):
    clock = Clocked(Model([2, 2], uplink=1), Costs(group_start=1))
    run = simulate(clock, RAILS)
    assert min(run.waves["alone"], run.waves["again"]) >= 1
    assert clock.spent["starting groups"] == run.waves["first"]


@pytest.mark.parametrize("rails", [1, 4])
def test_the_estimate_is_within_a_quarter_of_the_simulated_time(simulate, rails):
    clock = Clocked(Model([8], rails=rails))
    run = simulate(clock, f"ranks_per_node: {rails}\n{RAILS}")
    thresholds = load_thresholds(run.report.folder / "thresholds.yaml")
    plan = plan_for([result.check for result in run.results.values()], thresholds, clock.nodes, 0)
    [scan] = plan.phases.values()
    assert scan.seconds == pytest.approx(clock.seconds - plan.start, rel=0.25)


def test_samples_that_were_asked_for_one_by_one_are_written_as_one_record(simulate):
    folder = simulate(Model([2], rails=2), RAILS).report.folder
    written = map(json.loads, (folder / "evidence.jsonl").read_text().splitlines())
    assert [len(record["seconds"]) for record in written if record["type"] == "samples"] == [8] * 4


def test_nodes_share_the_equal_parts_of_their_inventories_and_keep_the_others(simulate):
    model = Model([3], rails=2, inventories={"n2": {"driver": "570.1"}})
    first, second, third = simulate(model, RAILS).report.evidence.inventories.values()
    assert first.gpu_links is second.gpu_links is third.gpu_links
    assert [each.driver for each in (first, second, third)] == ["580.1", "570.1", "580.1"]
    assert [gpu.uuid for gpu in third.gpus] == ["GPU-n3-0", "GPU-n3-1"]
