"""What the real controller and judge blame for each fault in a simulated cluster. Links run at 400 Gb/s."""

import random

import pytest

from pytest_fabric.cluster.transport.agents import Answer
from pytest_fabric.node.protocol import Failure
from pytest_fabric.report.hosts import bad_nodes
from pytest_fabric.report.terminal import terminal_lines
from tests.support.simulator.model import Model

RAILS = "bandwidth:\n  rails: {between: nodes, floor: 300 Gb/s}\n"
HALVES = "  cut: {between: halves, floor: 300 Gb/s}\n"
PAIRS = "collectives:\n  ring: {op: sendrecv, size: 1 GiB, scope: pairs, floor: {busbw: 300 Gb/s}}\n"


@pytest.mark.parametrize(("nodes", "rounds"), [(8, 7), (9, 9)])
def test_a_healthy_cluster_takes_no_extra_round_and_no_restart(simulate, nodes, rounds):
    run = simulate(Model([nodes], rails=2), RAILS)
    assert (run.verdict, run.findings, run.waves) == ("accept", [], {"first": rounds})
    flows = run.report.evidence.trials[1].flows
    assert list(flows) == ["0>1@0+", "0>1@1+", "1>0@0+", "1>0@1+"]


@pytest.mark.parametrize("thresholds", [RAILS, PAIRS], ids=["messages", "collectives"])
def test_a_slow_node_is_blamed_after_two_trials_alone(simulate, thresholds):
    run = simulate(Model([8, 8]).slow_node("n7", 0.5), thresholds)
    assert run.causes == [("node", "n7")]
    assert [label[-3:] for label in run.unmet] == ["-n7"]
    assert run.waves == {"first": 15, "alone": 2}
    assert run.findings[0].command.startswith("mpirun -H n")
    assert "sendrecv_perf" in run.findings[0].command


def test_the_rail_and_direction_are_named(simulate):
    run = simulate(Model([4], rails=4).slow_node("n2", 0.5, ["out"], rails=[2]), RAILS)
    [finding] = run.findings
    assert (finding.nodes, finding.rail, finding.direction) == (["n2"], 2, "out")
    assert "CUDA_VISIBLE_DEVICES=2 " in finding.command


def test_rails_that_are_only_slow_together(simulate):
    [finding] = simulate(Model([4], rails=2, slow={("n3", "bus"): 1}), RAILS).findings
    assert (finding.nodes, finding.rail) == (["n3"], None)
    assert "with all rails busy" in finding.message


def test_a_node_with_several_bad_pairs_is_not_blamed_for_them(simulate):
    pairs = [("n1", "n4"), ("n2", "n4"), ("n4", "n6"), ("n4", "n8"), ("n5", "n7")]
    model = Model([8])
    for pair in pairs:
        model.slow_pair(*pair, 0.2)
    run = simulate(model, RAILS)
    assert sorted(run.causes) == [("pair", *pair) for pair in pairs]
    assert (run.unmet, bad_nodes(run.report)) == ({"rails-quiet": "fail"}, "")


def test_with_two_nodes_the_pair_is_blamed(simulate):
    run = simulate(Model([2]).slow_node("n1", 0.5), RAILS)
    assert run.causes == [("pair", "n1", "n2")]
    assert run.unmet == {"rails-quiet-n1": "error", "rails-quiet-n2": "error", "rails-quiet": "fail"}


def test_where_every_pair_is_slow_no_node_is_singled_out(simulate):
    run = simulate(Model([6]), RAILS.replace("300", "800"))
    assert ([finding.kind for finding in run.findings], run.verdict) == (["environment"], "reject")


@pytest.mark.parametrize("onset", [3, 7])
def test_a_node_that_turns_slow_during_the_scan(simulate, onset):
    model = Model([8], before_wave=lambda model, wave: wave == onset and model.slow_node("n5", 0.3))
    run = simulate(model, RAILS)
    assert (run.causes, run.unmet) == ([("node", "n5")], {"rails-quiet-n5": "fail"})


def test_a_retest_does_not_erase_a_miss(simulate):
    model = Model([6], before_wave=lambda model, wave: model.slow_node("n5", 0.3 if wave == 2 else 1))
    run = simulate(model, RAILS)
    [finding] = run.findings
    assert (run.verdict, finding.kind, "n5" in finding.nodes) == ("reject", "pair", True)
    assert "comes and goes" in finding.message


def test_a_shared_link_gates_halves_only_and_lowers_the_concurrency(simulate):
    scan = simulate(Model([8, 8], uplink=2), RAILS)
    assert (scan.verdict, [finding.kind for finding in scan.findings]) == ("accept", ["shared_link"])
    assert scan.waves["again"] <= 3
    both = simulate(Model([8, 8], uplink=2), RAILS + HALVES)
    assert (both.unmet, len(both.findings)) == ({"cut-quiet": "fail"}, 1)
    assert both.results["cut-quiet"].oversubscription == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("switches", [True, False])
def test_a_cut_that_the_order_of_the_hosts_hides_is_found(simulate, switches):
    model = Model([8, 8], uplink=6)
    random.Random(3).shuffle(model.nodes)
    assert simulate(model, "bandwidth:\n" + HALVES.replace("300", "350"), switches=switches).verdict == "reject"


def test_flows_that_take_turns_at_being_last_do_not_pass_a_cut(simulate):
    run = simulate(Model([4, 4], uplink=1, unfair=True), "bandwidth:\n" + HALVES.replace("300", "150"))
    assert run.unmet == {"cut-quiet": "fail"}
    assert run.results["cut-quiet"].value == pytest.approx(100e9 / 8, rel=0.05)
    assert [finding.kind for finding in run.findings] == ["shared_link"]


def test_halves_alone_can_name_a_slow_node(simulate):
    assert simulate(Model([4, 4]).slow_node("n3", 0.3), "bandwidth:\n" + HALVES).causes == [("node", "n3")]


def test_an_uplink_too_slow_for_one_pair_blames_no_node(simulate):
    run = simulate(Model([2, 4], uplink=0.5), RAILS)
    assert [finding.kind for finding in run.findings] == ["pair"] * 8


def test_a_node_whose_ranks_never_meet_is_soon_left_out_of_everything(simulate):
    model = Model([8], hanging={"n4"})
    run = simulate(model, RAILS + "collectives: {sum: {op: reduce, size: [8 B, 16 B], ceiling: {p50: 1 s}}}")
    assert run.causes == [("unmeasured", "n4")]
    assert {label for label in run.unmet if "sum" not in label} == {"nodes-n4", "rails-quiet-n4"}
    assert model.deadlines_spent <= 4


@pytest.mark.parametrize("switches", [True, False])
def test_a_dead_spine_blames_no_node(simulate, switches):
    across = {(f"n{a}", f"n{b}") for a in range(1, 7) for b in range(7, 13)}
    run = simulate(Model([6, 6], hanging=across), RAILS, switches=switches)
    assert (bad_nodes(run.report), len(run.findings), run.verdict) == ("", 1, "inconclusive")


def test_a_spine_that_dies_in_mid_scan_blames_no_node(simulate):
    across = {(f"n{a}", f"n{b}") for a in range(1, 5) for b in range(5, 9)}
    model = Model([4, 4], before_wave=lambda model, wave: wave == 4 and model.hanging.update(across))
    assert bad_nodes(simulate(model, RAILS, switches=True).report) == ""


def test_a_scan_in_which_nothing_works_gives_up(simulate):
    model = Model([16], hanging={f"n{number}" for number in range(1, 17)})
    run = simulate(model, RAILS)
    assert (model.deadlines_spent, len(run.findings), bad_nodes(run.report), run.verdict) == (2, 1, "", "inconclusive")


def test_running_out_of_time_behind_an_uplink_blames_no_node(simulate):
    run = simulate(Model([8, 8], uplink=0.99), RAILS.replace("Gb/s", "Gb/s, size: 4 GiB, timeout: 3 s"))
    assert bad_nodes(run.report) == ""


def test_one_offs_in_two_different_pairs_are_no_shared_link(simulate):
    def one_offs(model, wave):
        model.slow_pair("n1", "n8", 0.3 if wave == 1 else 1).slow_pair("n2", "n7", 0.3 if wave == 3 else 1)

    run = simulate(Model([8], before_wave=one_offs), RAILS)
    assert (run.verdict, sorted(run.causes)) == ("reject", [("pair", "n1", "n8"), ("pair", "n2", "n7")])


def test_a_shared_link_does_not_excuse_a_far_worse_miss(simulate):
    model = Model(
        [4, 4], uplink=1, before_wave=lambda model, wave: model.slow_pair("n1", "n8", 0.02 if wave == 1 else 1)
    )
    run = simulate(model, RAILS)
    assert (run.verdict, ("pair", "n1", "n8") in run.causes) == ("reject", True)


def test_a_shared_link_does_not_excuse_a_crash(simulate):
    class Crashing(Model):
        crashes = iter([True])

        def ask(self, requests):
            answers = super().ask(requests)
            if "n1" in requests and "1>0" in str(requests["n1"].message) and next(self.crashes, False):
                answers["n1"] = Answer(Failure("crash", "rank 0 was killed by SIGSEGV"), 1)
            return answers

    assert simulate(Crashing([4, 4], uplink=1), RAILS).verdict == "reject"


def test_a_hang_while_retesting_a_cut_is_not_accepted(simulate):
    model = Model([8], before_wave=lambda model, wave: wave == 4 and model.hanging.update(model.nodes))
    assert simulate(model, "bandwidth:\n" + HALVES, switches=True).unmet["cut-quiet"] == "error"


def test_the_switch_map_names_an_uplink_that_is_slow_for_one_pair(simulate):
    [finding] = simulate(Model([4, 4, 4], uplink=0.5), RAILS, switches=True).findings
    assert (finding.kind, "leaf0, leaf1, leaf2" in finding.message) == ("shared_link", True)


def test_a_pair_that_hangs_is_unmeasured_and_not_retried(simulate):
    model = Model([6], hanging={("n2", "n5")})
    run = simulate(model, RAILS)
    assert (run.causes, run.unmet) == ([("unmeasured", "n2", "n5")], {"rails-quiet": "error"})
    assert model.deadlines_spent == 1


def test_wrong_data_is_traced_to_its_node(simulate):
    run = simulate(Model([5], corrupting={"n2"}), RAILS)
    assert (run.causes, run.unmet) == ([("node", "n2")], {"rails-quiet-n2": "fail"})
    assert "wrong data" in run.findings[0].message


@pytest.mark.parametrize("lines", range(20, 130, 9))
def test_a_scan_that_is_cut_short_blames_nobody_for_its_own_concurrency(simulate, lines):
    run = simulate(Model([3, 3], uplink=1), RAILS, lines=lines)
    assert run.verdict == "inconclusive"
    assert {finding.kind for finding in run.findings} <= {"shared_link"}


def test_a_scan_that_is_not_required_blames_nobody(simulate):
    thresholds = RAILS.replace("Gb/s", "Gb/s, required: false") + "topology: {gpus: {count: 1}}"
    run = simulate(Model([4]).slow_node("n1", 0.1), thresholds)
    assert (run.verdict, run.findings, run.unmet) == ("accept", [], {"rails-quiet-n1": "fail"})


@pytest.mark.slow
def test_a_sampled_scan_states_its_coverage_and_the_table_stays_short(simulate):
    run = simulate(Model([13] * 10).slow_node("n41", 0.5), RAILS)
    assert (run.causes, run.unmet) == ([("node", "n41")], {"rails-quiet-n41": "fail"})
    assert run.results["rails-quiet"].coverage == pytest.approx(16 / 129, rel=0.05)
    assert "of 8,385 pairs measured" in run.results["rails-quiet"].message
    lines = [text for text, _ in terminal_lines(run.report)]
    assert len(lines) < 20
    assert any("rails-quiet (129 nodes)" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_mixtures_of_faults_blame_exactly_what_was_planted(simulate, seed):
    draw = random.Random(seed)
    leaves = [draw.randint(3, 5) for _ in range(draw.randint(2, 3))]
    model = Model(leaves, rails=draw.randint(1, 2), uplink=draw.choice([1, 2, 99, 99]), noise=0.02, seed=seed)
    *bad, a, b = draw.sample(model.nodes, draw.randint(2, 4))
    for node in bad:
        model.slow_node(node, draw.uniform(0.1, 0.6), draw.choice([["in"], ["out"], ["in", "out"]]), [model.rails - 1])
    pairs = [{a, b}] * draw.randint(0, 1)
    if pairs:
        model.slow_pair(a, b, 0.4)
    run = simulate(model, RAILS + HALVES, switches=draw.random() < 0.5)
    assert sorted(finding.nodes[0] for finding in run.findings if finding.kind == "node") == sorted(bad)
    assert [set(finding.nodes) for finding in run.findings if finding.kind == "pair"] == pairs
    assert {label[12:] for label in run.unmet if label.startswith("rails-quiet-")} == set(bad)
    # Two links' worth may never fill up, since a slow node leaves part of its share to the others.
    if model.uplink != 2:
        assert any(finding.kind == "shared_link" for finding in run.findings) == (model.uplink == 1)


def test_an_old_pass_alone_does_not_excuse_a_pair_that_turns_slow_later_in_a_soak(simulate):
    model = Model([2, 6], uplink=1, before_wave=lambda model, wave: wave == 25 and model.slow_pair("n1", "n8", 0.3))
    run = simulate(model, RAILS.replace("Gb/s", "Gb/s, soak: 40 s"))
    assert (run.verdict, ("pair", "n1", "n8") in run.causes) == ("reject", True)


def test_a_node_that_keeps_flapping_is_taken_for_a_shared_link_only_once(simulate):
    """Twice it is slow in a planned wave, fine in the next, and slow in the one after."""
    model = Model([12], before_wave=lambda model, wave: model.slow_node("n5", 0.3 if wave in (1, 3, 4, 6) else 1))
    run = simulate(model, RAILS)
    assert (run.unmet, run.waves["again"]) == ({"rails-quiet": "fail"}, 1)


@pytest.mark.parametrize(("nodes", "switches", "warns"), [(14, False, True), (4, True, False), (2, False, False)])
def test_cuts_without_a_switch_map_say_that_the_worst_may_have_been_missed(simulate, nodes, switches, warns):
    run = simulate(Model([nodes]), "bandwidth:\n" + HALVES.replace("Gb/s", "Gb/s, spread: 20%"), switches=switches)
    messages = [result.message for label, result in run.results.items() if label.startswith("cut")]
    assert (run.verdict, ["worst cut may have been missed" in each for each in messages]) == ("accept", [warns] * 2)


def test_cuts_with_a_higher_floor_than_the_scans_do_not_blame_the_nodes_behind_an_uplink(simulate):
    """The scan stopped sampling at its own floor, which leaves some pairs inside the leaf undecided at the higher."""
    model = Model([4, 5], uplink=2, seed=8, noise=0.02).slow_uplink(0, 0.5)
    run = simulate(model, RAILS + HALVES.replace("300", "380"))
    assert (run.verdict, bad_nodes(run.report)) == ("reject", "")


ONE_OF_8_CPUS = {"cpu_count": 8, "cpus_allowed": [0]}


def test_a_node_that_is_slow_for_want_of_cpus_is_not_blamed(simulate):
    run = simulate(Model([6], inventories={"n2": ONE_OF_8_CPUS}).slow_node("n2", 0.4), RAILS)
    assert (run.verdict, run.unmet) == ("inconclusive", {"rails-quiet-n2": "error"})
    assert (run.causes, run.findings[0].checks) == ([("environment", "n2")], [run.results["rails-quiet-n2"].check.id])


def test_a_slow_node_is_still_blamed_beside_one_that_lacks_cpus(simulate):
    run = simulate(Model([6], inventories={"n2": ONE_OF_8_CPUS}).slow_node("n2", 0.4).slow_node("n5", 0.4), RAILS)
    assert (run.verdict, run.causes) == ("reject", [("environment", "n2"), ("node", "n5")])


def test_the_only_node_with_enough_cpus_is_not_blamed_for_the_others(simulate):
    model = Model([4], inventories=dict.fromkeys(["n2", "n3", "n4"], ONE_OF_8_CPUS))
    run = simulate(model.slow_node("n2", 0.4).slow_node("n3", 0.4).slow_node("n4", 0.4), RAILS)
    assert (run.verdict, run.causes) == ("inconclusive", [("environment", "n2", "n3", "n4")])


def test_ranks_that_are_slow_to_meet_get_the_checks_timeout(simulate):
    waits = []

    class Watched(Model):
        def ask(self, requests):
            waits.extend(request.timeout for request in requests.values() if "'join'" in str(request.message))
            return super().ask(requests)

    simulate(Watched([2]), "device: cuda\nbandwidth: {rails: {between: nodes, floor: 1 GB/s, timeout: 10 min}}")
    assert min(waits) >= 600
