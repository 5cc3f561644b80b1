"""Reads the waves of `between: halves`: the rate that they prove for any cut, and the weak links that they show."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import median

import numpy as np

from pytest_fabric.analysis import bisection
from pytest_fabric.analysis.connectivity import Pair
from pytest_fabric.analysis.readings import SLOWEST, Reading, read_flows, read_trial, unmet_by_last_flows
from pytest_fabric.checks.checks import Limit
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence, Trial
from pytest_fabric.evidence.records import TrialStart

SLOWER = 1.07
"""Flows of a cut whose rates differ by a smaller ratio than this count as equally fast."""
_SAME_CAPACITY = 1.15
"""A link's capacity is refuted by a wave in which this many times as much crossed it."""
_OVERFULL = 1.4
"""A link that is offered this many times its capacity must slow every pair that crosses it."""


@dataclass(eq=False)
class Wave:
    """Trials of pairs that ran at the same time. It is a whole cut, or a retest of one or more pairs."""

    trials: list[Trial]

    @property
    def start(self) -> TrialStart:
        return self.trials[0].start

    @property
    def is_cut(self) -> bool:
        return self.start.purpose in ("first", "draw", "climb")

    @property
    def is_duplex(self) -> bool:
        return self.start.both_ways or self.start.measurement.direction == "both"

    @property
    def pairs(self) -> list[Pair]:
        return list(map(pair_of, self.trials))

    @cached_property
    def rates(self) -> dict[Pair, float]:
        """The median rate of each pair's slowest flow. A pair that lacks a figure for some flow is left out."""
        flows = {pair_of(trial): read_flows(trial) for trial in self.trials}
        return {
            pair: min(flow.median_rate("algbw") for flow in each)
            for pair, each in flows.items()
            if all(flow.is_valid for flow in each)
        }

    @property
    def is_complete(self) -> bool:
        return len(self.rates) == len(self.trials)

    @cached_property
    def carried(self) -> bisection.Rates:
        """For each count from 0, the least total rate of any so many pairs. The wave must be complete.

        Pairs are ranked anew in each sample, because flows can take turns at being slow.
        """
        by_round = []
        for flows in self.start.rounds:
            samples = min(len(trial.flows[flow].seconds) for trial in self.trials for flow in flows)
            seconds = np.array([[trial.flows[flow].seconds[:samples] for flow in flows] for trial in self.trials])
            by_round.append(np.median(np.sort(seconds.max(axis=1), axis=0), axis=1))
        return bisection.carried((self.start.measurement.size or 0) / np.max(by_round, axis=0))

    def readings(self, limit: Limit) -> list[Reading]:
        return [reading for trial in self.trials for reading in read_trial(trial, limit)]

    def unmet(self, limit: Limit) -> list[Reading]:
        """Returns the flows that do not pass or, if all do, the last flow of each sample if that does not."""
        readings = self.readings(limit)
        return [each for each in readings if each.outcome != "pass"] or list(unmet_by_last_flows(readings, SLOWEST))

    def crossing(self, group: Collection[str]) -> list[list[Pair]]:
        """Returns the pairs that cross the group's boundary, in sets whose flows go the same way at the same time."""
        outward = [(a, b) for a, b in self.rates if a in group and b not in group]
        inward = [(a, b) for a, b in self.rates if b in group and a not in group]
        return list(filter(None, [outward + inward] if self.is_duplex else [outward, inward]))


def pair_of(trial: Trial) -> Pair:
    return trial.start.nodes[0], trial.start.nodes[1]


def waves_of(measurement: Measurement, evidence: Evidence) -> list[Wave]:
    def group() -> list[Wave]:
        by_wave = groupby(evidence.trials_of(measurement), lambda trial: trial.start.wave)
        return [Wave(list(trials)) for _, trials in by_wave]

    return evidence.derive(("waves", measurement), group)


def has_full_map(nodes: Iterable[str], evidence: Evidence) -> bool:
    return all(node in evidence.switches for node in nodes)


def switch_groups(nodes: Sequence[str], evidence: Evidence) -> dict[str, list[str]]:
    """Returns the nodes under each switch of the map, leaves first. Switches that split the nodes alike give one."""
    under: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for node in nodes:
        path = evidence.switches.get(node, ())
        for depth in range(len(path)):
            under[path[: depth + 1]].append(node)
    groups, boundaries = {}, {frozenset(nodes)}
    for path in sorted(under, key=lambda path: len(under[path])):
        if (members := frozenset(under[path])) not in boundaries:
            groups[path[-1]] = under[path]
            boundaries |= {members, frozenset(nodes) - members}
    return groups


def proven_rate(
    waves: Iterable[Wave], nodes: Sequence[str], largest_group: int | None, evidence: Evidence
) -> float | None:
    """Returns the rate that each flow is shown to get across any cut, or None if the cuts show none."""
    cuts = [wave for wave in waves if wave.is_cut]
    if not cuts or not all(cut.is_complete for cut in cuts):
        return None
    largest = bisection.largest_size(len(nodes), largest_group)
    if has_full_map(nodes, evidence):
        known = [*map(set, switch_groups(nodes, evidence).values()), *({node} for node in nodes)]
        groups = np.array([[node in group for node in nodes] for group in known])
    elif len(nodes) <= bisection.EVERY_GROUP_UP_TO:
        groups = bisection.every_group(len(nodes), largest)
    else:
        draws = [cut for cut in cuts if cut.start.purpose == "draw"]
        if any(len(draw.trials) != len(nodes) // 2 for draw in draws):
            return None
        return bisection.bound_from_draws(len(nodes), largest, [draw.carried for draw in draws])
    places, totals = {node: place for place, node in enumerate(nodes)}, np.zeros(len(groups))
    for cut in cuts:
        if not all(a in places and b in places for a, b in cut.pairs):
            return None
        pairs = [(places[a], places[b]) for a, b in cut.pairs]
        totals = np.maximum(totals, cut.carried[bisection.crossings(groups, pairs, is_duplex=cut.is_duplex)])
    return float(np.min(totals / bisection.full_loads(groups))) or None


@dataclass(frozen=True)
class WeakLink:
    """A link that cannot give the floor to all of the nodes behind it at once."""

    behind: list[str]
    capacity: float
    """In bytes a second, on the slowest rail."""
    cut: Wave
    """The cut that loaded it most."""
    pairs: list[Pair]
    """The pairs of that cut that shared it."""
    best_rate: float
    """The best rate that a pair had across it, with fewer others."""

    @property
    def share(self) -> float:
        """The rate that it leaves to each of those pairs."""
        return self.capacity / len(self.pairs)

    @property
    def slowdown(self) -> float:
        return self.best_rate / self.share

    def is_crossed_by(self, pair: Pair) -> bool:
        return (pair[0] in self.behind) != (pair[1] in self.behind)


def weak_link(
    group: Sequence[str], waves: Iterable[Wave], floor: float, has_faulty_node: Callable[[Pair], bool]
) -> WeakLink | None:
    """Returns the link that the group is behind, if the figures show that there is one and that it misses the floor.

    Every pair that crossed in the fullest cut must have been slowed, and no other wave may contradict its capacity.
    """
    members = set(group)
    loads = [(wave, pairs) for wave in waves for pairs in wave.crossing(members)]
    as_stated = [(wave, pairs) for wave, pairs in loads if wave.is_cut and not wave.start.both_ways]
    if not as_stated:
        return None
    cut, pairs = max(reversed(as_stated), key=lambda load: len(load[1]))
    rates = [cut.rates[pair] for pair in pairs if not has_faulty_node(pair)]
    best_rate = max(wave.rates[pair] for wave, each in loads for pair in each)
    if len(rates) < 2 or median(rates) >= floor or SLOWER * max(rates) > best_rate:
        return None
    capacity = _total(cut, pairs)
    link = WeakLink(list(group), capacity, cut, pairs, best_rate)
    return None if any(_contradicts(wave, each, link, has_faulty_node) for wave, each in loads) else link


def _contradicts(wave: Wave, crossing: Sequence[Pair], link: WeakLink, has_faulty_node: Callable[[Pair], bool]) -> bool:
    """Whether the wave, in which those pairs crossed the link together, shows that its nodes or capacity are wrong."""
    if _total(wave, crossing) > _SAME_CAPACITY * link.capacity:
        return True
    rates, behind = [wave.rates[pair] for pair in crossing], set(link.behind)
    level = median(rates)
    inside = (rate for pair, rate in wave.rates.items() if behind.issuperset(pair) and not has_faulty_node(pair))
    if _OVERFULL * level < link.best_rate and any(level / SLOWER < rate < level * SLOWER for rate in inside):
        return True  # A pair that should not use the link was slowed just like those that do.
    # A pair that gets less than its share is held back elsewhere, and asks little of this link.
    demanding = sum(_SAME_CAPACITY * rate > link.capacity / len(rates) for rate in rates)
    return demanding * link.best_rate > _OVERFULL * link.capacity and SLOWER * max(rates) > link.best_rate


def _total(wave: Wave, pairs: Iterable[Pair]) -> float:
    return float(bisection.carried([wave.rates[pair] for pair in pairs])[-1])


def is_limited_both_ways(waves: Iterable[Wave], limit: Limit) -> bool:
    """Whether some pair, by itself, meets the limit one way but twice failed to when it ran both ways at once.

    The hosts then cannot send and receive at the floor together, which the limit does not ask of them.
    """
    outcomes: dict[Pair, list[tuple[bool, bool]]] = defaultdict(list)
    for wave in waves:
        if wave.start.purpose == "alone" and wave.is_complete:
            outcomes[wave.pairs[0]].append((wave.start.both_ways, not wave.unmet(limit)))
    return [(True, False), (False, True), (True, False)] in outcomes.values()
