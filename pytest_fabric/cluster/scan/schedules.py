"""Which nodes are paired with which, and when."""

import random
from collections.abc import Mapping, Sequence

from pytest_fabric.analysis.connectivity import Pair

ALL_PAIRS_UP_TO = 128
"""Nodes. Real faults are often in one pair, which a sample of the pairs would likely miss."""
_SAMPLED_ROUNDS = 16


def by_switch(nodes: Sequence[str], switches: Mapping[str, tuple[str, ...]]) -> list[str]:
    """Nodes under one switch side by side; otherwise in the order given."""
    return sorted(nodes, key=lambda node: switches.get(node, ()))


def scan_rounds(nodes: Sequence[str]) -> list[list[Pair]]:
    """Rounds of disjoint pairs: N-1 of them give all pairs, or N where each node of an odd number sits one out."""
    seats = len(nodes) + len(nodes) % 2
    turns = list(range(seats - 1))
    if len(nodes) <= ALL_PAIRS_UP_TO:
        return [_round_robin(nodes, seats, turn) for turn in turns]
    # Neighbours likely share a leaf, which shows a sound node behind a bad uplink to be sound.
    neighbours = list(zip(nodes[::2], nodes[1::2], strict=False))
    # In the given order a round would join each leaf to only one or two others, and most leaves would never meet.
    shuffled, places = random.Random(0).sample(nodes, len(nodes)), {node: place for place, node in enumerate(nodes)}
    rounds, taken = [neighbours], set(neighbours)
    for turn in turns[: _SAMPLED_ROUNDS - 1]:
        pairs = ((a, b) if places[a] < places[b] else (b, a) for a, b in _round_robin(shuffled, seats, turn))
        rounds.append([pair for pair in pairs if pair not in taken])
    return rounds


def _round_robin(nodes: Sequence[str], seats: int, turn: int) -> list[Pair]:
    """The last seat stays put, and the others go round it."""
    circle = seats - 1
    places = [(turn, circle)] + [((turn + step) % circle, (turn - step) % circle) for step in range(1, seats // 2)]
    return [(nodes[min(pair)], nodes[max(pair)]) for pair in places if max(pair) < len(nodes)]


def cuts(nodes: Sequence[str], switches: Mapping[str, tuple[str, ...]]) -> list[list[Pair]]:
    """Ways to halve the cluster, each pairing one half with the other. With a switch map the first crosses the top."""
    in_order = by_switch(nodes, switches)
    shuffled = random.Random(0).sample(in_order, len(in_order))
    found: dict[frozenset[Pair], list[Pair]] = {}
    sat_out: set[str] = set()
    turned = _around_the_middle(in_order, switches)
    for order in (in_order, in_order[::2] + in_order[1::2], shuffled, *turned):
        is_turned = any(order is each for each in turned)
        if len(order) % 2:
            # Another each time, so that every node is in some cut.
            sitter = next((node for node in (order[len(order) // 2], *order) if node not in sat_out), order[-1])
            sat_out.add(sitter)
            order = [node for node in order if node != sitter]
        half = len(order) // 2
        pairs = list(zip(order[:half], order[half:], strict=True))
        # The turned cut may have the first one's pairs, and differ only in who sends together.
        found.setdefault(frozenset(pair if is_turned else (min(pair), max(pair)) for pair in pairs), pairs)
    return list(found.values())


def _around_the_middle(in_order: list[str], switches: Mapping[str, tuple[str, ...]]) -> list[list[str]]:
    """The first cut uses only part of the uplinks of a leaf that it splits. Starting from that leaf keeps it whole."""
    middle = switches.get(in_order[len(in_order) // 2])
    places = [place for place, node in enumerate(in_order) if middle and switches.get(node) == middle]
    is_split = len(places) > 1 and (len(in_order) % 2 or places[0] < len(in_order) // 2)
    return [in_order[places[0] :] + in_order[: places[0]]] if is_split and places[0] else []
