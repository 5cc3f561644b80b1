"""Bounds the rate across any cut from the cuts that were run. docs/internals/scan.md gives the argument.

A group is a set of at most half of the nodes, which may be all that one link serves. If a cut sent a total of T across
the group's boundary, then each of its k nodes gets at least T / k when they all send across it.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

LOOKS = (4, 8, 16, 32, 64)
"""The numbers of random draws after which the bound is taken."""
EVERY_GROUP_UP_TO = 12
"""Up to this many nodes, every group is checked, and the bound is certain."""
_RISK = 0.002
"""The chance, at each look, that no draw loaded a given group as much as the bound assumes."""

Rates = NDArray[np.float64]
Groups = NDArray[np.bool_]
"""A row for each group and a column for each node."""


def largest_size(nodes: int, largest_group: int | None) -> int:
    """Returns the size of the largest group that matters. A larger one has the same boundary as the other nodes."""
    return min(nodes // 2, largest_group or nodes)


def carried(rates: Sequence[float] | Rates) -> Rates:
    """Returns, for each count c from 0, the least total rate that any c of these concurrent flows had.

    The rates are not simply added, because a flow that finishes early leaves its share to the others. But all flows
    send equal amounts, so any m of them carried at least m times the rate of their slowest.
    """
    totals = np.zeros(len(rates) + 1)
    for skipped, rate in enumerate(sorted(rates)):
        totals[skipped:] = np.maximum(totals[skipped:], rate * np.arange(len(totals) - skipped))
    return totals


def crossing_odds(nodes: int, size: int) -> Rates:
    """Returns, for each count c from 0, the chance that a random draw pairs c nodes of a group with outsiders."""
    odds = np.zeros(size + 1)
    if nodes % 2:
        # One node is idle, and it is either outside the group or inside it.
        odds += (1 - size / nodes) * crossing_odds(nodes - 1, size)
        odds[:-1] += size / nodes * crossing_odds(nodes - 1, size - 1)
        return odds
    log_factorial = np.concatenate(([0.0], np.cumsum(np.log(np.arange(1, nodes + 1)))))
    counts = np.arange(size % 2, min(size, nodes - size) + 1, 2)
    inside, outside = (size - counts) // 2, (nodes - size - counts) // 2
    logs = counts * np.log(2) - log_factorial[counts] - log_factorial[inside] - log_factorial[outside]
    odds[counts] = np.exp(logs - logs.max())
    odds /= odds.sum()
    return odds


@lru_cache(maxsize=32)
def _sure_crossings(nodes: int, largest: int, draws: int) -> list[int]:
    """Returns, for each size of group from 1, the count that at least one of the draws almost surely reaches."""
    at_most = (np.cumsum(crossing_odds(nodes, size))[:-1] for size in range(1, largest + 1))
    return [int(np.count_nonzero(each**draws <= _RISK)) for each in at_most]


def bound_from_draws(nodes: int, largest: int, draws: Sequence[Rates]) -> float | None:
    """Returns the rate that each flow gets across any cut, given what each uniformly random draw `carried`.

    It returns None before the first look.
    """
    if len(draws) < LOOKS[0]:
        return None
    counts = _sure_crossings(nodes, largest, max(look for look in LOOKS if look <= len(draws)))
    return float(np.min(np.min(draws, axis=0)[counts] / np.arange(1, largest + 1)))


@lru_cache(maxsize=8)
def every_group(nodes: int, largest: int) -> Groups:
    members = (group for size in range(1, largest + 1) for group in combinations(range(nodes), size))
    return np.array([[node in group for node in range(nodes)] for group in members])


def crossings(groups: Groups, pairs: Sequence[tuple[int, int]], *, is_duplex: bool) -> NDArray[np.int64]:
    """Returns how many flows of a cut cross each group's boundary in one direction at the same time."""
    first, second = (groups[:, list(ends)] for ends in zip(*pairs, strict=True))
    outward, inward = (first & ~second).sum(axis=1), (second & ~first).sum(axis=1)
    counts: NDArray[np.int64] = outward + inward if is_duplex else np.maximum(outward, inward)
    return counts


def full_loads(groups: Groups) -> NDArray[np.int64]:
    """Returns the most flows that can cross each group's boundary in one direction."""
    loads: NDArray[np.int64] = np.minimum(groups.sum(axis=1), (~groups).sum(axis=1))
    return loads
