from collections import Counter
from itertools import combinations

import pytest

from pytest_fabric.cluster.scan.schedules import cuts, scan_rounds


def names(count):
    return [f"n{number}" for number in range(count)]


def is_disjoint(pairs):
    return len({node for pair in pairs for node in pair}) == 2 * len(pairs)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 17, 64, 127, 128])
def test_all_pairs_take_the_fewest_rounds_there_can_be(count):
    rounds = scan_rounds(names(count))
    assert len(rounds) == count - 1 + count % 2
    assert all(map(is_disjoint, rounds))
    assert sorted(pair for pairs in rounds for pair in pairs) == sorted(combinations(names(count), 2))


@pytest.mark.parametrize("count", [129, 1024])
def test_a_larger_cluster_is_sampled_and_no_node_is_left_out(count):
    rounds = scan_rounds(names(count))
    pairs = [pair for each in rounds for pair in each]
    assert (len(rounds), len(pairs)) == (16, len(set(pairs)))
    assert all(map(is_disjoint, rounds))
    assert min(sum(node in pair for pair in pairs) for node in names(count)[-3:]) >= 13


def test_in_a_sample_every_two_leaves_meet():
    leaves = {(int(a[1:]) // 32, int(b[1:]) // 32) for pairs in scan_rounds(names(1024)) for a, b in pairs}
    assert leaves >= set(combinations(range(32), 2))


@pytest.mark.parametrize("count", range(2, 12))
def test_every_node_is_in_some_cut(count):
    found = cuts(names(count), {})
    assert all(is_disjoint(cut) and len(cut) == count // 2 for cut in found)
    assert {node for cut in found for pair in cut for node in pair} == set(names(count))


def test_by_the_switch_map_every_pair_of_the_first_cut_crosses_the_top():
    switches = {node: (f"spine{place % 2}", f"leaf{place % 4}") for place, node in enumerate(names(16))}
    assert all((switches[a][0], switches[b][0]) == ("spine0", "spine1") for a, b in cuts(names(16), switches)[0])


@pytest.mark.parametrize("sizes", [(8, 8, 8), (4, 4, 4, 4, 4), (4, 4, 5), (3, 8, 7, 2), (1, 1, 1), (2, 3, 2)])
def test_by_the_switch_map_all_of_each_leaf_sends_away_from_it_in_some_cut(sizes):
    switches = {f"n{leaf}-{place}": (f"leaf{leaf}",) for leaf, size in enumerate(sizes) for place in range(size)}
    senders = [
        Counter(switches[pair[side]] for pair in cut if switches[pair[0]] != switches[pair[1]])
        for cut in cuts(list(switches), switches)
        for side in (0, 1)
    ]
    assert tuple(max(each[f"leaf{leaf}",] for each in senders) for leaf in range(len(sizes))) == sizes
