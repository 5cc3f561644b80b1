"""`between: halves` without a switch map: what the search finds, names and proves. Links run at 400 Gb/s."""

import copy
import json
import random
from dataclasses import dataclass
from itertools import permutations

import pytest

from pytest_fabric.cluster.estimate import plan_for
from pytest_fabric.evidence.storage import read_evidence
from pytest_fabric.report.hosts import bad_nodes
from pytest_fabric.report.summary import summary_json
from tests.support.simulator.clock import Clocked
from tests.support.simulator.job_model import JobModel
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import UnwrittenRecorder, judge, measure

LINK = 50e9
RAILS = "  rails: {between: nodes, floor: 300 Gb/s}\n"


def halves(floor=300, keys=""):
    return f"bandwidth:\n  cut: {{between: halves, floor: {floor} Gb/s, {keys}}}\n"


def shuffled(model, seed=0):
    random.Random(seed).shuffle(model.nodes)
    return model


def links_in(run):
    """Each located link's nodes, with its capacity in links' worth."""
    return {frozenset(each.behind): round(each.capacity / LINK, 1) for each in run.findings if each.behind}


def leaf(model, number):
    return frozenset(node for node in model.nodes if model.leaf_of[node] == number)


@dataclass
class HalfDuplex(Model):
    """What a node sends and receives shares 1.2 links' worth, as on a slow PCIe bus."""

    def _links(self, source, destination):
        return super()._links(source, destination) | {(source[0], "both"): 1.2, (destination[0], "both"): 1.2}


def test_two_leaves_of_two_are_rejected_in_every_order_of_the_hosts(tmp_path):
    for number, order in enumerate(permutations(["n1", "n2", "n3", "n4"])):
        model = Model([2, 2], uplink=1)
        model.nodes = list(order)
        (folder := tmp_path / str(number)).mkdir()
        run = judge(folder, measure(model, halves(), folder, recorder=UnwrittenRecorder))
        assert (run.verdict, links_in(run)) == ("reject", {leaf(model, model.leaf_of[order[0]]): 1}), order
        assert run.results["cut-quiet"].value == pytest.approx(LINK / 2, rel=0.03)


@pytest.mark.parametrize(("leaves", "links"), [([4] * 4, 2.4), ([8, 9], 4.8), ([3, 5, 5], 0.5)])
def test_a_weak_uplink_is_found_with_its_leaf_and_capacity(simulate, leaves, links):
    model = shuffled(Model(leaves).slow_uplink(0, links))
    run = simulate(model, halves())
    assert (run.unmet, bad_nodes(run.report)) == ({"cut-quiet": "fail"}, "")
    [finding] = json.loads(summary_json(run.report))["findings"]
    assert (finding["kind"], set(finding["behind"])) == ("shared_link", leaf(model, 0))
    assert finding["capacity"] == pytest.approx(links * LINK, rel=0.03)
    assert len(finding["command"].splitlines()) == leaves[0]


@pytest.mark.parametrize("switches", [True, False])
def test_two_equally_weak_uplinks_are_told_apart(simulate, switches):
    model = shuffled(Model([4] * 5, noise=0.005).slow_uplink(0, 2.4).slow_uplink(2, 2.4))
    run = simulate(model, halves(), switches=switches)
    assert links_in(run) == {leaf(model, 0): 2.4, leaf(model, 2): 2.4}
    assert ["uplinks of leaf" in finding.message for finding in run.findings] == [switches] * 2


def test_a_weak_uplink_on_one_rail_names_the_rail(simulate):
    run = simulate(shuffled(Model([3, 4], rails=2).slow_uplink(0, 1.5, rails=[1])), halves())
    assert [(finding.rail, sorted(finding.behind)) for finding in run.findings] == [(1, ["n1", "n2", "n3"])]


def test_a_slow_node_does_not_end_the_search(simulate):
    model = shuffled(Model([4] * 3).slow_uplink(0, 2.4).slow_node("n9", 0.5))
    run = simulate(model, halves() + RAILS)
    assert (bad_nodes(run.report), links_in(run)) == ("n9", {leaf(model, 0): 2.4})


def test_a_slow_node_behind_the_link_does_not_put_the_other_leaves_behind_it(simulate):
    model = Model([3, 3, 3]).slow_uplink(0, 1.65).slow_node("n1", 0.5)
    run = simulate(model, halves())
    assert (set(links_in(run)), bad_nodes(run.report)) == ({leaf(model, 0)}, "n1")


def test_a_group_that_the_figures_do_not_bear_out_is_not_reported(simulate):
    folder = simulate(Model([3, 4], uplink=1), halves()).report.folder
    evidence = folder / "evidence.jsonl"
    written = evidence.read_text()
    for claimed in ('["n1","n2"]', '["n1","n2","n3","n4"]'):
        evidence.write_text(written.replace('"groups":[["n1","n2","n3"]]', f'"groups":[{claimed}]'))
        run = judge(folder)
        assert (run.verdict, [finding.behind for finding in run.findings]) == ("reject", [None])


@pytest.mark.parametrize(("nodes", "draws"), [(4, 2), (7, 6), (8, 7)])
def test_a_few_draws_prove_a_small_cluster(simulate, nodes, draws):
    run = simulate(Model([nodes]), halves(keys="cuts: any"))
    assert (run.verdict, run.waves["draw"] <= draws) == ("accept", True)
    assert 0.75 * LINK <= run.results["cut-quiet"].proven <= run.results["cut-quiet"].value * 1.02
    assert "may have been missed" not in run.results["cut-quiet"].message


@pytest.mark.parametrize(
    ("floor", "keys", "switches", "verdict", "draws"),
    [
        (300, "cuts: any", False, "inconclusive", 64),
        (300, "cuts: any, largest_group: 4", False, "accept", 8),
        (300, "cuts: any", True, "accept", 0),
        (150, "cuts: any", False, "accept", 8),
        (300, "cuts: tried", False, "accept", 32),
    ],
)
def test_what_a_healthy_cluster_proves(simulate, floor, keys, switches, verdict, draws):
    run = simulate(Model([4, 4, 4, 4]), halves(floor, keys), switches=switches)
    result = run.results["cut-quiet"]
    assert (run.verdict, run.findings, run.waves["draw"]) == (verdict, [], draws)
    assert (result.proven >= result.limit) == (draws < 32)
    assert ("worst cut may have been missed" in result.message) == (draws == 32)
    assert json.loads(summary_json(run.report))["checks"][-1]["proven"] == result.proven


def test_an_entry_that_is_not_required_takes_the_fewest_draws(simulate):
    run = simulate(Model([14], variation=0.2), halves(keys="required: false") + "topology: {gpus: {count: 1}}")
    assert run.waves == {"first": 1, "climb": 1, "draw": 4, "alone": 1}


@pytest.mark.parametrize(
    ("nodes", "keys", "switches"), [(8, "", False), (16, "largest_group: 4", False), (14, "", False), (16, "", True)]
)
def test_the_estimate_is_within_a_quarter_of_the_simulated_time(tmp_path, nodes, keys, switches):
    clock = Clocked(Model([nodes // 2] * 2))
    run = judge(tmp_path, measure(clock, halves(keys=keys), tmp_path, switches=switches, recorder=UnwrittenRecorder))
    checks, thresholds = [result.check for result in run.results.values()], run.report.chosen.thresholds
    plan = plan_for(checks, thresholds, clock.nodes, 0, has_map=switches)
    assert plan.seconds == pytest.approx(clock.seconds, rel=0.25)


def test_the_proven_rate_is_no_more_than_an_uplink_gives(simulate):
    run = simulate(shuffled(Model([4] * 4).slow_uplink(0, 2.4)), halves(200))
    result = run.results["cut-quiet"]
    assert (run.verdict, run.findings) == ("accept", [])
    assert result.proven <= 0.6 * LINK
    assert (result.value, result.oversubscription) == (
        pytest.approx(0.6 * LINK, rel=0.03),
        pytest.approx(1 / 0.6, rel=0.03),
    )


def test_with_a_map_of_three_tiers_any_cut_includes_a_whole_pod(simulate):
    class Pods(Model):
        @property
        def switches(self):
            return {node: (f"pod{leaf // 2}", f"leaf{leaf}") for node, leaf in self.leaf_of.items()}

    assert simulate(Pods([2] * 6), halves(keys="cuts: any"), switches=True).verdict == "accept"


@pytest.mark.parametrize(
    ("keys", "verdict"), [("", "accept"), ("cuts: any", "inconclusive"), ("direction: both", "reject")]
)
def test_hosts_that_are_slow_only_both_ways_miss_no_floor_for_one_way(simulate, keys, verdict):
    run = simulate(HalfDuplex([6]), halves(keys=keys))
    assert (run.verdict, bad_nodes(run.report)) == (verdict, "")


def test_a_weak_uplink_is_still_found_among_such_hosts(simulate):
    model = HalfDuplex([2, 2], uplink=0.8)
    model.nodes = ["n1", "n3", "n4", "n2"]
    assert simulate(model, halves()).verdict == "reject"


def test_a_draw_that_misses_only_once_is_not_accepted(simulate):
    class Disturbed(Model):
        draws = 0

        def ask(self, requests):
            if any("['0>1', '1>0']" in str(request.message) for request in requests.values()):
                self.draws += 1
                self.slow_node("n1", 0.5 if self.draws == 1 else 1)
            return super().ask(requests)

    run = simulate(Disturbed([6]), halves())
    assert (run.unmet, run.findings) == ({"cut-quiet": "inconclusive"}, [])


def test_under_load_a_draw_that_misses_twice_fails(simulate):
    model = JobModel([2, 2], uplink=1)
    model.nodes = ["n1", "n3", "n4", "n2"]
    run = simulate(model, halves(keys="under: busy") + "contention: {busy: {pattern: all_to_all, share_gpus: true}}")
    assert run.unmet == {"cut-busy": "fail"}


def test_a_slowdown_is_taken_over_the_same_cuts(simulate):
    thresholds = halves(200, "under: [quiet, busy], slowdown: 20%")
    thresholds += "contention: {busy: {pattern: all_to_all, share_gpus: true}}"
    run = simulate(shuffled(JobModel([4, 4]).slow_uplink(0, 2.4)), thresholds)
    assert (run.verdict, run.results["cut-slowdown-busy"].value < 0.05) == ("accept", True)
    assert run.results["cut-busy"].value == pytest.approx(0.6 * LINK, rel=0.03)


def test_a_soak_repeats_the_slowest_cut_that_it_found(simulate):
    run = simulate(shuffled(Model([4, 4]).slow_uplink(0, 2.4)), halves(200, "soak: 40 s"))
    last = [trial for trial in run.report.evidence.trials.values() if trial.start.purpose == "climb"][-1]
    assert (run.verdict, run.waves["first"] > 3) == ("accept", True)
    assert last.start.wave > max(start.wave for start in run.trials if start.purpose == "first")
    assert last.start.measurement.size / last.flows["0>1@0"].seconds[0] == pytest.approx(0.6 * LINK, rel=0.05)


def test_a_draw_that_hangs_ends_the_search(simulate):
    model = Model([8], hanging={("n7", "n8"), ("n8", "n7")})
    run = simulate(model, halves())
    assert (run.unmet, bad_nodes(run.report), model.deadlines_spent) == ({"cut-quiet": "error"}, "", 1)


@pytest.mark.parametrize("nodes", [5, 13])
def test_without_any_one_trial_of_any_cut_the_run_is_not_accepted(simulate, nodes):
    """Pairs recur in the draws, so it is not enough that each planned pair ran once."""
    folder = simulate(Model([nodes]), halves(300 if nodes == 5 else 10)).report.folder
    evidence = read_evidence(folder)
    assert judge(folder, evidence).verdict == "accept"
    [measurement] = evidence.scans
    trials = evidence.trials_of(measurement)
    planned = [trial for trial in trials if trial.start.purpose != "alone"]
    assert len({trial.start.nodes for trial in planned}) < len(planned)
    for trial in planned:
        without = copy.copy(evidence)
        without.trials_of = lambda *_, gone=trial: [each for each in trials if each is not gone]
        without._derived = {}
        assert judge(folder, without).verdict == "inconclusive", trial.start


def test_flows_that_take_turns_are_mentioned_once(simulate):
    message = simulate(Model([4, 4], uplink=1, unfair=True), halves(150), switches=True).results["cut-quiet"].message
    assert (message.count("last flow"), "took turns" in message) == (1, True)


@pytest.mark.parametrize("entries", ["bandwidth:\n" + RAILS, halves() + RAILS], ids=["scan", "both"])
@pytest.mark.parametrize(("neighbour", "switches"), [(0.65, False), (0.2, False), (0.02, True), (None, True)])
def test_the_only_healthy_node_behind_a_weak_uplink_is_not_blamed(simulate, entries, neighbour, switches):
    model = Model([2, 3, 3]).slow_uplink(0, 0.5)
    if neighbour:
        model.slow_node("n2", neighbour)
    else:
        model.hanging.add("n2")
    run = simulate(model, entries, switches=switches)
    assert (run.verdict, bad_nodes(run.report) in ("n2", "")) == ("reject", True)
    assert [cause[:2] for cause in run.causes if cause != ("node", "n2") and cause[0] != "unmeasured"] == [
        ("shared_link", "n1")
    ]


@pytest.mark.parametrize("switches", [True, False])
def test_two_slow_nodes_that_make_up_a_leaf_are_both_blamed(simulate, switches):
    run = simulate(
        Model([2, 4], uplink=1).slow_node("n1", 0.6).slow_node("n2", 0.6), "bandwidth:\n" + RAILS, switches=switches
    )
    assert bad_nodes(run.report) == "n[1-2]"
