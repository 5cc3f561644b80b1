"""Finds the groups of nodes that are behind weak links, and has each send across its link to confirm that."""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import zip_longest

from pytest_fabric.analysis.blame import MANY_PAIRS, blame_for, matching_pair_scan
from pytest_fabric.analysis.connectivity import Pair
from pytest_fabric.analysis.cuts import SLOWER, Wave, WeakLink, switch_groups, waves_of, weak_link
from pytest_fabric.cluster.scan.cut_runner import CutRunner
from pytest_fabric.cluster.scan.locating import Locator

MAX_LINKS = 4
_LOCATING_SAMPLES = 3


class LinkFinder:
    """Takes candidate groups from a `Locator`, from the pair scan or from the map, and adds to the runner's `links`."""

    def __init__(self, cuts: CutRunner) -> None:
        self._cuts, self._random = cuts, random.Random(0)

    def locate(self, wave: Wave, full_rate: float) -> bool:
        """Looks for the nodes behind the link that slowed the wave most. Returns whether it found them."""
        if self._cuts.task.measurement.load:
            return False
        assert self._cuts.floor
        few_samples = replace(self._cuts.floor.met_by_any_figure(), min_samples=_LOCATING_SAMPLES, min_duration=None)
        task = replace(self._cuts.duplex_task, limits=[few_samples], least_seconds=0)

        def run(pairs: Sequence[Pair]) -> dict[Pair, float]:
            measured = self._cuts.measure(task, pairs, "locate")
            return measured.rates if len(measured.rates) == len(pairs) else {}

        # A node that was slow alone at just this rate may be behind the link, if that is too slow even for one pair.
        healthy, alike = set(self._cuts.healthy_nodes()), (full_rate / SLOWER, full_rate * SLOWER)
        healthy |= {
            node for pair, rate in self._cuts.slow_by_themselves.items() if alike[0] < rate < alike[1] for node in pair
        }
        nodes = [node for node in self._cuts.nodes if node in healthy]
        slowed = {pair: rate for pair, rate in self._cuts.unexplained_rates(wave).items() if SLOWER * rate < full_rate}
        if not (sides := Locator(nodes, full_rate, run).locate(slowed, is_one_way=not wave.is_duplex)):
            return False
        ordered_sides = (sorted(side, key=nodes.index) for side in sides)
        near, far = sorted(ordered_sides, key=lambda side: (len(side), nodes.index(side[0])))
        return self._try_group(near, far) or self._weak_link(near, math.inf) is not None

    def try_partitions(self) -> None:
        """Tries the sets of nodes that, in the pair scan, passed among themselves and missed alone with the others."""
        assert self._cuts.floor
        scan = matching_pair_scan(self._cuts.task.measurement, self._cuts.evidence)
        trials = self._cuts.evidence.trials_of(scan) if scan else []
        if not scan or sum(each.start.purpose == "alone" for each in trials) <= MANY_PAIRS:
            return
        blame, parts = blame_for(scan, self._cuts.floor, self._cuts.evidence), defaultdict(list)
        for node in self._cuts.nodes if blame.partitions() else ():
            parts[blame.components.names((node, node))].append(node)
        *smaller, largest = sorted(parts.values(), key=len) or [[]]
        for near in [part for part in smaller if len(part) > 1][:MAX_LINKS]:
            self._cuts.measure(self._cuts.task, [(near[0], largest[0])], "alone")
            self._try_group(near, largest)

    def locate_by_map(self) -> None:
        """Looks among the map's switches for those whose uplinks explain a miss."""
        misses = [
            rates
            for wave in self._cuts.history
            if wave.start.purpose == "first" and (rates := self._cuts.unmet_pairs(wave))
        ]
        if self._cuts.links or self._cuts.task.measurement.load or not (misses and self._cuts.evidence.switches):
            return
        rates = min(misses, key=lambda each: min(each.values()))
        self._cuts.measure(self._cuts.task, [min(rates, key=rates.__getitem__)], "alone")
        groups = switch_groups(self._cuts.nodes, self._cuts.evidence).values()
        suspects = [group for group in groups if self._weak_link(group)]
        # The leaf that a weak one was paired with looks just as slow, until it has sent to others.
        for group in suspects if 1 < len(suspects) <= 2 * MAX_LINKS else ():
            if self._weak_link(group):
                self._cuts.run_one_way(self._across(group, self.besides(group)))
        links = list(filter(None, map(self._weak_link, suspects)))
        self._cuts.links = links if len(links) <= MAX_LINKS else []

    def _try_group(self, near: Sequence[str], far: Sequence[str]) -> bool:
        """Has one side send to the other, and notes the link if the figures bear it out. Returns whether they do."""
        self.load_fully(near, far)
        # A blamed node is on neither side, yet it may take a share of the near side's link.
        with_blamed = [node for node in self.besides(far) if node in near or self._cuts.is_at_fault(node)]
        if not (link := next(filter(None, map(self._weak_link, (near, with_blamed, far))), None)):
            return False
        self._cuts.links.append(link)
        # A node on either side may have been blamed for this link before it was known. A pass on its side clears it.
        for node, suspicions in [each for blame in self._cuts.blames for each in blame.slow_nodes.items()]:
            if all(link.is_crossed_by(attempt.pair) for each in suspicions for attempt in each.attempts):
                same_side = (each for each in self._cuts.nodes if not link.is_crossed_by((node, each)))
                partners = [each for each in same_side if not self._cuts.is_at_fault(each)]
                self._cuts.measure(self._cuts.task, [(node, each) for each in partners[:1]], "partner")
        return True

    def _weak_link(self, group: Sequence[str], floor: float | None = None) -> WeakLink | None:
        assert self._cuts.floor
        waves = waves_of(self._cuts.task.measurement, self._cuts.evidence)
        return weak_link(
            group, waves, floor or self._cuts.floor.quantity.value, lambda pair: any(map(self._cuts.is_at_fault, pair))
        )

    def load_fully(self, near: Sequence[str], far: Sequence[str]) -> None:
        """Has all of one side send to the other at once, unless a one-way cut did that already."""
        members, one_way = set(near), (wave for wave in self._cuts.history if wave.start.purpose == "first")
        if not any(len(pairs) >= min(len(near), len(far)) for wave in one_way for pairs in wave.crossing(members)):
            self._cuts.run_one_way(self._across(near, far))

    def _across(self, near: Sequence[str], far: Sequence[str]) -> list[Pair]:
        """Pairs the two sides. Receivers are taken from each leaf in turn, so as to fill no other uplink."""
        by_leaf = defaultdict(list)
        for node in self._random.sample(far, len(far)):
            by_leaf[self._cuts.evidence.switches.get(node)].append(node)
        receivers = (node for turn in zip_longest(*by_leaf.values()) for node in turn if node)
        return list(zip(near, receivers, strict=False))

    def besides(self, group: Collection[str]) -> list[str]:
        return [node for node in self._cuts.nodes if node not in group]
