"""Finds the nodes behind a full link, given some pairs that it slowed.

While the link is full, a pair is as slow as those pairs if its nodes are on opposite sides of it, and faster if they
are on the same side. So each wave keeps enough known pairs to fill the link, and pairs the other nodes anew.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from statistics import median

from pytest_fabric.analysis.connectivity import Pair
from pytest_fabric.analysis.cuts import SLOWER

_SAME_LEVEL = 1.12
"""Pairs that share one full link have rates within this ratio."""
_CLEARLY_FASTER = 1.4
_VISIBLE_SHARE = 0.85
"""A link is kept so full that each pair gets at most this share of its full rate."""
_MAX_WAVES, _MAX_FRUITLESS_WAVES, _MAX_ATTEMPTS = 32, 3, 6

Rates = Mapping[Pair, float]


def slowest_pairs(rates: Rates) -> list[Pair]:
    """Returns the pairs that are about as slow as the slowest, which one link may be holding back."""
    slowest = min(rates.values(), default=0)
    return [pair for pair, rate in rates.items() if rate <= _SAME_LEVEL * slowest]


class _Sides:
    """Sets of nodes, in each of which it is known which nodes are on the same side of the link."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self._sets: dict[str, tuple[list[str], list[str]]] = {node: ([node], []) for node in nodes}
        self._places = {node: (node, False) for node in nodes}
        """For each node, the name of its set, and whether it is in the second of that set's two lists."""

    def __len__(self) -> int:
        return len(self._sets)

    def name(self, node: str) -> str:
        return self._places[node][0]

    def largest_first(self) -> list[tuple[list[str], list[str]]]:
        return sorted(self._sets.values(), key=lambda sides: -sum(map(len, sides)))

    def join(self, pair: Pair, *, apart: bool) -> bool:
        """Notes whether the two nodes are on opposite sides. Returns False if that contradicts what is known."""
        small, large = sorted(pair, key=lambda node: sum(map(len, self._sets[self.name(node)])))
        is_flipped = (self._places[small][1] != self._places[large][1]) != apart
        if self.name(small) == (name := self.name(large)):
            return not is_flipped
        for side, nodes in enumerate(self._sets.pop(self.name(small))):
            self._sets[name][side ^ is_flipped].extend(nodes)
            self._places |= dict.fromkeys(nodes, (name, bool(side ^ is_flipped)))
        return True


class Locator:
    def __init__(self, nodes: Sequence[str], full_rate: float, run: Callable[[Sequence[Pair]], Rates]) -> None:
        """`run` measures pairs both ways at once. It returns no rates if any of them gave no figure."""
        self._nodes, self._full_rate, self._run = nodes, full_rate, run
        self._random = random.Random(0)
        self._tried: set[frozenset[str]] = set()
        self._waves_left = _MAX_WAVES
        self._capacity = 0.0
        self._share_to_run = 1.0
        """The share of the spare nodes that run at once. It is lowered when they fill other links."""

    def locate(self, slowed: Rates, *, is_one_way: bool) -> tuple[list[str], list[str]] | None:
        """Returns the nodes on each side of the link that slowed these pairs most, the smaller side first."""
        core: Rates = {pair: slowed[pair] for pair in slowest_pairs(slowed)}
        self._share_to_run = 1 if len(core) == len(slowed) else 0.5
        for attempt in range(_MAX_ATTEMPTS):
            if len(core) < 2:
                break
            sides, core = self._sort_nodes(core, are_aligned=is_one_way and not attempt)
            if sides and not (core := self._on_one_of_several_links(*sides)):
                return sides
            self._share_to_run = max(0.25, self._share_to_run / 2)
            while len(core) > 2 and (fewer := self._on_fullest_link(list(core), sum(core.values()))):
                core = fewer
        return None

    def _measure(self, pairs: Sequence[Pair]) -> Rates:
        self._waves_left -= 1
        self._tried.update(map(frozenset, pairs))
        return self._run(pairs) if self._waves_left >= 0 else {}

    def _is_slowed(self, rate: float) -> bool:
        return SLOWER * rate < self._full_rate

    def _sort_nodes(self, core: Rates, *, are_aligned: bool) -> tuple[tuple[list[str], list[str]] | None, Rates]:
        """Returns the two sides. If the figures contradict each other, it returns pairs to start again from instead.

        `are_aligned` says that the first nodes of the pairs are probably on one side, which one wave can then show.
        """
        sides = _Sides(self._nodes)
        for pair in core:
            sides.join(pair, apart=True)
        needed, fruitless = self._pairs_to_fill(list(core.values())), 0
        while len(sides) > 1 and fruitless < _MAX_FRUITLESS_WAVES:
            kept, new = self._next_wave(sides, needed)
            if are_aligned:
                senders, receivers = zip(*core, strict=True)
                kept, new, are_aligned = [], list(zip(senders, receivers[1:] + receivers[:1], strict=True)), False
            if not (rates := self._measure(kept + new)):
                return None, {}
            level, before = median([rates[pair] for pair in kept] or [min(rates.values())]), len(sides)
            if len(slowest := slowest_pairs(rates)) > 1 and _CLEARLY_FASTER * rates[slowest[0]] < level:
                return None, {pair: rates[pair] for pair in slowest}  # A weaker link has shown. It comes first.
            if self._is_slowed(level):
                known = self._which_cross(rates, level)
                self._share_to_run = min(self._share_to_run, 1 if len(known) == len(rates) else 0.5)
                needed = self._pairs_to_fill([rates[pair] for pair, crosses in known.items() if crosses])
            else:
                # The link was not full. If one more pair would have filled it, none of the new pairs crosses it.
                known = dict.fromkeys(new, False) if len(kept) + 1 == needed else {}
                needed += len(kept) >= needed
            if not all(sides.join(pair, apart=crosses) for pair, crosses in known.items()):
                return None, {pair: rates[pair] for pair in slowest_pairs(rates) if self._is_slowed(rates[pair])}
            fruitless = 0 if len(sides) < before else fruitless + 1
        near, far = sorted(sides.largest_first()[0], key=len)
        return ((near, far) if len(near) > 1 else None), {}

    def _pairs_to_fill(self, shares: Sequence[float]) -> int:
        """Notes the link's capacity from the rates of the pairs that fill it, and returns how many pairs that takes."""
        self._capacity = sum(shares)
        return max(2, math.ceil(self._capacity / self._full_rate / _VISIBLE_SHARE))

    def _which_cross(self, rates: Rates, level: float) -> dict[Pair, bool]:
        """Returns whether each pair crosses the link that gives `level`. Those at another link's level are left out."""
        midway = math.sqrt(level * self._full_rate)
        crossing = (
            pair for pair, rate in rates.items() if level / _SAME_LEVEL < rate < min(midway, level * _SAME_LEVEL)
        )
        others = (pair for pair, rate in rates.items() if rate >= min(midway, level * _CLEARLY_FASTER))
        return dict.fromkeys(crossing, True) | dict.fromkeys(others, False)

    def _next_wave(self, sides: _Sides, needed: int) -> tuple[list[Pair], list[Pair]]:
        """Returns the pairs that are known to cross and are kept to fill the link, and the new pairs."""
        sets = sides.largest_first()
        crossing = [pair for near, far in sets for pair in zip(near, far, strict=False)]
        spare = [node for near, far in sets for node in (*near[len(far) :], *far[len(near) :])]
        if len(sets[0][0]) == len(sets[0][1]):
            crossing.append(crossing.pop(0))  # The largest set needs a free node for the others to be joined to.
        # A pair that is split between two spare nodes still loads the link, through whichever node is behind it.
        count = min(max(2, needed - int(self._share_to_run * len(spare)) // 4), len(crossing) - (1 if spare else 2))
        freed = [node for pair in crossing[max(0, count) :] for node in pair]
        new = self._pair_across_sets(sides, freed, spare)
        loading = sum(node in freed for node, _ in new)
        return crossing[: max(0, count)], new[: loading + math.ceil(self._share_to_run * (len(new) - loading))]

    def _pair_across_sets(self, sides: _Sides, freed: list[str], spare: list[str]) -> list[Pair]:
        """Pairs nodes that have not met, first so that each pair joins two more sets. Freed nodes choose first."""
        waiting = dict.fromkeys(node for each in (freed, spare) for node in self._random.sample(each, len(each)))
        joined, is_freed = _Sides(list(dict.fromkeys(map(sides.name, waiting)))), set(freed)
        pairs = []
        for node in list(waiting):
            if node not in waiting:
                continue
            del waiting[node]
            new = [each for each in reversed(waiting) if frozenset((node, each)) not in self._tried]
            own = joined.name(sides.name(node))
            partner = next((each for each in new if joined.name(sides.name(each)) != own), None)
            if partner is None and node in is_freed:
                partner = next(iter(new), None)
            if partner is not None:
                del waiting[partner]
                pairs.append((node, partner))
                joined.join((sides.name(node), sides.name(partner)), apart=False)
        return pairs

    def _on_one_of_several_links(self, near: Sequence[str], far: Sequence[str]) -> Rates:
        pairs = list(zip(near, self._random.sample(far, len(far)), strict=False))
        return self._on_fullest_link(pairs, self._capacity) if len(near) > 3 else {}

    def _on_fullest_link(self, pairs: Sequence[Pair], capacity: float) -> Rates:
        """Returns the slowest of these pairs if they are on several equally weak links, and none if they are on one.

        If some are left out, one link speeds up all of the others. An odd number relieves several links unequally.
        """
        rates = self._measure(self._random.sample(pairs, len(pairs) - (len(pairs) // 5 | 1)))
        slowest = {pair: rates[pair] for pair in slowest_pairs(rates) if self._is_slowed(rates[pair])}
        if len(slowest) < 2:
            return {}
        is_one_link = len(slowest) == len(rates) and SLOWER * sum(rates.values()) > capacity
        return {} if is_one_link else slowest
