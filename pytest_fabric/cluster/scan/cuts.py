"""Measures `between: halves`: runs the planned cuts, searches for a worse one, and finds the cause of a miss."""

import random
from collections.abc import Callable, Collection, Sequence

from pytest_fabric.analysis.bisection import EVERY_GROUP_UP_TO, LOOKS
from pytest_fabric.analysis.blame import Attempt, Blame, Suspicion, matching_pair_scan
from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.cuts import (
    SLOWER,
    Wave,
    has_full_map,
    is_limited_both_ways,
    pair_of,
    proven_rate,
    switch_groups,
    waves_of,
)
from pytest_fabric.analysis.rated import with_rated_floor
from pytest_fabric.checks.checks import Limit, MeasuredCheck
from pytest_fabric.cluster.measure.waves import Task, Waves
from pytest_fabric.cluster.scan.cut_runner import CutRunner
from pytest_fabric.cluster.scan.draws import (
    FEWEST_NODES,
    Goal,
    compares_cuts,
    draw,
    goals_of,
    in_rack_order,
    random_pairs,
)
from pytest_fabric.cluster.scan.locating import slowest_pairs
from pytest_fabric.cluster.scan.scan import Scan
from pytest_fabric.cluster.scan.schedules import cuts
from pytest_fabric.cluster.scan.weak_links import MAX_LINKS, LinkFinder
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder

_MAX_RETESTS = 8
_MAX_CLIMBS, _MAX_FRUITLESS_STEPS = 3, 3
_DRAWS_WITHOUT_PROOF = 8
"""The most draws once the floor can no longer be proven, as after a slow node has missed it."""


class CutScan(Scan):
    """Runs whole cuts. Unlike a pair scan it never lowers the concurrency, since loading the uplinks is its purpose.

    1. Run the planned cuts, one way at a time. With a switch map they include the worst, and step 5 follows.
    2. Draw cuts at random and run them both ways at once, until they prove the floor for any cut or reach their limit.
    3. If a draw slows some pairs without a miss, climb: keep those pairs, and pair the other nodes anew.
    4. After a miss, retest the slowest pair alone. If it is faster, it shared a link: a `Locator` finds the nodes
       behind that link, and they send across it one way. Failing that, the pairs that missed run again.
    5. Retest the remaining misses alone, and their nodes with other partners.
    6. Record a `ScanEnd` with every pair of every cut, and the nodes behind each weak link.
    """

    def __init__(
        self,
        waves: Waves,
        task: Task,
        recorder: Recorder,
        spreads: Callable[[], Sequence[Limit]],
        checks: Sequence[MeasuredCheck],
    ) -> None:
        super().__init__(waves, task, recorder, spreads)
        rated = (with_rated_floor(check, self._evidence) for check in checks)
        self._goals = goals_of(task.measurement, rated, len(self._nodes))
        self._compares_cuts = compares_cuts(task.measurement, checks)
        floors = [goal.floor for goal in self._goals if goal.is_required] or [goal.floor for goal in self._goals]
        highest = max(floors, key=lambda floor: floor.quantity.value, default=None)
        self._cuts = CutRunner(waves, task, self._evidence, self._nodes, self._blames, highest)
        self._finder, self._random = LinkFinder(self._cuts), random.Random(0)
        self._climbs_left = _MAX_CLIMBS

    def scan_cuts(self) -> None:
        for number, _ in enumerate(self._waves.passes(self._task)):
            if number:
                self._repeat_cuts()
            elif len(self._nodes) > 1:
                self._run_planned_cuts()
                self._search()
        self._add_spreads()
        self._finder.locate_by_map()
        self._retest_slowest()
        self._pair_up_suspects()
        self._retest_suspects(lambda suspicion: suspicion.role.is_completion)
        self._exclude_unresponsive_nodes()
        groups = [link.behind for link in self._cuts.links] or None
        self._recorder.add(
            records.ScanEnd(measurement=self._task.measurement, pairs=self._cuts.planned_pairs, groups=groups)
        )

    @property
    def _searches(self) -> bool:
        return len(self._nodes) >= FEWEST_NODES and not has_full_map(self._nodes, self._evidence)

    def _run_planned_cuts(self) -> None:
        planned = cuts(self._nodes, self._evidence.switches)
        covering = 1 + len(self._nodes) % 2
        for cut in planned[:covering]:
            self._cuts.run_one_way(cut)
        has_missed = any(map(self._cuts.unmet_pairs, self._cuts.history))
        is_one_link = len(switch_groups(self._nodes, self._evidence)) == 1
        if self._compares_cuts or not (self._goals and (self._searches or (has_missed and is_one_link))):
            for cut in planned[covering:]:
                self._cuts.run_one_way(cut)
        for cut in (*([] if has_missed else self._congested_round()), *self._cuts_of_quiet_run()):
            self._cuts.run_one_way(cut)
        if any(goal.must_prove for goal in self._goals):
            for group in switch_groups(self._nodes, self._evidence).values():
                self._finder.load_fully(group, self._finder.besides(group))

    def _congested_round(self) -> list[list[Pair]]:
        """Returns the first wave that the pair scan had to repeat, as a cut. It may be worse than the planned cuts."""
        scan = matching_pair_scan(self._task.measurement, self._evidence)
        trials = self._evidence.trials_of(scan) if scan else []
        wave = next((each.start.wave for each in trials if each.start.repeats_wave), None)
        pairs = [pair_of(each) for each in trials if each.start.wave == wave]
        usable = list(filter(self._partners.is_measurable, pairs))
        return [usable] if len(usable) > 1 else []

    def _cuts_of_quiet_run(self) -> list[list[Pair]]:
        """Under load, returns the further cuts of the quiet run, so that `slowdown` compares the same cuts."""
        measurement = self._task.measurement
        quiet = waves_of(measurement.when_quiet(), self._evidence) if measurement.load else []
        found = (wave.pairs for wave in quiet if wave.start.purpose == "first")
        return [cut for cut in found if not any(set(cut) <= set(each) for each in self._cuts.one_way_cuts)]

    def _repeat_cuts(self) -> None:
        """Runs a later pass of a soak: the one-way cuts, and the slowest cut of the search."""
        for cut in self._cuts.one_way_cuts:
            self._cuts.planned_pairs += cut
            self._cuts.measure(self._task, cut, "first")
        searched = [wave for wave in self._cuts.history if wave.is_cut and wave.start.purpose != "first" and wave.rates]
        if searched and not (self._cuts.is_over or self._cuts.limited_nodes):
            self._explain(
                self._cuts.run_both_ways(min(searched, key=lambda wave: min(wave.rates.values())).pairs, "climb")
            )

    def _search(self) -> None:
        if not (
            self._cuts.floor
            and self._searches
            and self._cuts.history
            and all(wave.is_complete for wave in self._cuts.history)
        ):
            return
        planned = list(self._cuts.history)
        self._finder.try_partitions()
        for wave in sorted(planned, key=lambda wave: min(wave.rates.values(), default=0)):
            self._explain(wave)
        self._cuts.is_over |= bool(self._cuts.links)
        if len(self._nodes) > EVERY_GROUP_UP_TO and not self._cuts.is_over:
            self._explain(self._climb(self._cuts.run_both_ways(in_rack_order(self._cuts.healthy_nodes()), "climb")))
        largest = max(goal.largest_group or len(self._nodes) for goal in self._goals)
        for number in range(LOOKS[-1]):
            nodes = self._cuts.healthy_nodes()
            if (
                self._cuts.is_over
                or len(nodes) < FEWEST_NODES
                or all(self._is_reached(goal, number) for goal in self._goals)
            ):
                break
            if not (cut := draw(nodes, number, largest)):
                break
            self._explain(self._climb(self._cuts.run_both_ways(cut, "draw")))
        self._find_further_links()

    def _is_reached(self, goal: Goal, draws: int) -> bool:
        """Whether that many draws are enough for the goal."""
        if draws >= goal.most_draws:
            return True
        if self._cuts.slow_by_themselves or len(self._cuts.healthy_nodes()) < len(self._nodes):
            return draws >= _DRAWS_WITHOUT_PROOF
        if len(self._nodes) > EVERY_GROUP_UP_TO and draws not in LOOKS:
            return False
        proven = proven_rate(self._cuts.history, self._nodes, goal.largest_group, self._evidence)
        return (proven or 0) >= goal.floor.quantity.value

    def _climb(self, wave: Wave) -> Wave:
        """Keeps the wave's slowed pairs and pairs the other nodes anew, until some miss. Returns the last wave.

        There is no climb under contention, where the load itself slows flows.
        """
        most = fruitless = 0
        while self._climbs_left and not (
            self._task.measurement.load or self._cuts.is_over or self._cuts.unmet_pairs(wave)
        ):
            slowed = list(self._cuts.slowed_pairs(wave))
            if len(slowed) < 2:
                break
            most, fruitless = max(most, len(slowed)), 0 if len(slowed) > most else fruitless + 1
            taken = {node for pair in slowed for node in pair}
            free = [node for node in self._cuts.healthy_nodes() if node not in taken]
            if fruitless >= _MAX_FRUITLESS_STEPS or len(free) < 3:
                self._climbs_left -= 1
                break
            wave = self._cuts.run_both_ways(slowed + self._new_pairs(free, set(map(frozenset, wave.pairs))), "climb")
        return wave

    def _new_pairs(self, nodes: Sequence[str], old: Collection[frozenset[str]]) -> list[Pair]:
        candidates = (random_pairs(nodes, self._random) for _ in range(8))
        return min(candidates, key=lambda pairs: sum(frozenset(pair) in old for pair in pairs))

    def _explain(self, wave: Wave) -> None:
        """Finds the cause of each of the wave's misses, slowest first. A shared link ends the draws."""
        while not self._cuts.is_over and (unmet := self._cuts.unmet_pairs(wave)):
            assert self._cuts.floor
            pair = min(unmet, key=unmet.__getitem__)
            alone = self._cuts.measure(self._cuts.duplex_task, [pair], "alone")
            if not alone.rates or len(self._cuts.slow_by_themselves) >= _MAX_RETESTS:
                self._cuts.is_over = True
                return
            is_faster, passes = alone.rates[pair] > SLOWER * unmet[pair], not alone.unmet(self._cuts.floor)
            if not (is_faster or passes):
                self._cuts.slow_by_themselves[ordered(*pair, self._evidence)] = alone.rates[pair]
                self._explain_slow_pair(pair)
                if wave.start.purpose == "first" and SLOWER * unmet[pair] > max(wave.rates.values()):
                    # Every pair is as slow as this one, so no draw would find anything worse.
                    self._cuts.is_over = not self._cuts.is_at_fault(pair[0]) and not self._cuts.is_at_fault(pair[1])
                continue
            self._cuts.is_over = True
            if (
                not (is_faster and self._finder.locate(wave, alone.rates[pair]))
                and passes
                and wave.start.purpose != "first"
            ):
                # Hash collisions between flows come out differently on new connections.
                self._waves.close()
                self._cuts.run_both_ways(
                    list(self._cuts.slowed_pairs(wave) | unmet), "climb", repeats_wave=wave.start.wave
                )

    def _explain_slow_pair(self, pair: Pair) -> None:
        """Retests a pair that is slow by itself when it runs both ways: one way, and then its nodes with others."""
        assert self._cuts.floor
        if self._cuts.duplex_task.both_ways:
            one_way = self._cuts.measure(self._task, [pair], "alone")
            if one_way.rates and not one_way.unmet(self._cuts.floor):
                self._cuts.measure(self._cuts.duplex_task, [pair], "alone")
                if not self._cuts.limited_nodes and is_limited_both_ways(self._cuts.history, self._cuts.floor):
                    self._cuts.limited_nodes.update(pair)
                    for cut in cuts(self._nodes, self._evidence.switches):
                        if cut not in self._cuts.one_way_cuts:
                            self._cuts.run_one_way(cut)
                return
        self._retest_suspects(self._has_missed_alone)

    def _find_further_links(self) -> None:
        """After a link is located, searches the other nodes briefly, first from pairs that were slowed among them."""
        searched = 0
        while searched < len(self._cuts.links) < MAX_LINKS and len(nodes := self._cuts.healthy_nodes()) >= FEWEST_NODES:
            searched = len(self._cuts.links)
            slowed = (
                self._cuts.slowed_pairs(wave) | (self._cuts.unmet_pairs(wave) if wave.is_cut else {})
                for wave in self._cuts.history
            )
            hints = [rates for rates in slowed if len(rates) > 1]
            starts = [slowest_pairs(min(hints, key=lambda rates: min(rates.values())))] if hints else []
            if len(nodes) >= 2 * min(len(link.behind) for link in self._cuts.links):
                starts += [[] for _ in range(LOOKS[0])]
            self._cuts.is_over, self._climbs_left = False, 1
            for kept in starts:
                if not self._cuts.is_over:
                    free = [node for node in nodes if not any(node in pair for pair in kept)]
                    self._explain(
                        self._climb(self._cuts.run_both_ways(kept + random_pairs(free, self._random), "climb"))
                    )

    def _retest_slowest(self) -> None:
        """Retests pairs alone, slowest first, until one passes. Those that were less slow then need no retest."""
        for _ in range(_MAX_RETESTS):
            if self._repeats_a_slowed_cut() or not (slowest := self._slowest_unresolved()):
                return
            blame, attempt = slowest
            if attempt.outcome == "pass" and self._cuts.links:
                return
            if attempt.trial.start.both_ways and attempt.outcome == "pass":
                self._cuts.measure(self._cuts.duplex_task, [pair_of(attempt.trial)], "alone")
                return
            self._retest_alone(attempt)
            self._retest_suspects(self._has_missed_alone)
            if attempt.outcome != "fail" and blame.passed_alone(attempt.pair):
                break
        self._repeats_a_slowed_cut()

    def _repeats_a_slowed_cut(self) -> bool:
        """If a pair missed in a cut and passed alone, and no located link explains that, repeats the cut once."""
        for blame in self._blames:
            for miss in blame.unmet:
                if miss.outcome == "fail" and blame.passed_retest(miss) and not self._crosses_a_link(miss.pair):
                    self._repeat_slowed_waves(blame, [miss])
                    return True
        return False

    def _has_missed_alone(self, suspicion: Suspicion) -> bool:
        return any(each.is_alone and not self._crosses_a_link(each.pair) for each in suspicion.attempts)

    def _crosses_a_link(self, pair: Pair) -> bool:
        return any(link.is_crossed_by(pair) for link in self._cuts.links)

    def _slowest_unresolved(self) -> tuple[Blame, Attempt] | None:
        """Returns the slowest attempt that needs a retest, misses first.

        One that passed is retested too, because its two figures give the estimate of oversubscription.
        """
        unresolved = [
            ((attempt.outcome == "fail", reading.badness), blame, attempt)
            for blame in self._blames
            for attempts in blame.attempts.values()
            for attempt in attempts
            if self._needs_retest(blame, attempt) and not self._crosses_a_link(attempt.pair)
            for reading in attempt.readings
            if reading.assessment
        ]
        if not unresolved:
            return None
        _, blame, attempt = max(unresolved, key=lambda each: each[0])
        return blame, attempt
