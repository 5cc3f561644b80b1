"""Measures `between: halves`: runs the planned cuts, searches for a worse one, and finds the cause of a miss."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean
from typing import Any

from pytest_fabric.analysis.bisection import EVERY_GROUP_UP_TO, LOOKS
from pytest_fabric.analysis.blame import MANY_PAIRS, Attempt, Blame, Suspicion, blame_for, matching_pair_scan
from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.cuts import (
    SLOWER,
    Wave,
    WeakLink,
    has_full_map,
    is_limited_both_ways,
    pair_of,
    proven_rate,
    switch_groups,
    waves_of,
    weak_link,
)
from pytest_fabric.analysis.rated import with_rated_floor
from pytest_fabric.checks.checks import Limit, MeasuredCheck
from pytest_fabric.cluster.measure.waves import Task, Waves
from pytest_fabric.cluster.scan.draws import (
    FEWEST_NODES,
    Goal,
    compares_cuts,
    draw,
    goals_of,
    in_rack_order,
    random_pairs,
)
from pytest_fabric.cluster.scan.locating import Locator, slowest_pairs
from pytest_fabric.cluster.scan.scan import Scan
from pytest_fabric.cluster.scan.schedules import cuts
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder

_MAX_RETESTS = 8
_MAX_LINKS = 4
_MAX_CLIMBS, _MAX_FRUITLESS_STEPS = 3, 3
_DRAWS_WITHOUT_PROOF = 8
"""The most draws once the floor can no longer be proven, as after a slow node has missed it."""
_LOCATING_SAMPLES = 3
_NOISE = 1.04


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
        self._duplex_task = replace(task, both_ways=task.measurement.direction != "both")
        self._compares_cuts = compares_cuts(task.measurement, checks)
        self._random = random.Random(0)
        self._history: list[Wave] = []
        self._planned_pairs: list[Pair] = []
        self._one_way_cuts: list[Sequence[Pair]] = []
        self._best_rates: dict[str, float] = {}
        self._links: list[WeakLink] = []
        self._slow_by_themselves: dict[Pair, float] = {}
        """The rates of the pairs that were no faster alone. Their slowness is no sign of a shared link."""
        self._limited_nodes: set[str] = set()
        """The nodes of a pair that meets the floor one way, but not both ways at once."""
        self._climbs_left = _MAX_CLIMBS
        self._is_over = False

    def scan_cuts(self) -> None:
        for number, _ in enumerate(self._waves.passes(self._task)):
            if number:
                self._repeat_cuts()
            elif len(self._nodes) > 1:
                self._run_planned_cuts()
                self._search()
        self._add_spreads()
        self._locate_by_map()
        self._retest_slowest()
        self._pair_up_suspects()
        self._retest_suspects(lambda suspicion: suspicion.role.is_completion)
        self._exclude_unresponsive_nodes()
        groups = [link.behind for link in self._links] or None
        self._recorder.add(
            records.ScanEnd(measurement=self._task.measurement, pairs=self._planned_pairs, groups=groups)
        )

    @property
    def _floor(self) -> Limit | None:
        """The floor that the search tries to miss. It is the highest, and a required one if there is any."""
        floors = [goal.floor for goal in self._goals if goal.is_required] or [goal.floor for goal in self._goals]
        return max(floors, key=lambda floor: floor.quantity.value, default=None)

    @property
    def _searches(self) -> bool:
        return len(self._nodes) >= FEWEST_NODES and not has_full_map(self._nodes, self._evidence)

    def _measure(self, task: Task, pairs: Sequence[Pair], purpose: records.Purpose, **how: Any) -> Wave:
        before = len(self._evidence.trials_of(task.measurement))
        usable = list(filter(self._partners.is_measurable, pairs))
        self._waves.run(task, usable, purpose=purpose, coupled=purpose != "alone", **how)
        for blame in self._blames:
            blame.update()
        wave = Wave(self._evidence.trials_of(task.measurement)[before:])
        if wave.trials:
            self._history.append(wave)
        for pair, rate in wave.rates.items():
            self._best_rates |= {node: max(rate, self._best_rates.get(node, 0)) for node in pair}
        return wave

    def _run_one_way(self, cut: Sequence[Pair]) -> Wave:
        self._planned_pairs += cut
        self._one_way_cuts.append(cut)
        return self._measure(self._task, cut, "first")

    def _run_both_ways(self, cut: Sequence[Pair], purpose: records.Purpose, **how: Any) -> Wave:
        self._planned_pairs += cut
        wave = self._measure(self._duplex_task, cut, purpose, **how)
        # A hang or wrong data already decides the check, and each further cut could cost another timeout.
        self._is_over |= not (wave.trials and wave.is_complete)
        return wave

    def _run_planned_cuts(self) -> None:
        planned = cuts(self._nodes, self._evidence.switches)
        covering = 1 + len(self._nodes) % 2
        for cut in planned[:covering]:
            self._run_one_way(cut)
        has_missed = any(map(self._unmet_pairs, self._history))
        is_one_link = len(switch_groups(self._nodes, self._evidence)) == 1
        if self._compares_cuts or not (self._goals and (self._searches or (has_missed and is_one_link))):
            for cut in planned[covering:]:
                self._run_one_way(cut)
        for cut in (*([] if has_missed else self._congested_round()), *self._cuts_of_quiet_run()):
            self._run_one_way(cut)
        if any(goal.must_prove for goal in self._goals):
            for group in switch_groups(self._nodes, self._evidence).values():
                self._load_fully(group, self._besides(group))

    def _load_fully(self, near: Sequence[str], far: Sequence[str]) -> None:
        """Has all of one side send to the other at once, unless a one-way cut did that already."""
        members, one_way = set(near), (wave for wave in self._history if wave.start.purpose == "first")
        if not any(len(pairs) >= min(len(near), len(far)) for wave in one_way for pairs in wave.crossing(members)):
            self._run_one_way(self._across(near, far))

    def _across(self, near: Sequence[str], far: Sequence[str]) -> list[Pair]:
        """Pairs the two sides. Receivers are taken from each leaf in turn, so as to fill no other uplink."""
        by_leaf = defaultdict(list)
        for node in self._random.sample(far, len(far)):
            by_leaf[self._evidence.switches.get(node)].append(node)
        receivers = (node for turn in zip_longest(*by_leaf.values()) for node in turn if node)
        return list(zip(near, receivers, strict=False))

    def _besides(self, group: Collection[str]) -> list[str]:
        return [node for node in self._nodes if node not in group]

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
        return [cut for cut in found if not any(set(cut) <= set(each) for each in self._one_way_cuts)]

    def _repeat_cuts(self) -> None:
        """Runs a later pass of a soak: the one-way cuts, and the slowest cut of the search."""
        for cut in self._one_way_cuts:
            self._planned_pairs += cut
            self._measure(self._task, cut, "first")
        searched = [wave for wave in self._history if wave.is_cut and wave.start.purpose != "first" and wave.rates]
        if searched and not (self._is_over or self._limited_nodes):
            self._explain(self._run_both_ways(min(searched, key=lambda wave: min(wave.rates.values())).pairs, "climb"))

    def _search(self) -> None:
        if not (self._floor and self._searches and self._history and all(wave.is_complete for wave in self._history)):
            return
        planned = list(self._history)
        self._try_partitions()
        for wave in sorted(planned, key=lambda wave: min(wave.rates.values(), default=0)):
            self._explain(wave)
        self._is_over |= bool(self._links)
        if len(self._nodes) > EVERY_GROUP_UP_TO and not self._is_over:
            self._explain(self._climb(self._run_both_ways(in_rack_order(self._healthy_nodes()), "climb")))
        goals = self._goals
        largest = max(goal.largest_group or len(self._nodes) for goal in goals)
        for number in range(LOOKS[-1]):
            nodes = self._healthy_nodes()
            if self._is_over or len(nodes) < FEWEST_NODES or all(self._is_reached(goal, number) for goal in goals):
                break
            if not (cut := draw(nodes, number, largest)):
                break
            self._explain(self._climb(self._run_both_ways(cut, "draw")))
        self._find_further_links()

    def _is_reached(self, goal: Goal, draws: int) -> bool:
        """Whether that many draws are enough for the goal."""
        if draws >= goal.most_draws:
            return True
        if self._slow_by_themselves or len(self._healthy_nodes()) < len(self._nodes):
            return draws >= _DRAWS_WITHOUT_PROOF
        if len(self._nodes) > EVERY_GROUP_UP_TO and draws not in LOOKS:
            return False
        proven = proven_rate(self._history, self._nodes, goal.largest_group, self._evidence)
        return (proven or 0) >= goal.floor.quantity.value

    def _healthy_nodes(self) -> list[str]:
        """Returns the nodes that are neither blamed nor behind a link that is already known."""
        behind = {node for link in self._links for node in link.behind}
        behind.update(node for blame in self._blames for node in (blame.pair_scan or blame).behind_slow_uplinks)
        return [node for node in self._nodes if node not in behind and not self._is_at_fault(node)]

    def _is_at_fault(self, node: str) -> bool:
        return any(blame.is_at_fault(node) for blame in self._blames)

    def _unexplained_rates(self, wave: Wave) -> dict[Pair, float]:
        healthy = set(self._healthy_nodes()) - self._limited_nodes
        return {
            pair: rate
            for pair, rate in wave.rates.items()
            if healthy.issuperset(pair) and ordered(*pair, self._evidence) not in self._slow_by_themselves
        }

    def _slowed_pairs(self, wave: Wave) -> dict[Pair, float]:
        """Returns the rates of the pairs that lost more of their nodes' best rates than the wave's other pairs did.

        Each node is compared with itself, because healthy links differ.
        """
        rates = self._unexplained_rates(wave)
        shares = {pair: rate / min(self._best_rates[node] for node in pair) for pair, rate in rates.items()}
        best = max(shares.values(), default=1)
        usual = fmean([share for share in shares.values() if _NOISE * share >= best] or [1])
        return {pair: rates[pair] for pair, share in shares.items() if SLOWER * share < usual}

    def _unmet_pairs(self, wave: Wave) -> dict[Pair, float]:
        """Returns the rates of the pairs that did not meet the floor, and that nothing explains yet."""
        if not (self._floor and wave.rates):
            return {}
        unmet = wave.unmet(self._floor)
        # If the flows took turns at being slow, all of the pairs are involved.
        pairs = {pair_of(each.trial) for each in unmet if each.flow in each.trial.flows} or set(
            wave.pairs if unmet else ()
        )
        rates = (
            self._slowed_pairs(wave) if self._limited_nodes and wave.start.both_ways else self._unexplained_rates(wave)
        )
        return {pair: rate for pair, rate in rates.items() if pair in pairs}

    def _climb(self, wave: Wave) -> Wave:
        """Keeps the wave's slowed pairs and pairs the other nodes anew, until some miss. Returns the last wave.

        There is no climb under contention, where the load itself slows flows.
        """
        most = fruitless = 0
        while self._climbs_left and not (self._task.measurement.load or self._is_over or self._unmet_pairs(wave)):
            slowed = list(self._slowed_pairs(wave))
            if len(slowed) < 2:
                break
            most, fruitless = max(most, len(slowed)), 0 if len(slowed) > most else fruitless + 1
            taken = {node for pair in slowed for node in pair}
            free = [node for node in self._healthy_nodes() if node not in taken]
            if fruitless >= _MAX_FRUITLESS_STEPS or len(free) < 3:
                self._climbs_left -= 1
                break
            wave = self._run_both_ways(slowed + self._new_pairs(free, set(map(frozenset, wave.pairs))), "climb")
        return wave

    def _new_pairs(self, nodes: Sequence[str], old: Collection[frozenset[str]]) -> list[Pair]:
        candidates = (random_pairs(nodes, self._random) for _ in range(8))
        return min(candidates, key=lambda pairs: sum(frozenset(pair) in old for pair in pairs))

    def _explain(self, wave: Wave) -> None:
        """Finds the cause of each of the wave's misses, slowest first. A shared link ends the draws."""
        while not self._is_over and (unmet := self._unmet_pairs(wave)):
            assert self._floor
            pair = min(unmet, key=unmet.__getitem__)
            alone = self._measure(self._duplex_task, [pair], "alone")
            if not alone.rates or len(self._slow_by_themselves) >= _MAX_RETESTS:
                self._is_over = True
                return
            is_faster, passes = alone.rates[pair] > SLOWER * unmet[pair], not alone.unmet(self._floor)
            if not (is_faster or passes):
                self._slow_by_themselves[ordered(*pair, self._evidence)] = alone.rates[pair]
                self._explain_slow_pair(pair)
                if wave.start.purpose == "first" and SLOWER * unmet[pair] > max(wave.rates.values()):
                    self._is_over = not self._is_at_fault(pair[0]) and not self._is_at_fault(pair[1])
                continue
            self._is_over = True
            if not (is_faster and self._locate(wave, alone.rates[pair])) and passes and wave.start.purpose != "first":
                # Hash collisions between flows come out differently on new connections.
                self._waves.close()
                self._run_both_ways(list(self._slowed_pairs(wave) | unmet), "climb", repeats_wave=wave.start.wave)

    def _explain_slow_pair(self, pair: Pair) -> None:
        """Retests a pair that is slow by itself when it runs both ways: one way, and then its nodes with others."""
        assert self._floor
        if self._duplex_task.both_ways:
            one_way = self._measure(self._task, [pair], "alone")
            if one_way.rates and not one_way.unmet(self._floor):
                self._measure(self._duplex_task, [pair], "alone")
                if not self._limited_nodes and is_limited_both_ways(self._history, self._floor):
                    self._limited_nodes.update(pair)
                    for cut in cuts(self._nodes, self._evidence.switches):
                        if cut not in self._one_way_cuts:
                            self._run_one_way(cut)
                return
        self._retest_suspects(self._has_missed_alone)

    def _locate(self, wave: Wave, full_rate: float) -> bool:
        """Looks for the nodes behind the link that slowed the wave most. Returns whether they ran as a cut."""
        if self._task.measurement.load:
            return False
        assert self._floor
        few_samples = replace(self._floor.met_by_any_figure(), min_samples=_LOCATING_SAMPLES, min_duration=None)
        task = replace(self._duplex_task, limits=[few_samples], least_seconds=0)

        def run(pairs: Sequence[Pair]) -> dict[Pair, float]:
            measured = self._measure(task, pairs, "locate")
            return measured.rates if len(measured.rates) == len(pairs) else {}

        # A node that was slow alone at just this rate may be behind the link, if that is too slow even for one pair.
        healthy, alike = set(self._healthy_nodes()), (full_rate / SLOWER, full_rate * SLOWER)
        healthy |= {
            node for pair, rate in self._slow_by_themselves.items() if alike[0] < rate < alike[1] for node in pair
        }
        nodes = [node for node in self._nodes if node in healthy]
        slowed = {pair: rate for pair, rate in self._unexplained_rates(wave).items() if SLOWER * rate < full_rate}
        if not (sides := Locator(nodes, full_rate, run).locate(slowed, is_one_way=not wave.is_duplex)):
            return False
        ordered_sides = (sorted(side, key=nodes.index) for side in sides)
        near, far = sorted(ordered_sides, key=lambda side: (len(side), nodes.index(side[0])))
        return self._try_group(near, far) or not self._history[-1].unmet(self._floor)

    def _try_group(self, near: Sequence[str], far: Sequence[str]) -> bool:
        """Has one side send to the other, and notes the link if the figures bear it out. Returns whether they do."""
        self._load_fully(near, far)
        if not (link := self._weak_link(near) or self._weak_link(far)):
            return False
        self._links.append(link)
        # A node on either side may have been blamed for this link before it was known. A pass on its side clears it.
        for node, suspicions in [each for blame in self._blames for each in blame.slow_nodes.items()]:
            if all(link.is_crossed_by(attempt.pair) for each in suspicions for attempt in each.attempts):
                same_side = (each for each in self._nodes if not link.is_crossed_by((node, each)))
                partners = [each for each in same_side if not self._is_at_fault(each)]
                self._measure(self._task, [(node, each) for each in partners[:1]], "partner")
        return True

    def _try_partitions(self) -> None:
        """Tries the sets of nodes that, in the pair scan, passed among themselves and missed alone with the others."""
        assert self._floor
        scan = matching_pair_scan(self._task.measurement, self._evidence)
        if not scan or sum(each.start.purpose == "alone" for each in self._evidence.trials_of(scan)) <= MANY_PAIRS:
            return
        blame, parts = blame_for(scan, self._floor, self._evidence), defaultdict(list)
        for node in self._nodes if blame.partitions() else ():
            parts[blame.components.names((node, node))].append(node)
        *smaller, largest = sorted(parts.values(), key=len) or [[]]
        for near in [part for part in smaller if len(part) > 1][:_MAX_LINKS]:
            self._measure(self._task, [(near[0], largest[0])], "alone")
            self._try_group(near, largest)

    def _weak_link(self, group: Sequence[str]) -> WeakLink | None:
        assert self._floor
        waves = waves_of(self._task.measurement, self._evidence)
        return weak_link(group, waves, self._floor.quantity.value, lambda pair: any(map(self._is_at_fault, pair)))

    def _find_further_links(self) -> None:
        """After a link is located, searches the other nodes briefly, first from pairs that were slowed among them."""
        searched = 0
        while searched < len(self._links) < _MAX_LINKS and len(nodes := self._healthy_nodes()) >= FEWEST_NODES:
            searched = len(self._links)
            slowed = (
                self._slowed_pairs(wave) | (self._unmet_pairs(wave) if wave.is_cut else {}) for wave in self._history
            )
            hints = [rates for rates in slowed if len(rates) > 1]
            starts = [slowest_pairs(min(hints, key=lambda rates: min(rates.values())))] if hints else []
            if len(nodes) >= 2 * min(len(link.behind) for link in self._links):
                starts += [[] for _ in range(LOOKS[0])]
            self._is_over, self._climbs_left = False, 1
            for kept in starts:
                if not self._is_over:
                    free = [node for node in nodes if not any(node in pair for pair in kept)]
                    self._explain(self._climb(self._run_both_ways(kept + random_pairs(free, self._random), "climb")))

    def _locate_by_map(self) -> None:
        """Looks among the map's switches for those whose uplinks explain a miss."""
        misses = [
            rates for wave in self._history if wave.start.purpose == "first" and (rates := self._unmet_pairs(wave))
        ]
        if self._links or self._task.measurement.load or not (misses and self._evidence.switches):
            return
        rates = min(misses, key=lambda each: min(each.values()))
        self._measure(self._task, [min(rates, key=rates.__getitem__)], "alone")
        groups = switch_groups(self._nodes, self._evidence).values()
        suspects = [group for group in groups if self._weak_link(group)]
        # The leaf that a weak one was paired with looks just as slow, until it has sent to others.
        for group in suspects if 1 < len(suspects) <= 2 * _MAX_LINKS else ():
            if self._weak_link(group):
                self._run_one_way(self._across(group, self._besides(group)))
        links = list(filter(None, map(self._weak_link, suspects)))
        self._links = links if len(links) <= _MAX_LINKS else []

    def _retest_slowest(self) -> None:
        """Retests pairs alone, slowest first, until one passes. Those that were less slow then need no retest."""
        for _ in range(_MAX_RETESTS):
            if self._repeats_a_slowed_cut() or not (slowest := self._slowest_unresolved()):
                return
            blame, attempt = slowest
            if attempt.outcome == "pass" and self._links:
                return
            if attempt.trial.start.both_ways and attempt.outcome == "pass":
                self._measure(self._duplex_task, [pair_of(attempt.trial)], "alone")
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
        return any(link.is_crossed_by(pair) for link in self._links)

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
