"""Scans of node pairs and of cuts, with the remeasuring that lets the judge lay each miss at the right door."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pytest_fabric.cluster.schedules import ALL_PAIRS_UP_TO, by_switch, cuts, scan_rounds
from pytest_fabric.cluster.waves import Task, Waves
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.judge.blame import PARTNERS_NEEDED, Attempt, Blame, Streak
from pytest_fabric.judge.connectivity import Pair, cut_pairs, ordered
from pytest_fabric.judge.results import listing
from pytest_fabric.judge.spread import own_figures
from pytest_fabric.spec.checks import Limit

_RETESTS_PER_NODE = 3
_SAME_FIGURE = 0.95
_PAIRS_REMEASURED_FROM_CUTS = 8


class Scan:
    def __init__(self, waves: Waves, task: Task, recorder: Recorder, spreads: Callable[[], Sequence[Limit]]) -> None:
        """`spreads` gives the floors that `spread` limits amount to, once the first figures are in."""
        self._waves, self._task, self._recorder, self._spreads = waves, task, recorder, spreads
        self._evidence = evidence = recorder.evidence
        self._blames = [Blame(task.measurement, limit, evidence) for limit in task.limits]
        self._nodes = [
            node for node in task.measurement.nodes_among(evidence.run.nodes) if node not in evidence.node_faults
        ]
        self._cut = set(cut_pairs(evidence))
        self._at_once = len(self._nodes)
        self._remeasured: set[Pair] = set()
        self._repeated: set[int] = set()
        self._retests: Counter[str] = Counter()
        self._retested: set[Pair] = set()

    def scan_pairs(self) -> None:
        rounds = scan_rounds(by_switch(self._nodes, self._evidence.switches))
        for waiting in (pairs for _ in self._waves.passes(self._task) for pairs in rounds):
            while waiting := [pair for pair in waiting if self._is_worth_trying(pair)]:
                if self._nothing_works():
                    break
                # Spread over the round, since pairs that follow each other tend to share their leaves.
                stride = math.ceil(len(waiting) / self._at_once)
                self._run(waiting[::stride])
                del waiting[::stride]
                self._follow_up(lambda streak: len({attempt.pair for attempt in streak.attempts}) >= PARTNERS_NEEDED)
        self._follow_up(lambda streak: True)
        self._settle_spreads()
        sampled = [pair for pairs in rounds for pair in pairs] if len(self._nodes) > ALL_PAIRS_UP_TO else None
        self._recorder.add(records.Scanned(measurement=self._task.measurement, pairs=sampled))

    def scan_cuts(self) -> None:
        planned = cuts(self._nodes, self._evidence.switches) if len(self._nodes) > 1 else []
        for pairs in (cut for _ in self._waves.passes(self._task) for cut in planned):
            self._run([pair for pair in pairs if self._is_worth_trying(pair)], coupled=True)
        self._add_spreads()
        # Slowest first. Once a miss is fine alone, those that were less slow need no trial of their own.
        for _ in range(_PAIRS_REMEASURED_FROM_CUTS):
            if not (slowest := self._slowest_in_company()):
                break
            blame, attempt = slowest
            self._remeasure_alone(attempt)
            self._retest_suspects(lambda streak: any(each.is_alone for each in streak.attempts))
            slowed = [each for each in blame.unmet if each.outcome == "fail" and blame.met_alone(each.pair)]
            self._repeat_slowed_waves(blame, slowed[:1])
            if slowed or (attempt.outcome != "fail" and blame.met_alone(attempt.pair)):
                break
        self._retest_suspects(lambda streak: streak.lane.is_finishing)
        self._leave_out_silent_nodes()
        pairs = [pair for cut in planned for pair in cut]
        self._recorder.add(records.Scanned(measurement=self._task.measurement, pairs=pairs))

    def _run(self, pairs: Sequence[Sequence[str]], **how: Any) -> None:
        self._waves.run(self._task, pairs, **how)
        for blame in self._blames:
            blame.update()

    def _nothing_works(self) -> bool:
        """Where no pair has given a figure in two rounds, each further one would only cost another deadline."""
        waves = self._blames[0].waves.values()
        return len(waves) >= 2 and not any(each.seconds or each.has_wrong_data for wave in waves for each in wave)

    def _add_spreads(self) -> None:
        self._blames += [Blame(self._task.measurement, floor, self._evidence) for floor in self._spreads()]

    def _settle_spreads(self) -> None:
        """A median that the scan's own concurrency has lowered would hide a slow node."""
        floors: Sequence[Limit] = ()
        fixed = len(self._blames)
        while self._spreads() != floors and self._spreads():
            while self._raises_the_median():
                pass
            floors = self._spreads()
            del self._blames[fixed:]
            self._add_spreads()
            self._follow_up(lambda streak: True)

    def _raises_the_median(self) -> bool:
        """Measures alone the fastest pair at or below the median that has not been."""
        figures, blame = own_figures(self._task.measurement, self._evidence), self._blames[0]
        for reading in reversed(figures[: len(figures) // 2 + 1]):
            pair = ordered(reading.trial.begun.nodes[0], reading.trial.begun.nodes[1], self._evidence)
            if not (pair in self._remeasured or blame.tried_alone(pair)) and self._is_worth_trying(pair):
                self._remeasure_alone(before := blame.attempts[pair][0])
                return 0 < blame.attempts[pair][-1].seconds < _SAME_FIGURE * before.seconds
        return False

    def _leave_out_silent_nodes(self) -> None:
        """Each further pair with one would cost a deadline. Its neighbours come first: the fault may be a spine's."""
        blame = self._blames[0]
        for node in list(blame.silent_nodes):
            for neighbour in self._neighbours(node):
                pair = ordered(node, neighbour, self._evidence)
                has_hung = any(not attempt.is_whole for attempt in blame.attempts[pair])
                if node in blame.silent_nodes and not has_hung and self._is_worth_trying(pair):
                    self._run([pair], purpose="partner")
            streak = blame.silent_nodes.get(node)
            if streak and node not in self._evidence.node_faults and not self._task.measurement.load:
                partners = listing(list(dict.fromkeys(attempt.partner_of(node) for attempt in streak.attempts)))
                message = f"it gives no figure with {partners}, which work with others"
                self._recorder.add(records.NodeFault(node=node, kind="isolated", message=message))

    def _neighbours(self, node: str) -> list[str]:
        """The nearest under its own switch; without a map, one on either side."""
        switches, place = self._evidence.switches, self._nodes.index(node)
        nearest = sorted(
            (each for each in self._nodes if each != node), key=lambda each: abs(self._nodes.index(each) - place)
        )
        same_leaf = [each for each in nearest if node in switches and switches.get(each) == switches[node]]
        return same_leaf[:1] or nearest[:2]

    def _is_worth_trying(self, pair: Sequence[str]) -> bool:
        return (
            self._evidence.node_faults.keys().isdisjoint(pair)
            and ordered(pair[0], pair[1], self._evidence) not in self._cut
        )

    def _follow_up(self, is_due: Callable[[Streak], bool]) -> None:
        """Until nothing is left to ask: one answer can clear a node, and so reopen the misses put down to it."""
        trials = -1
        while trials != len(self._evidence.trials):
            trials = len(self._evidence.trials)
            for blame in self._blames:
                for attempt in list(blame.unmet):
                    if self._needs_trial_alone(blame, attempt):
                        self._remeasure_alone(attempt)
                self._repeat_slowed_waves(blame, blame.unmet)
            self._retest_suspects(is_due)
            self._leave_out_silent_nodes()

    def _needs_trial_alone(self, blame: Blame, attempt: Attempt) -> bool:
        is_settled = attempt.is_alone or attempt.has_wrong_data or not (attempt.is_whole or attempt.ran_out_of_time)
        is_done = attempt.pair in self._remeasured or blame.tried_alone(attempt.pair)
        return not (is_settled or is_done or blame.is_explained(attempt.pair))

    def _remeasure_alone(self, attempt: Attempt) -> None:
        self._remeasured.add(attempt.pair)
        # A second chance for an undecided pair is one more look at it, and must pay the same price.
        looks = max(reading.series.look for reading in attempt.readings) * (attempt.outcome == "inconclusive")
        self._run([attempt.trial.begun.nodes], purpose="alone", first_look=looks + 1)

    def _repeat_slowed_waves(self, blame: Blame, attempts: Iterable[Attempt]) -> None:
        for attempt in list(attempts):
            begun = attempt.trial.begun
            is_new = begun.purpose == "first" and begun.wave not in self._repeated
            if not (
                is_new
                and (attempt.outcome == "fail" or attempt.ran_out_of_time)
                and not attempt.is_alone
                and blame.met_alone(attempt.pair)
            ):
                continue
            self._repeated.add(begun.wave)
            company = [each for each in blame.waves[begun.wave] if each.is_whole or each.ran_out_of_time]
            self._run(
                [each.trial.begun.nodes for each in company], purpose="again", repeats_wave=begun.wave, coupled=True
            )
            # Where the miss did not come back, the company is still a suspect, and the scan is as careful.
            slowed = sum(each in blame.excused for each in company) or len(company)
            self._at_once = max(1, min(self._at_once, slowed) // 2)

    def _slowest_in_company(self) -> tuple[Blame, Attempt] | None:
        """Among the misses, if there are any. Otherwise it serves to estimate the oversubscription."""
        open_ones = [
            (attempt.outcome == "fail", reading.badness, blame, attempt)
            for blame in self._blames
            for attempts in blame.attempts.values()
            for attempt in attempts
            if self._needs_trial_alone(blame, attempt)
            for reading in attempt.readings
            if reading.assessment
        ]
        return max(open_ones, key=lambda each: each[:2])[2:] if open_ones else None

    def _retest_suspects(self, is_due: Callable[[Streak], bool]) -> None:
        for blame in self._blames:
            for node in list(blame.streaks):
                while not blame.is_at_fault(node) and self._retests[node] < _RETESTS_PER_NODE:
                    partners = (
                        self._partner_for(node, each, blame) for each in blame.streaks.get(node, ()) if is_due(each)
                    )
                    if not (partner := next(filter(None, partners), None)):
                        break
                    self._retests[node] += 1
                    self._retested.add(pair := ordered(node, partner, self._evidence))
                    self._run([pair], purpose="partner")

    def _partner_for(self, node: str, streak: Streak, blame: Blame) -> str | None:
        """A node that is proven with others; if this one ever passed, one that it passed with."""
        if all(blame.is_at_fault(attempt.partner_of(node)) for attempt in streak.attempts):
            return None
        former = blame.passed_with(node, streak.lane)
        candidates = [
            other
            for other in self._nodes
            if other != node
            and other not in streak.convincing
            and (other in former or not former or former & streak.convincing)
            and blame.passed_with(other, streak.lane.partners) - {node}
            and not blame.is_at_fault(other)
            and ordered(node, other, self._evidence) not in self._retested
            and self._is_worth_trying((node, other))
        ]
        return min(candidates, key=lambda other: other in blame.streaks, default=None)
