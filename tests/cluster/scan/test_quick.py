"""`--fabric-quick` gives each node two partners and runs one all_reduce. It can reject, and never accepts."""

from collections import Counter

import pytest

from pytest_fabric.audit.windows import status_of
from pytest_fabric.cluster.scan.schedules import scan_rounds
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import judge, measure

RAILS = "bandwidth: {rails: {between: nodes, floor: 300 Gb/s}}\n"
ALL_REDUCE = "collectives: {sum: {op: all_reduce, size: 1 GiB, floor: {busbw: 1 GB/s}}}\n"
NO_NETWORK = "bandwidth: {copies: {between: peers, floor: 1 GB/s}}\n"


@pytest.fixture
def preflight(tmp_path):
    def preflight(model, thresholds):
        measure(model, thresholds, tmp_path, quick=True)
        return judge(tmp_path)

    return preflight


@pytest.mark.parametrize("count", [3, 4, 5, 64, 1023])
def test_each_node_gets_two_partners_and_is_in_one_pair_at_a_time(count):
    rounds = scan_rounds([f"n{number}" for number in range(count)], quick=True)
    pairs = {frozenset(pair) for pairs in rounds for pair in pairs}
    assert list(Counter(node for pair in pairs for node in pair).values()) == [2] * count
    assert len(rounds) == 2 + count % 2
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in rounds)


def test_a_healthy_cluster_is_partial_even_if_every_check_ran(preflight):
    run = preflight(Model([8], rails=2), RAILS + ALL_REDUCE)
    assert (run.verdict, run.unmet, run.report.judgement.not_selected) == ("partial", {}, [])
    assert Counter(trial.measurement.scope for trial in run.trials) == {"pairs": 8, "cluster": 1}
    assert set(status_of(run.report).clauses.values()) == {"not_measured"}


def test_nothing_else_is_measured(preflight):
    limits = """
        bandwidth:
          copies: {between: peers, floor: 1 GB/s}
          long: {between: nodes, floor: 300 Gb/s, soak: 1 h}
          rails: {between: nodes, floor: 300 Gb/s}
          cut: {between: halves, floor: 300 Gb/s}
    """
    run = preflight(Model([4], rails=2), limits)
    assert {result.check.name for result in run.results.values()} == {"nodes", "connectivity", "rails", "fabric_quick"}
    assert Counter(trial.measurement.scope for trial in run.trials) == {"pairs": 4, "cluster": 1}


@pytest.mark.parametrize("thresholds", [RAILS, NO_NETWORK], ids=["by the floor", "as outliers"])
@pytest.mark.parametrize("slow", [["n1"], ["n4", "n5"], ["n2", "n4"]], ids=["one", "neighbours", "around a good one"])
def test_slow_nodes_are_named(preflight, thresholds, slow):
    model = Model([9], rails=2)
    for node in slow:
        model.slow_node(node, 0.4, rails=[1])
    run = preflight(model, thresholds)
    assert (run.verdict, sorted(run.causes)) == ("reject", [("node", node) for node in slow])


@pytest.mark.parametrize("thresholds", [RAILS, NO_NETWORK], ids=["by the floor", "as outliers"])
def test_a_healthy_node_is_not_blamed_for_the_routes_to_both_of_its_partners(preflight, thresholds):
    run = preflight(Model([6], rails=2).slow_pair("n1", "n2", 0.5).slow_pair("n2", "n3", 0.5), thresholds)
    assert (run.verdict, sorted(run.causes)) == ("reject", [("pair", "n1", "n2"), ("pair", "n2", "n3")])
