"""What keeps a scan of many nodes short and its blame right. benchmarks/scenarios.py runs far more of these."""

import random
import re

import pytest

from pytest_fabric.cluster.scan.retests import ConcurrencyLimiter
from tests.support.running import ROOT
from tests.support.simulator.fair_shares import fair_shares
from tests.support.simulator.model import Model
from tests.support.simulator.scenarios import KINDS, draw_scenario, mistakes, run_scenario, score

RAILS = "bandwidth:\n  rails: {between: nodes, floor: 300 Gb/s}\n"
HALVES = "  cut: {between: halves, floor: 300 Gb/s}\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_seeded_scenarios_find_what_was_planted_and_nothing_else(tmp_path, kind):
    scenario = draw_scenario(kind, 16, 1 + (kind in ("slow rails", "mixtures")), seed=1)
    assert mistakes(score(scenario, run_scenario(scenario, tmp_path))) == {}


def test_the_score_counts_a_fault_that_was_not_found_and_blame_that_was_not_earned(tmp_path):
    scenario = draw_scenario("healthy", 8, 1, seed=1)
    scenario.model.slow_node("n1", 0.5).slow_pair("n2", "n3", 0.5)
    scenario.nodes, scenario.rails, scenario.leaves = {"n4": "both"}, {"n5": (0, "in")}, [0]
    scenario.pairs = [{"n6", "n7"}]
    assert mistakes(score(scenario, run_scenario(scenario, tmp_path))).keys() == {
        *("nodes missed", "rails missed", "pairs missed", "uplinks missed"),
        *("healthy nodes blamed", "healthy pairs blamed", "healthy clusters not accepted"),
    }


@pytest.mark.parametrize("seed", range(5))
def test_the_models_shares_are_max_min_fair(seed):
    draw = random.Random(seed)
    capacities = {link: draw.uniform(0.1, 3) for link in range(12)}
    flows = {flow: {link: capacities[link] for link in draw.sample(range(12), 3)} for flow in range(20)}
    shares = fair_shares(flows)
    on = {link: [shares[flow] for flow in flows if link in flows[flow]] for link in capacities}
    assert all(sum(on[link]) <= capacities[link] + 1e-9 for link in capacities)
    full = {link for link in capacities if sum(on[link]) > capacities[link] - 1e-9}
    assert all(any(shares[flow] > max(on[link]) - 1e-9 for link in full & flows[flow].keys()) for flow in flows)


def test_the_product_does_not_import_the_simulator():
    sources = [path.read_text() for name in ("pytest_fabric", "suites") for path in (ROOT / name).rglob("*.py")]
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", "\n".join(sources), re.MULTILINE))
    assert ("pytest_fabric" in imported, "tests" in imported) == (True, False)


def test_cuts_do_not_retest_a_node_that_the_scan_blamed(simulate):
    model = Model([4, 4]).slow_node("n3", 0.5)
    run = simulate(model, RAILS + HALVES)
    assert (run.causes, set(model.starts.values())) == ([("node", "n3")], {1})
    assert [start.purpose for start in run.trials if start.measurement.scope == "halves" and "n3" in start.nodes] == [
        "first"
    ]
    assert len(run.findings[0].checks) == 2


def test_a_direction_that_slow_partners_hid_is_named(simulate):
    model = Model([8]).slow_node("n8", 0.5).slow_node("n1", 0.3, ["in"])
    directions = {finding.nodes[0]: finding.direction for finding in simulate(model, RAILS).findings}
    assert directions == {"n1": "in", "n8": "both"}


@pytest.mark.parametrize("switches", [True, False])
def test_a_leaf_behind_a_choked_uplink_is_one_finding_beside_a_slow_pair(simulate, switches):
    model = Model([4, 4, 4, 4]).slow_uplink(1, 0.5).slow_pair("n1", "n10", 0.5)
    run = simulate(model, RAILS + HALVES, switches=switches)
    assert run.causes == [("shared_link", "n5", "n6", "n7", "n8"), ("pair", "n1", "n10")]
    assert [check.partition("[")[2] for check in run.findings[0].checks] == ["rails-quiet]", "cut-quiet]"]
    assert ("leaf1" in run.findings[0].message) == switches
    assert run.waves["alone"] < 24  # There are 48 such pairs.


@pytest.mark.parametrize("switches", [True, False])
def test_cuts_alone_do_not_blame_the_nodes_behind_a_choked_uplink(simulate, switches):
    model = Model([6] * 4).slow_uplink(2, 0.5)
    random.Random(1).shuffle(model.nodes)
    run = simulate(model, "bandwidth:\n" + HALVES, switches=switches)
    assert (run.verdict, [finding.kind for finding in run.findings]) == ("reject", ["shared_link"])


def test_where_nothing_meets_the_floor_few_pairs_are_measured_alone(simulate):
    run = simulate(Model([16]), RAILS.replace("300", "800"))
    assert ([finding.kind for finding in run.findings], run.waves) == (["environment"], {"first": 15, "alone": 11})


def test_many_congested_pairs_are_retested_at_lower_concurrency_and_a_slow_one_is_still_found(simulate):
    run = simulate(Model([12, 12], uplink=6).slow_pair("n5", "n20", 0.5), RAILS)
    assert [cause[:3] for cause in run.causes] == [("shared_link", "n1", "n2"), ("pair", "n5", "n20")]
    assert run.waves["alone"] <= 4


def test_concurrency_is_lowered_only_for_pairs_with_a_slowed_node():
    pairs, limiter = [(f"a{number}", f"b{number}") for number in range(100)], ConcurrencyLimiter()
    limiter.limit(pairs[:2], pairs, 2)
    assert set(pairs) - set(limiter.next_wave(pairs)) == {pairs[1]}
    limiter.limit(pairs[20:], pairs, 2)
    assert len(limiter.next_wave(pairs)) == 1 + 18 + 40


def test_a_pair_that_is_still_slowed_at_the_lowest_concurrency_then_runs_alone():
    pairs, limiter = [(f"a{number}", f"b{number}") for number in range(10)], ConcurrencyLimiter()
    limiter.limit(pairs[:2], pairs, 2)
    limiter.limit(pairs[1:3], pairs[1:], 2)
    assert (limiter.next_wave(pairs), len(limiter.next_wave(pairs[2:]))) == ([pairs[1]], 8)


def test_a_round_that_a_shared_link_slowed_is_tried_as_a_cut_although_the_map_is_wrong(simulate):
    class WronglyMapped(Model):
        @property
        def switches(self):
            return dict.fromkeys(self.nodes, ("leaf",))

    model = WronglyMapped([4] * 4).slow_uplink(0, 2.4)
    random.Random(3).shuffle(model.nodes)
    assert simulate(model, "bandwidth:\n" + HALVES, switches=True).verdict == "accept"
    assert simulate(model, RAILS + HALVES, switches=True).unmet == {"cut-quiet": "fail"}


def test_flows_far_slower_than_the_rest_of_a_cut_fail_and_do_not_time_out(simulate):
    thresholds = "bandwidth:\n" + HALVES.replace("Gb/s", "Gb/s, size: 16 MiB, timeout: 5 s")
    run = simulate(Model([4] * 4).slow_uplink(0, 0.1), thresholds)
    assert (run.unmet, run.results["cut-quiet"].coverage) == ({"cut-quiet": "fail"}, 1)
    assert not any(trial.aborted for trial in run.report.evidence.trials.values())
