"""Runs the waves of a `CutScan`, and keeps what they have shown so far."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from pytest_fabric.analysis.blame import Blame
from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.cuts import SLOWER, Wave, WeakLink, pair_of
from pytest_fabric.analysis.readings import SLOWEST
from pytest_fabric.checks.checks import Limit
from pytest_fabric.cluster.measure.waves import Task, Waves
from pytest_fabric.cluster.scan.retests import Partners
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Evidence

_NOISE = 1.04


class CutRunner:
    def __init__(
        self,
        waves: Waves,
        task: Task,
        evidence: Evidence,
        nodes: Sequence[str],
        blames: Sequence[Blame],
        floor: Limit | None,
    ) -> None:
        """`floor` is the one that the search tries to miss. `blames` is the scan's own list, which may still grow."""
        self._waves, self._partners = waves, Partners(nodes, evidence)
        self.task, self.evidence, self.nodes, self.blames, self.floor = task, evidence, nodes, blames, floor
        self.duplex_task = replace(task, both_ways=task.measurement.direction != "both")
        self.history: list[Wave] = []
        self.planned_pairs: list[Pair] = []
        self.one_way_cuts: list[Sequence[Pair]] = []
        self.links: list[WeakLink] = []
        self.slow_by_themselves: dict[Pair, float] = {}
        """The rates of the pairs that were no faster alone. Their slowness is no sign of a shared link."""
        self.limited_nodes: set[str] = set()
        """The nodes of a pair that meets the floor one way, but not both ways at once."""
        self.is_over = False
        """Whether further draws would tell nothing new."""
        self._best_rates: dict[str, float] = {}

    def measure(self, task: Task, pairs: Sequence[Pair], purpose: records.Purpose, **how: Any) -> Wave:
        before = len(self.evidence.trials_of(task.measurement))
        usable = list(filter(self._partners.is_measurable, pairs))
        self._waves.run(task, usable, purpose=purpose, coupled=purpose != "alone", **how)
        for blame in self.blames:
            blame.update()
        wave = Wave(self.evidence.trials_of(task.measurement)[before:])
        if wave.trials:
            self.history.append(wave)
        for pair, rate in wave.rates.items():
            self._best_rates |= {node: max(rate, self._best_rates.get(node, 0)) for node in pair}
        return wave

    def run_one_way(self, cut: Sequence[Pair]) -> Wave:
        self.planned_pairs += cut
        self.one_way_cuts.append(cut)
        return self.measure(self.task, cut, "first")

    def run_both_ways(self, cut: Sequence[Pair], purpose: records.Purpose, **how: Any) -> Wave:
        self.planned_pairs += cut
        wave = self.measure(self.duplex_task, cut, purpose, **how)
        # A hang or wrong data already decides the check, and each further cut could cost another timeout.
        self.is_over |= not (wave.trials and wave.is_complete)
        return wave

    def healthy_nodes(self) -> list[str]:
        """Returns the nodes that are neither blamed nor behind a link that is already known."""
        behind = {node for link in self.links for node in link.behind}
        behind.update(node for blame in self.blames for node in (blame.pair_scan or blame).behind_slow_uplinks)
        return [node for node in self.nodes if node not in behind and not self.is_at_fault(node)]

    def is_at_fault(self, node: str) -> bool:
        return any(blame.is_at_fault(node) for blame in self.blames)

    def unexplained_rates(self, wave: Wave) -> dict[Pair, float]:
        healthy = set(self.healthy_nodes()) - self.limited_nodes
        return {
            pair: rate
            for pair, rate in wave.rates.items()
            if healthy.issuperset(pair) and ordered(*pair, self.evidence) not in self.slow_by_themselves
        }

    def slowed_pairs(self, wave: Wave) -> dict[Pair, float]:
        """Returns the rates of the pairs that lost more of their nodes' best rates than the wave's other pairs did.

        Each node is compared with itself, because healthy links differ.
        """
        rates = self.unexplained_rates(wave)
        shares = {pair: rate / min(self._best_rates[node] for node in pair) for pair, rate in rates.items()}
        best = max(shares.values(), default=1)
        usual = fmean([share for share in shares.values() if _NOISE * share >= best] or [1])
        return {pair: rates[pair] for pair, share in shares.items() if SLOWER * share < usual}

    def unmet_pairs(self, wave: Wave) -> dict[Pair, float]:
        """Returns the rates of the pairs that did not meet the floor, and that nothing explains yet."""
        if not (self.floor and wave.rates):
            return {}
        unmet = wave.unmet(self.floor)
        took_turns = any(each.flow == SLOWEST for each in unmet)
        pairs = set(wave.pairs) if took_turns else {pair_of(each.trial) for each in unmet}
        # Where the hosts miss both ways by themselves, only a pair that is slower than the others shows anything.
        is_limited = self.limited_nodes and wave.start.both_ways
        rates = self.slowed_pairs(wave) if is_limited else self.unexplained_rates(wave)
        return {pair: rate for pair, rate in rates.items() if pair in pairs}
