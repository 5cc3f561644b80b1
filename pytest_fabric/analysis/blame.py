"""Who is at fault in a scan of node pairs: a node, the pair, or a link that the pairs share.

The controller keeps a `Blame` up to date to decide what to measure again, and the judge builds the same from the
evidence.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import median
from typing import NamedTuple

from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.outcomes import WORST_FIRST, Outcome
from pytest_fabric.analysis.readings import Reading, read_trial
from pytest_fabric.checks.checks import Limit
from pytest_fabric.checks.flows import WHOLE_GROUP, Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence, Trial


class Islands:
    """Two nodes are on the same one if a chain of pairs that passed joins them."""

    def __init__(self) -> None:
        self._members: dict[str, list[str]] = {}
        self.largest = 0

    def join(self, pair: Pair) -> None:
        smaller, larger = sorted((self._members.setdefault(node, [node]) for node in pair), key=len)
        if smaller is not larger:
            larger += smaller
            self._members.update(dict.fromkeys(smaller, larger))
            self.largest = max(self.largest, len(larger))

    def size(self, node: str) -> int:
        return len(self._members.get(node, (node,)))

    def names(self, pair: Pair) -> frozenset[str]:
        """Of the one or two that its nodes are on. They hold until the next `join`."""
        return frozenset(self._members.get(node, (node,))[0] for node in pair)

    def separate(self, pair: Pair) -> bool:
        return len(self.names(pair)) == 2


class Lane(NamedTuple):
    """One thing that a node does in a trial, and can be good or bad at."""

    rail: int | None = None
    direction: str | None = None
    together: bool = False
    is_finishing: bool = False

    @property
    def partners(self) -> "Lane":
        """What the other node does meanwhile."""
        return _opposite(self)


FINISHING = Lane(is_finishing=True)
"""Giving a figure at all."""


@cache
def _opposite(lane: Lane) -> Lane:
    return lane._replace(direction={"out": "in", "in": "out"}.get(lane.direction or ""))


@cache
def _lanes_of(flow: str) -> tuple[Lane, Lane]:
    """For the first node of the trial, and for the second."""
    if flow == WHOLE_GROUP:
        return Lane(), Lane()
    source, _, rail, together = Flow.parse(flow)
    sending = Lane(rail, "out", together)
    return (sending.partners, sending) if source else (sending, sending.partners)


@dataclass(eq=False)
class Attempt:
    trial: Trial
    pair: Pair
    readings: list[Reading]
    is_alone: bool = False
    planned_wave: int = 0
    """Of the pair's planned go that this is, or follows up. A soak has many for each pair."""

    @cached_property
    def outcome(self) -> Outcome:
        return min({reading.outcome for reading in self.readings}, key=WORST_FIRST.index)

    @cached_property
    def has_wrong_data(self) -> bool:
        return any(reading.faults for reading in self.readings)

    @cached_property
    def seconds(self) -> float:
        """The median time of its slowest flow."""
        return max((median(reading.series.seconds) for reading in self.readings if reading.assessment), default=0)

    @cached_property
    def is_whole(self) -> bool:
        return self.outcome == "pass" or all(reading.outcome != "error" for reading in self.readings)

    @property
    def ran_out_of_time(self) -> bool:
        return self.trial.aborted is not None and self.trial.aborted.kind == "time"

    @property
    def is_as_good_as_alone(self) -> bool:
        """Company only slows a pair, so one that passes among fewer others needs no trial by itself."""
        return self.is_alone or (is_among_fewer(self.trial) and self.outcome == "pass")

    def partner_of(self, node: str) -> str:
        return self.pair[self.pair[0] == node]

    def readings_on(self, node: str, lane: Lane, outcome: Outcome) -> list[Reading]:
        side = self.trial.start.nodes.index(node)
        return [each for each in self.readings if each.outcome == outcome and _lanes_of(each.flow)[side] == lane]

    def lanes(self) -> Iterator[tuple[tuple[Lane, Lane], bool]]:
        """What the trial's two nodes did, wherever that was decided, and whether it passed."""
        # Running out of time in company may be the company's doing, and a tool's wrong output says nothing of nodes.
        is_companys_doing = self.ran_out_of_time and not self.is_alone
        is_tools_doing = self.trial.aborted is not None and self.trial.aborted.kind == "output"
        if not (is_companys_doing or is_tools_doing):
            yield (FINISHING, FINISHING), self.is_whole
        for reading in self.readings:
            if (outcome := reading.outcome) in ("pass", "fail"):
                yield _lanes_of(reading.flow), outcome == "pass"


def is_among_fewer(trial: Trial) -> bool:
    """Whether it was measured again with fewer pairs at once, because a shared link had slowed it."""
    return trial.start.purpose == "again" and trial.start.repeats_wave is None


MANY_PAIRS = 10
"""More pairs than this with the same trouble make one finding."""


PARTNERS_NEEDED = 2
"""With one slow partner, the fault could as well be the pair's."""
PAIRS_THAT_SHOW_A_DIVIDE = 3
NOTICEABLY_SLOWER = 1.1
_SAME_SLOWDOWN = 2
_SPEAKS_FIRST = ("fail", "error", "pass", "inconclusive")


class Streak(NamedTuple):
    """The misses of one node on one lane since it last passed there."""

    lane: Lane
    attempts: list[Attempt]
    convincing: set[str]
    """The partners in those that count against it: proven with others, and measured with nothing else running."""


class Blame:
    def __init__(self, measurement: Measurement, limit: Limit, evidence: Evidence) -> None:
        self._measurement, self._limit, self._evidence = measurement, limit, evidence
        self.attempts: dict[Pair, list[Attempt]] = defaultdict(list)
        self.waves: dict[int, list[Attempt]] = defaultdict(list)
        self.unmet: list[Attempt] = []
        self.congested: set[Attempt] = set()
        """Misses that the scan's own concurrency caused: fine alone, and slow together again."""
        self.streaks: dict[str, list[Streak]] = {}
        self.slow_nodes: dict[str, list[Streak]] = {}
        self.silent_nodes: dict[str, Streak] = {}
        self.islands = Islands()
        self.of_pairs: Blame | None = None
        """For cuts that missed, a scan of pairs with the same traffic, which has already tried each node alone."""
        self._open_misses: dict[str, dict[Lane, list[Attempt]]] = defaultdict(dict)
        self._passed_with: dict[tuple[str, Lane], set[str]] = defaultdict(set)
        self._missed_with: dict[str, dict[str, None]] = defaultdict(dict)
        self._undecided: dict[str, list[Attempt]] = defaultdict(list)
        self._missed_alone: dict[Pair, None] = {}
        self._divides: Counter[frozenset[str]] | None = None
        self._excused_by: dict[int, set[Attempt]] = {}
        self._seen = 0
        self.update()

    def update(self) -> None:
        """Takes in the waves that have ended since the last call, and reconsiders only what they can change."""
        trials = self._evidence.trials_of(self._measurement)
        fresh, self._seen = trials[self._seen :], len(trials)
        company = Counter(trial.start.wave for trial in fresh)
        pairs = [ordered(trial.start.nodes[0], trial.start.nodes[1], self._evidence) for trial in fresh]
        for trial, pair in zip(fresh, pairs, strict=True):
            self._add(Attempt(trial, pair, read_trial(trial, self._limit), company[trial.start.wave] == 1))
        pairs += [attempt.pair for attempt in self._excuse(pairs)]
        changed = dict.fromkeys([*(node for pair in pairs for node in pair), *self._evidence.node_faults])
        for node in list(changed):
            changed |= self._missed_with[node]
        for node in changed:
            self._find_streaks(node)
        self._divides = None
        scan = None if self.of_pairs else scan_beside(self._measurement, self._evidence)
        if scan and any(attempt.outcome == "fail" for attempt in self.unmet):
            self.of_pairs = blame_for(scan, self._limit, self._evidence)

    @property
    def shows_a_shared_link(self) -> bool:
        return any(attempt.outcome == "fail" for attempt in self.congested)

    def met_alone(self, pair: Pair, since: int = 0) -> bool:
        """In that wave or a later one; and it never missed alone."""
        passes = (each for each in self._since(pair, since) if each.outcome == "pass")
        return pair not in self._missed_alone and any(each.is_as_good_as_alone for each in passes)

    def tried_alone(self, pair: Pair, since: int = 0) -> bool:
        return pair in self._missed_alone or any(attempt.is_alone for attempt in self._since(pair, since))

    def is_fine_alone(self, miss: Attempt) -> bool:
        """An older pass says nothing of it: the pair may have turned slow since."""
        return self.met_alone(miss.pair, miss.planned_wave)

    def passed_with(self, node: str, lane: Lane) -> set[str]:
        return self._passed_with[node, lane]

    def is_proven(self, node: str, lane: Lane, *, without: str) -> bool:
        partners = self._passed_with[node, lane]
        return len(partners) > (without in partners)

    def has_faulty_node(self, pair: Pair) -> bool:
        """Whether one of its nodes is slow, gives no figures, or cannot be used."""
        return self.is_at_fault(pair[0]) or self.is_at_fault(pair[1])

    def is_at_fault(self, node: str) -> bool:
        if self.of_pairs and node in self.of_pairs.slow_nodes:
            return True
        return node in self.slow_nodes or node in self.silent_nodes or node in self._evidence.node_faults

    def is_across_a_divide(self, pair: Pair) -> bool:
        """Whether nothing passes between its nodes' islands, and enough has missed there alone to expect no better."""
        if self.of_pairs and self.of_pairs.divides():
            return self.of_pairs.islands.separate(pair)
        divides = self.divides()
        return bool(divides) and (
            not self.islands.largest or divides[self.islands.names(pair)] >= PAIRS_THAT_SHOW_A_DIVIDE
        )

    def divides(self) -> Counter[frozenset[str]]:
        """How many pairs missed alone between each two islands, if there are many in all."""
        if self._divides is None:
            routes = (self.islands.names(each) for each in self._missed_alone if not self.has_faulty_node(each))
            divides = Counter(route for route in routes if len(route) == 2)
            self._divides = divides if divides.total() > MANY_PAIRS else Counter()
        return self._divides

    def standing(self, pair: Pair) -> Attempt | None:
        """The attempt that speaks for the pair. A later pass settles doubt, but never erases a miss or a hang."""
        counting = [attempt for attempt in self.attempts[pair] if attempt not in self.congested]
        if any(each.outcome == "fail" for each in counting) and not self._evidence.is_scanned(self._measurement):
            # The scan was cut short, perhaps before it could find that a miss was its own doing.
            counting = [each for each in counting if each.outcome != "fail" or each.is_alone or each.has_wrong_data]
        return min(counting, key=lambda each: (_SPEAKS_FIRST.index(each.outcome), not each.is_alone), default=None)

    def _since(self, pair: Pair, wave: int) -> Iterable[Attempt]:
        return (attempt for attempt in self.attempts[pair] if attempt.trial.start.wave >= wave)

    def _add(self, attempt: Attempt) -> None:
        if attempt.trial.start.purpose == "first":
            attempt.planned_wave = attempt.trial.start.wave
        elif earlier := self.attempts[attempt.pair]:
            attempt.planned_wave = earlier[-1].planned_wave
        self.attempts[attempt.pair].append(attempt)
        self.waves[attempt.trial.start.wave].append(attempt)
        a, b = attempt.trial.start.nodes
        if attempt.outcome == "pass":
            self.islands.join(attempt.pair)
        else:
            self.unmet.append(attempt)
            self._missed_with[a][b] = self._missed_with[b][a] = None
            if any(reading.outcome == "inconclusive" for reading in attempt.readings):
                self._undecided[a].append(attempt)
                self._undecided[b].append(attempt)
        if attempt.outcome == "fail" and attempt.is_alone:
            self._missed_alone[attempt.pair] = None
        for (first, second), passed in attempt.lanes():
            for node, lane, partner in ((a, first, b), (b, second, a)):
                if passed:
                    self._passed_with[node, lane].add(partner)
                    self._open_misses[node].pop(lane, None)
                else:
                    self._open_misses[node].setdefault(lane, []).append(attempt)

    def _excuse(self, pairs: Iterable[Pair]) -> list[Attempt]:
        """Looks again at each repeated wave that those pairs were in. Gives the misses whose standing changed."""
        trial_start = (attempt.trial.start for pair in pairs for attempt in self.attempts[pair])
        repeats = {each.wave: each.repeats_wave for each in trial_start if each.repeats_wave}
        if not repeats:
            return []
        for wave, original in repeats.items():
            self._excused_by[wave] = self._shown_to_be_shared(self.waves.get(original, []), self.waves[wave])
        before, self.congested = self.congested, set().union(*self._excused_by.values())
        return sorted(before ^ self.congested, key=lambda attempt: attempt.trial.start.id)

    def _shown_to_be_shared(self, original: Sequence[Attempt], again: Sequence[Attempt]) -> set[Attempt]:
        misses, misses_again = self._slowed(original), self._slowed(again)
        before = {attempt.pair: attempt for attempt in misses}
        if not any(self._is_slow_again(each, before[each.pair], misses_again) for each in again if each.pair in before):
            return set()
        # A shared link does not explain a miss far worse than any that came back.
        worst = max(each.seconds for each in again if each.pair in before or each in misses_again)
        return {each for each in misses | misses_again if each.seconds <= _SAME_SLOWDOWN * worst}

    def _slowed(self, wave: Sequence[Attempt]) -> set[Attempt]:
        unmet = (each for each in wave if each.outcome != "pass" and not each.has_wrong_data)
        return {each for each in unmet if (each.is_whole or each.ran_out_of_time) and self.is_fine_alone(each)}

    def _is_slow_again(self, again: Attempt, before: Attempt, misses_again: set[Attempt]) -> bool:
        """It need not miss again: its share may be right at the limit, or another pair may lose this time."""
        alone = max(attempt.seconds for attempt in self.attempts[again.pair] if attempt.is_as_good_as_alone)
        if again in misses_again or again.seconds > (alone + before.seconds) / 2 > alone:
            return True
        return bool(misses_again) and again.seconds > NOTICEABLY_SLOWER * alone

    def _find_streaks(self, node: str) -> None:
        for found in (self.streaks, self.slow_nodes, self.silent_nodes):
            found.pop(node, None)
        for lane, misses in self._open_misses[node].items():
            streak = self._streak(node, lane, misses)
            if not streak.attempts:
                continue
            self.streaks.setdefault(node, []).append(streak)
            former = self._passed_with[node, lane]
            # A node that has passed before must also miss where it passed, or these could all be bad pairs.
            if len(streak.convincing) >= PARTNERS_NEEDED and (not former or former & streak.convincing):
                if lane.is_finishing:
                    self.silent_nodes[node] = streak
                elif former or not self._did_better_undecided(node, streak):
                    self.slow_nodes.setdefault(node, []).append(streak)

    def _did_better_undecided(self, node: str, streak: Streak) -> bool:
        """Sampling may have stopped at a laxer limit. A far better figure still shows that it is not the cause."""
        undecided = [
            reading.value
            for each in self._undecided[node]
            for reading in each.readings_on(node, streak.lane, "inconclusive")
        ]
        if not undecided or any(attempt.has_wrong_data for attempt in streak.attempts):
            return False
        missed = [reading.value for each in streak.attempts for reading in each.readings_on(node, streak.lane, "fail")]
        if self._limit.is_floor:
            return max(undecided) > NOTICEABLY_SLOWER * max(missed)
        return min(missed) > NOTICEABLY_SLOWER * min(undecided)

    def _streak(self, node: str, lane: Lane, misses: Sequence[Attempt]) -> Streak:
        streak = Streak(lane, [], set())
        for attempt in misses:
            partner = attempt.partner_of(node)
            if attempt in self.congested or partner in self._evidence.node_faults:
                continue
            streak.attempts.append(attempt)
            is_telling = attempt.is_alone or lane.is_finishing or attempt.has_wrong_data
            if is_telling and self.is_proven(partner, lane.partners, without=node):
                streak.convincing.add(partner)
        return streak


def scan_beside(cuts: Measurement, evidence: Evidence) -> Measurement | None:
    """The finished scan of pairs that differs from those cuts in nothing else."""
    scan = cuts.model_copy(update={"scope": "pairs", "between": "nodes"}) if cuts.scope_type.is_cut else None
    return scan if scan in evidence.scans else None


def blame_for(measurement: Measurement, limit: Limit, evidence: Evidence) -> Blame:
    return evidence.derive((measurement, limit, limit.quantity.text), lambda: Blame(measurement, limit, evidence))
