"""Chooses the cuts that are tried for want of a switch map, and how many. They depend on no figure."""

import random
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from pytest_fabric.analysis import bisection
from pytest_fabric.analysis.bisection import EVERY_GROUP_UP_TO, LOOKS
from pytest_fabric.analysis.connectivity import Pair
from pytest_fabric.checks.checks import Limit, MeasuredCheck, PathCheck, TimedCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.cluster.scan.schedules import cuts

FEWEST_NODES = 4
"""With fewer nodes, a cut has one pair, and there is nothing to search for."""
_TRIED_PAIRS = 768
"""Under `cuts: tried`, the draws have about this many pairs in all. Draws differ less the more pairs each has."""
_CANDIDATES = 100

T = TypeVar("T")


class Goal(NamedTuple):
    """A floor that the draws try to prove for any cut."""

    floor: Limit
    largest_group: int | None
    most_draws: int
    """The number of draws after which the search ends without that proof."""
    is_required: bool
    must_prove: bool


def goals_of(measurement: Measurement, checks: Iterable[MeasuredCheck], nodes: int) -> list[Goal]:
    """Returns a goal for each floor that the checks set on this measurement."""
    floors = (each for each in checks if isinstance(each, TimedCheck) and each.measurement == measurement)
    return [
        Goal(each.limit, each.largest_group, _most_draws(each, nodes), each.required, each.must_prove_any_cut)
        for each in floors
        if (each.limit.quantity.value or each.limit.share) and not each.obstacle
    ]


def _most_draws(check: TimedCheck, nodes: int) -> int:
    if check.must_prove_any_cut:
        return LOOKS[-1]
    if not check.required:
        return LOOKS[0]
    return max([LOOKS[0], *(look for look in LOOKS[:-1] if look * (nodes // 2) <= _TRIED_PAIRS)])


def in_rack_order(nodes: Sequence[str]) -> list[Pair]:
    """Pairs each node with one about half of the list away, at an odd distance.

    Run both ways, this fills the uplinks of any leaf whose hosts are listed together, or alternate with another's.
    """
    half = len(nodes) // 2
    shift = 1 - half % 2
    return [(nodes[place], nodes[half + (place ^ shift)]) for place in range(half)]


def random_pairs(nodes: Sequence[T], rng: random.Random) -> list[tuple[T, T]]:
    """Pairs the nodes uniformly at random. Of an odd number, one is left out."""
    shuffled = rng.sample(nodes, len(nodes))
    return list(zip(shuffled[::2], shuffled[1::2], strict=False))


def draw(nodes: Sequence[str], number: int, largest_group: int | None) -> list[Pair]:
    """Returns the draw with that number, counted from 0. It is empty if the earlier ones have loaded every group."""
    if len(nodes) > EVERY_GROUP_UP_TO:
        return random_pairs(nodes, random.Random(number))
    cover = _cover(len(nodes), bisection.largest_size(len(nodes), largest_group))
    return [(nodes[a], nodes[b]) for a, b in cover[number]] if number < len(cover) else []


@lru_cache(maxsize=8)
def _cover(nodes: int, largest: int) -> list[list[tuple[int, int]]]:
    """Returns few draws such that each group has all of its nodes paired with outsiders in one of them."""
    groups, rng = bisection.every_group(nodes, largest), random.Random(0)
    sizes, reached = bisection.full_loads(groups), np.zeros(len(groups), dtype=np.int64)
    cover = []
    while len(groups):
        candidates = [random_pairs(range(nodes), rng) for _ in range(_CANDIDATES)]
        counts = np.maximum(reached, [bisection.crossings(groups, each, is_duplex=True) for each in candidates])
        best = int(np.argmin(((1 - counts / sizes) ** 2).sum(axis=1)))
        cover.append(candidates[best])
        is_open = counts[best] < sizes
        groups, sizes, reached = groups[is_open], sizes[is_open], counts[best][is_open]
    return cover


def _healthy_draws(nodes: int, largest_group: int | None, share: float, most: int) -> int:
    """Returns how many draws a fabric that does not block takes, if the floor is that share of its rate."""
    largest = bisection.largest_size(nodes, largest_group)
    if nodes > EVERY_GROUP_UP_TO:
        full_rate = bisection.carried([1] * (nodes // 2))
        bounds = ((look, bisection.bound_from_draws(nodes, largest, [full_rate] * look)) for look in LOOKS)
        return next((look for look, bound in bounds if look < most and (bound or 0) >= share), most)
    groups, cover = bisection.every_group(nodes, largest), _cover(nodes, largest)[:most]
    reached = np.maximum.accumulate([bisection.crossings(groups, each, is_duplex=True) for each in cover])
    is_short = (reached / bisection.full_loads(groups)).min(axis=1) < share
    return min(len(cover), 1 + int(is_short.sum()))


def healthy_cuts(
    measurement: Measurement, checks: Sequence[MeasuredCheck], nodes: Sequence[str], rate: float, *, has_map: bool
) -> tuple[int, int]:
    """Returns how many cuts run as the measurement says and how many both ways, on a fabric that gives that rate."""
    goals, count = goals_of(measurement, checks, len(nodes)), len(nodes)
    if has_map or count < FEWEST_NODES or not goals:
        return len(cuts(nodes, {})), 0
    largest = max(goal.largest_group or count for goal in goals)
    shares = [goal.floor.share.value if goal.floor.share else goal.floor.quantity.value / rate for goal in goals]
    draws = max(
        _healthy_draws(count, largest, share, goal.most_draws) for share, goal in zip(shares, goals, strict=True)
    )
    planned = len(cuts(nodes, {})) if compares_cuts(measurement, checks) else 1 + count % 2
    return planned, draws + (count > EVERY_GROUP_UP_TO)


def compares_cuts(measurement: Measurement, checks: Sequence[MeasuredCheck]) -> bool:
    """Whether a `spread`, a load or a soak compares one-way figures, so that draws cannot stand in for planned cuts."""
    only_floors = all(isinstance(each, TimedCheck | PathCheck) and each.measurement == measurement for each in checks)
    return bool(measurement.soak or measurement.load) or not only_floors
