"""The bound on any cut, against counting and against random draws."""

import random
from collections import Counter
from itertools import permutations

import pytest

from pytest_fabric.analysis.bisection import LOOKS, bound_from_draws, carried, crossing_odds
from pytest_fabric.cluster.scan.draws import draw, in_rack_order, random_pairs


def crossing(pairs, group):
    return sum((a in group) != (b in group) for a, b in pairs)


@pytest.mark.parametrize(("nodes", "size"), [(4, 2), (6, 1), (6, 3), (7, 2), (7, 3)])
def test_the_odds_are_those_of_counting_every_order(nodes, size):
    orders = permutations(range(nodes))
    counts = Counter(crossing(zip(order[::2], order[1::2], strict=False), range(size)) for order in orders)
    assert list(crossing_odds(nodes, size)) == pytest.approx(
        [counts[each] / counts.total() for each in range(size + 1)]
    )


@pytest.mark.parametrize(("nodes", "bound"), [(16, 5 / 7), (32, 10 / 16), (64, 19 / 31)])
def test_what_64_draws_prove_of_a_fabric_that_does_not_block(nodes, bound):
    assert bound_from_draws(nodes, nodes // 2, [carried([1] * (nodes // 2))] * 64) == pytest.approx(bound)


def test_a_group_just_under_the_floor_is_seldom_proven():
    rng, nodes, size, capacity, proven = random.Random(0), 32, 16, 7.99, 0
    for _ in range(50):
        counts = [crossing(random_pairs(range(nodes), rng), range(size)) for _ in range(LOOKS[-1])]
        draws = [carried([min(1, capacity / max(1, count))] * count + [1] * (16 - count)) for count in counts]
        proven += any(bound_from_draws(nodes, size, draws[:look]) > capacity / size * 1.001 for look in LOOKS)
    assert proven <= 1


def test_flows_that_finish_early_add_nothing_to_what_a_link_carried():
    assert list(carried([2, 1])) == [0, 1, 2]
    assert carried([0.1, 1, 1, 1])[-1] == 3


@pytest.mark.parametrize("nodes", range(4, 11))
def test_the_draws_of_a_small_cluster_pair_every_group_with_outsiders(nodes):
    names = list(range(nodes))
    draws = list(filter(None, (draw(names, number, None) for number in range(32))))
    for mask in range(1, 2**nodes - 1):
        group = {node for node in names if mask >> node & 1}
        assert max(crossing(pairs, group) for pairs in draws) == min(len(group), nodes - len(group))


@pytest.mark.parametrize("nodes", [16, 18, 24])
def test_one_cut_fills_the_uplinks_of_hosts_listed_by_rack_or_in_turn(nodes):
    pairs = in_rack_order(range(nodes))
    for group in (range(nodes // 2), range(nodes // 3, 2 * nodes // 3), range(0, nodes, 2)):
        assert crossing(pairs, group) == len(group)
