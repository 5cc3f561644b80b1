"""The first sentence of a scan's finding names the culprit, its figure and the limit. Links run at 400 Gb/s."""

import pytest

from tests.support.simulator.model import Model

RAILS = "bandwidth: {rails: {between: nodes, floor: 300 Gb/s}}"
CEILING = "collectives: {a: {op: sendrecv, size: 1 GB, scope: pairs, ceiling: {p50: 50 ms}}}"
SPREAD = "bandwidth: {a: {between: nodes, floor: 50 Gb/s, spread: 20%}}"
FLOOR = "against a floor of 300 Gb/s"


def exact(*leaves, **fields):
    return Model(list(leaves), noise=0, **fields)


CASES = {
    "node": (exact(4).slow_node("n3", 0.125), RAILS, False, f"n3 is slow in both directions: 50 Gb/s {FLOOR}"),
    "rail": (
        exact(4, rails=2).slow_node("n2", 0.5, ["out"], [1]),
        RAILS,
        False,
        f"n2 is slow when it sends on rail 1: 200 Gb/s {FLOOR}",
    ),
    "ceiling": (exact(4).slow_node("n3", 0.2), CEILING, False, "n3 is slow: 100 ms against a p50 ceiling of 50 ms"),
    "spread": (
        exact(6).slow_node("n3", 0.5),
        SPREAD,
        False,
        "n3 is slow in both directions: 200 Gb/s against a floor of 320 Gb/s (20% below the median)",
    ),
    "wrong data": (
        exact(4, corrupting={"n2"}),
        RAILS,
        False,
        "n2 is corrupting data when it receives: wrong data in 1 of 8 elements",
    ),
    "pair": (exact(4).slow_pair("n2", "n4", 0.25), RAILS, False, f"The pair n2 and n4 is slow: 100 Gb/s {FLOOR}"),
    "every pair": (exact(6, rate=25e9), RAILS, False, f"All 15 pairs are slow: 200 Gb/s {FLOOR}"),
    "uplink": (
        exact(4, 4, 4).slow_uplink(1, 1),
        RAILS,
        True,
        f"The uplinks of leaf1 are a bottleneck with 3 pairs running at once: 133.3 Gb/s {FLOOR}",
    ),
    "uplink, no map": (
        exact(2, 2, uplink=1),
        RAILS,
        False,
        f"A link shared by n1, n2, n3, n4 is a bottleneck with 2 pairs running at once: 200 Gb/s {FLOOR}",
    ),
    "partition": (exact(3, 3, 3).slow_uplink(1, 0.5), RAILS, True, f"The uplinks of leaf1 are slow: 200 Gb/s {FLOOR}"),
    "partition, no map": (
        exact(3, 3, 3).slow_uplink(1, 0.5),
        RAILS,
        False,
        f"The links from n4, n5, n6 to the other nodes are slow: 200 Gb/s {FLOOR}",
    ),
}


@pytest.mark.parametrize(("model", "thresholds", "switches", "sentence"), CASES.values(), ids=CASES)
def test_the_first_sentence_stands_alone(simulate, model, thresholds, switches, sentence):
    [finding] = simulate(model, thresholds, switches=switches).findings
    assert finding.message.partition(". ")[0] == sentence


def test_each_of_two_slow_nodes_is_told_why_it_has_no_result(simulate):
    run = simulate(exact(2).slow_node("n1", 0.125), RAILS)
    assert "n2 was only paired with n1, and that pair is slow (50 Gb/s)" in run.results["rails-quiet-n2"].message
