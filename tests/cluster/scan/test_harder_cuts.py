"""With no switch map and hosts in no order, the planned cuts load only part of a leaf's uplink."""

import random

import pytest

from pytest_fabric.cluster.scan import cuts as scanning
from tests.support.simulator.job_model import JobModel
from tests.support.simulator.model import Model

RAILS = "  rails: {between: nodes, floor: 300 Gb/s}\n"
HALVES = "  cut: {between: halves, floor: 300 Gb/s}\n"
PLANNED = 3


def shuffled(links, kind=Model, **noise):
    """Three flows through an uplink of 2.4 links are slowed but meet the floor. It takes four to miss it."""
    model = kind([4] * 4, **noise).slow_uplink(0, links)
    random.Random(0).shuffle(model.nodes)
    return model


def cuts_in(run, under="quiet"):
    first = [each for each in run.trials if each.purpose == "first" and each.measurement.under == under]
    return len({each.wave for each in first if each.measurement.scope == "halves"})


@pytest.mark.slow
@pytest.mark.parametrize("entries", [HALVES, RAILS + HALVES], ids=["cuts", "scan"])
def test_flows_that_slow_down_together_lead_to_the_cut_that_misses(simulate, monkeypatch, entries):
    run = simulate(shuffled(2.4), "bandwidth:\n" + entries)
    [finding] = run.findings
    assert (run.unmet, finding.kind) == ({"cut-quiet": "fail"}, "shared_link")
    assert {"n1", "n2", "n3", "n4"} <= set(finding.nodes)
    monkeypatch.setattr(scanning, "harder_cuts", lambda *_: [])
    assert simulate(shuffled(2.4), "bandwidth:\n" + entries).verdict == "accept"


def test_a_slow_node_does_not_end_the_search(simulate):
    run = simulate(shuffled(2.4).slow_node("n9", 0.5), "bandwidth:\n" + RAILS + HALVES)
    assert [finding.kind for finding in run.findings] == ["node", "shared_link"]


def test_healthy_links_that_differ_cost_no_further_cut(simulate):
    run = simulate(shuffled(4, variation=0.2, noise=0.02), "bandwidth:\n" + RAILS + HALVES)
    assert (run.verdict, cuts_in(run)) == ("accept", PLANNED)


def test_an_uplink_that_fills_but_meets_the_floor_is_accepted_after_seven_more_at_most(simulate):
    run = simulate(shuffled(2.4), "bandwidth:\n" + HALVES.replace("300", "200"))
    assert (run.verdict, run.findings, cuts_in(run)) == ("accept", [], PLANNED + 7)
    assert run.results["cut-quiet"].value == pytest.approx(0.6 * 50e9, rel=0.02)


def test_a_soak_repeats_the_cuts_that_it_found(simulate):
    run = simulate(shuffled(2.4), "bandwidth:\n" + HALVES.replace("300 Gb/s", "200 Gb/s, soak: 60 s"))
    passes, rest = divmod(cuts_in(run), PLANNED + 7)
    assert (run.verdict, passes > 1, rest) == ("accept", True, 0)


def test_a_slowdown_is_taken_over_the_same_cuts(simulate):
    thresholds = "bandwidth:\n" + HALVES.replace("300 Gb/s", "200 Gb/s, under: busy, slowdown: 20%")
    thresholds += "contention: {busy: {pattern: all_to_all, share_gpus: true}}"
    run = simulate(shuffled(2.4, JobModel), thresholds)
    assert (run.verdict, cuts_in(run) > PLANNED) == ("accept", True)
    assert run.results["cut-busy"].value == pytest.approx(0.6 * 50e9, rel=0.02)
