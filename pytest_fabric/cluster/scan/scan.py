"""Scans of node pairs and of cuts, with the remeasuring that lets the judge lay each miss at the right door."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pytest_fabric.analysis.blame import (
    MANY_PAIRS,
    PARTNERS_NEEDED,
    Attempt,
    Blame,
    Streak,
    is_among_fewer,
    scan_beside,
)
from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.spread import median_rates
from pytest_fabric.checks.checks import Limit
from pytest_fabric.cluster.measure.waves import Task, Waves
from pytest_fabric.cluster.scan.cuts import harder_cuts
from pytest_fabric.cluster.scan.retests import Partners, Thinning
from pytest_fabric.cluster.scan.schedules import ALL_PAIRS_UP_TO, by_switch, cuts, scan_rounds
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.text import listing

_SAME_FIGURE = 0.95
_PAIRS_REMEASURED_FROM_CUTS = 8
_FRUITLESS_ROUNDS_OF_SUSPECTS = 4


class Scan:
    def __init__(self, waves: Waves, task: Task, recorder: Recorder, spreads: Callable[[], Sequence[Limit]]) -> None:
        """`spreads` gives the floors that `spread` limits amount to, once the first figures are in."""
        self._waves, self._task, self._recorder, self._spreads = waves, task, recorder, spreads
        self._evidence = evidence = recorder.evidence
        self._blames = [Blame(task.measurement, limit, evidence) for limit in task.limits]
        self._nodes = [
            node for node in task.measurement.nodes_among(evidence.run.nodes) if node not in evidence.node_faults
        ]
        self._partners, self._thinning = Partners(self._nodes, evidence), Thinning()
        self._remeasured: dict[Pair, int] = {}
        """With the latest planned wave that this was for."""
        self._repeated: set[int] = set()
        self._is_wary = False

    def scan_pairs(self) -> None:
        rounds = scan_rounds(by_switch(self._nodes, self._evidence.switches))
        for planned in (pairs for _ in self._waves.passes(self._task) for pairs in rounds):
            for wave in self._in_turns(planned):
                if self._nothing_works():
                    break
                self._run(wave)
                self._follow_up(lambda streak: len({attempt.pair for attempt in streak.attempts}) >= PARTNERS_NEEDED)
        self._follow_up(lambda streak: True)
        self._settle_spreads()
        if self._clears_a_suspect():
            self._follow_up(lambda streak: True)
        sampled = [pair for pairs in rounds for pair in pairs] if len(self._nodes) > ALL_PAIRS_UP_TO else None
        self._recorder.add(records.ScanEnd(measurement=self._task.measurement, pairs=sampled))

    def scan_cuts(self) -> None:
        planned = cuts(self._nodes, self._evidence.switches) if len(self._nodes) > 1 else []
        planned += self._round_that_was_crowded()
        planned += self._cuts_when_quiet(besides=planned)
        harder = self._harder_cuts()  # The first pass uses it up, and a soak's later ones repeat what it gave.
        for _ in self._waves.passes(self._task):
            for cut in planned:
                self._run_cut(cut)
            for cut in harder:
                planned.append(cut)
                self._run_cut(cut)
        self._add_spreads()
        # Slowest first. Once a miss is fine alone, those that were less slow need no trial of their own.
        for _ in range(_PAIRS_REMEASURED_FROM_CUTS):
            if not (slowest := self._slowest_in_company()):
                break
            blame, attempt = slowest
            self._remeasure_alone(attempt)
            self._retest_suspects(lambda streak: any(each.is_alone for each in streak.attempts))
            slowed = [each for each in blame.unmet if each.outcome == "fail" and blame.is_fine_alone(each)]
            self._repeat_slowed_waves(blame, slowed[:1])
            if slowed or (attempt.outcome != "fail" and blame.met_alone(attempt.pair)):
                break
        self._clears_a_suspect()
        self._retest_suspects(lambda streak: streak.lane.is_finishing)
        self._leave_out_silent_nodes()
        pairs = [pair for cut in planned for pair in cut]
        self._recorder.add(records.ScanEnd(measurement=self._task.measurement, pairs=pairs))

    def _round_that_was_crowded(self) -> list[list[Pair]]:
        """The planned cuts may miss the worst, but a scan's round that a shared link slowed is a cut too."""
        scan = scan_beside(self._task.measurement, self._evidence)
        trials = [trial.start for trial in self._evidence.trials_of(scan)] if scan else []
        wave = next((each.wave for each in trials if each.repeats_wave), None)
        pairs = [(each.nodes[0], each.nodes[1]) for each in trials if each.wave == wave]
        return [usable] if len(usable := list(filter(self._partners.can_meet, pairs))) > 1 else []

    def _cuts_when_quiet(self, besides: Sequence[Sequence[Pair]]) -> list[list[Pair]]:
        """Under load, the cuts that the quiet run added, so that a slowdown compares like with like."""
        measurement, waves = self._task.measurement, defaultdict(list)
        for trial in self._evidence.trials_of(measurement.when_quiet()) if measurement.load else ():
            if trial.start.purpose == "first":
                waves[trial.start.wave].append((trial.start.nodes[0], trial.start.nodes[1]))
        return [cut for cut in waves.values() if not any(set(cut) <= set(each) for each in besides)]

    def _harder_cuts(self) -> Iterator[list[Pair]]:
        """Until one misses. A map shows the worst cut, and a load would be taken for a crowd."""
        if self._evidence.switches or self._task.measurement.load or self._has_unexplained_miss():
            return
        sound = [node for node in self._nodes if not self._blames[0].is_at_fault(node)]
        for cut in harder_cuts(self._task.measurement, sound, self._evidence):
            if usable := list(filter(self._partners.can_meet, cut)):
                yield usable
            if self._has_unexplained_miss():
                return

    def _has_unexplained_miss(self) -> bool:
        misses = ((blame, each) for blame in self._blames for each in blame.unmet if each.outcome != "inconclusive")
        return any(not blame.has_faulty_node(each.pair) for blame, each in misses)

    def _run_cut(self, cut: Sequence[Pair]) -> None:
        self._run([pair for pair in cut if self._partners.can_meet(pair)], coupled=True)

    def _run(self, pairs: Sequence[Sequence[str]], **how: Any) -> None:
        self._waves.run(self._task, pairs, **how)
        for blame in self._blames:
            blame.update()

    def _in_turns(self, waiting: Sequence[Pair]) -> Iterator[list[Pair]]:
        """Each wave is chosen once the one before it has been followed up."""
        while waiting := list(filter(self._partners.can_meet, waiting)):
            yield (wave := self._thinning.next_wave(waiting))
            taken = set(wave)
            waiting = [pair for pair in waiting if pair not in taken]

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
        figures, blame = median_rates(self._task.measurement, self._evidence), self._blames[0]
        for _, reading in reversed(figures[: len(figures) // 2 + 1]):
            pair = ordered(reading.trial.start.nodes[0], reading.trial.start.nodes[1], self._evidence)
            if not (pair in self._remeasured or blame.tried_alone(pair)) and self._partners.can_meet(pair):
                self._remeasure_alone(before := blame.attempts[pair][0])
                return 0 < blame.attempts[pair][-1].seconds < _SAME_FIGURE * before.seconds
        return False

    def _leave_out_silent_nodes(self) -> None:
        """Each further pair with one would cost a deadline. Its neighbours come first: the fault may be a spine's."""
        blame = self._blames[0]
        for node in list(blame.silent_nodes):
            for neighbour in self._partners.neighbours(node):
                pair = ordered(node, neighbour, self._evidence)
                has_hung = any(not attempt.is_whole for attempt in blame.attempts[pair])
                if node in blame.silent_nodes and not has_hung and self._partners.can_meet(pair):
                    self._run([pair], purpose="partner")
            streak = blame.silent_nodes.get(node)
            if streak and node not in self._evidence.node_faults and not self._task.measurement.load:
                partners = listing(list(dict.fromkeys(attempt.partner_of(node) for attempt in streak.attempts)))
                message = f"it gives no figure with {partners}, which work with others"
                self._recorder.add(records.NodeFault(node=node, kind="isolated", message=message))

    def _follow_up(self, is_due: Callable[[Streak], bool]) -> None:
        """Until nothing is left to ask: one answer can clear a node, and so reopen the misses put down to it."""
        trials = -1
        while trials != len(self._evidence.trials):
            trials = len(self._evidence.trials)
            for blame in self._blames:
                self._remeasure_misses(blame)
            self._retest_suspects(is_due)
            self._leave_out_silent_nodes()

    def _remeasure_misses(self, blame: Blame) -> None:
        """One by one, until one shows a shared link. Then many are first given the room that it called for."""
        for attempt in list(blame.unmet):
            if self._needs_trial_alone(blame, attempt):
                self._remeasure_alone(attempt)
                is_slowed = blame.is_fine_alone(attempt) and len(self._open_misses(blame)) > MANY_PAIRS
                if is_slowed and self._repeat_slowed_waves(blame, blame.attempts[attempt.pair]):
                    for wave in self._in_turns(self._open_misses(blame)):
                        self._run(wave, purpose="again" if len(wave) > 1 else "alone")
        self._repeat_slowed_waves(blame, blame.unmet)

    def _open_misses(self, blame: Blame) -> list[Pair]:
        misses = (each for each in blame.unmet if each.outcome == "fail" and self._needs_trial_alone(blame, each))
        return list({each.pair: (each.trial.start.nodes[0], each.trial.start.nodes[1]) for each in misses}.values())

    def _needs_trial_alone(self, blame: Blame, attempt: Attempt) -> bool:
        pair = attempt.pair
        if attempt in blame.congested or blame.has_faulty_node(pair):
            return False
        # Any pass settles doubt, but a miss needs an answer of its own.
        since = 0 if attempt.outcome == "inconclusive" else attempt.planned_wave
        if self._remeasured.get(pair, -1) >= since:
            return False
        is_settled = attempt.has_wrong_data or not (attempt.is_whole or attempt.ran_out_of_time)
        is_foregone = attempt.outcome == "fail" and blame.is_across_a_divide(pair)
        return not (is_settled or is_foregone or blame.tried_alone(pair, since) or blame.met_alone(pair, since))

    def _remeasure_alone(self, attempt: Attempt) -> None:
        self._remeasured[attempt.pair] = self._blames[0].attempts[attempt.pair][-1].planned_wave
        # A second chance for an undecided pair is one more look at it, and must pay the same price.
        looks = max(reading.series.look for reading in attempt.readings) * (attempt.outcome == "inconclusive")
        self._run([attempt.trial.start.nodes], purpose="alone", first_look=looks + 1)

    def _repeat_slowed_waves(self, blame: Blame, attempts: Iterable[Attempt]) -> bool:
        """Gives whether there were any."""
        before = len(self._repeated)
        for attempt in list(attempts):
            trial_start = attempt.trial.start
            if (
                trial_start.wave not in self._repeated
                and (trial_start.purpose == "first" or is_among_fewer(attempt.trial))
                and (attempt.outcome == "fail" or attempt.ran_out_of_time)
                and not attempt.is_alone
                and blame.is_fine_alone(attempt)
            ):
                self._repeated.add(trial_start.wave)
                company = [each for each in blame.waves[trial_start.wave] if each.is_whole or each.ran_out_of_time]
                nodes = [each.trial.start.nodes for each in company]
                self._run(nodes, purpose="again", repeats_wave=trial_start.wave, coupled=True)
                self._make_room(blame, attempt, company)
        return len(self._repeated) > before

    def _make_room(self, blame: Blame, attempt: Attempt, company: Sequence[Attempt]) -> None:
        wave = [each.pair for each in company]
        if any(each in blame.congested for each in company):
            unmet = [each.pair for each in company if each.outcome != "pass"]
            slowed = [pair for pair in unmet if blame.met_alone(pair) or not blame.tried_alone(pair)]
            slowed = [pair for pair in slowed if not blame.has_faulty_node(pair)]
            alone = min(each.seconds for each in blame.attempts[attempt.pair] if each.outcome == "pass")
            factor = round(attempt.seconds / alone) if attempt in blame.congested else 0
            self._thinning.thin(slowed, wave, max(2, factor))
        elif not self._is_wary:
            # The miss did not come back, yet the company is still a suspect. Only once: a link may be flapping.
            self._is_wary = True
            self._thinning.thin(wave, wave, 2)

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
                while pair := self._partners.retest(node, filter(is_due, blame.streaks.get(node, ())), blame):
                    self._run([pair], purpose="partner")

    def _clears_a_suspect(self) -> bool:
        """Tries slow nodes with each other. Only a pass would tell, so they need not take turns."""
        cleared: set[str] = set()
        for blame in self._blames:
            fruitless = 0
            while fruitless < _FRUITLESS_ROUNDS_OF_SUSPECTS:
                if not (pairs := self._partners.fellow_sufferers(blame, cleared, by_order=fruitless % 2 == 1)):
                    break
                suspects = set(blame.slow_nodes)
                self._run(pairs, purpose="partner")
                cleared |= (freed := suspects - blame.slow_nodes.keys())
                fruitless = 0 if freed else fruitless + 1
        return bool(cleared)
