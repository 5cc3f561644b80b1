"""Turns the step lines that the ranks of a user's job print into one series of samples.

A live run feeds a `StepTable` as the lines arrive, and imported logs feed one when they are judged, because only then
is the warm-up known. The table works in these steps:

1. `add` gives each line its span, which is the number of steps since that rank's previous line, and the clock's time
   for each of those steps.
2. `take` returns the steps that every printing rank has reached, without the warm-up. The slowest rank counts.
3. `summary` says which steps and ranks were seen, for the judge to hold against what was asked.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median_low
from typing import NamedTuple

from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Series, Trial

Member = tuple[str, int]
"""A node, and one of its local ranks."""
_StepKey = tuple[int, int]
"""How often the numbering has started again, as it may with each epoch, and the step's number."""

BUFFERED = (
    "the job's step lines came in bursts, so their times do not show how long the steps took. "
    "Either its output is buffered, or a step takes less than 1 ms"
)

_BURST_SECONDS, _BURST_SHARE = 0.001, 0.2
"""Output counts as buffered when more than this share of a rank's lines come this soon after the line before."""
_SHORTEST_SECONDS = 1e-6
_KEPT_TIMES = 2000
"""For each rank, a random choice of this many step times is kept. Only their median is used."""


class Step(NamedTuple):
    seconds: float
    clock: float | None
    """The clock's time, where `seconds` is what the job printed."""
    span: int
    """How many steps the times are the mean of."""
    received: float
    """When the controller had it from all ranks."""


def must_all_print(printing: int, ranks: int) -> bool:
    """Returns whether so many ranks print steps that the silent ones must be late or stuck.

    A job that prints from one rank, from one on each node, or from its last pipeline stage, prints from at most half.
    """
    return 2 * printing > ranks


@dataclass
class _Line:
    printed: float | None
    clock: float | None
    span: int
    received: float
    is_first_timed: bool
    """Whether the clock's time starts from a new reading, and not from the end of the previous step."""


@dataclass
class _Rank:
    key: _StepKey | None = None
    """The latest step that it has printed."""
    settled_key: _StepKey | None = None
    """The same at the previous `take`. A later line may still add to the latest step, as a second logger's does."""
    time: float | None = None
    span: int = 1
    line_count: int = 0
    has_new_start: bool = True
    counted: int = 0
    in_bursts: int = 0
    seconds: list[float] = field(default_factory=list)


class StepTable:
    """Joins the ranks' lines by step. Ranks that print no step are left out.

    A rank that prints at all is expected to print every step.
    """

    def __init__(self, measurement: Measurement, *, skips_steps: bool = False, resolution: float = 0) -> None:
        """`skips_steps` is for output that leaves steps out by design, as a progress bar does. The clock covers them.

        `resolution` is that of a log's time stamps, in seconds.
        """
        self._warmup, self._asked, self._resolution = measurement.warmup or 0, measurement.steps, resolution
        self._skips_steps = skips_steps
        self._ranks: dict[int, _Rank] = {}
        self._ended: set[int] = set()
        self._pending: dict[_StepKey, dict[int, _Line]] = {}
        self._taken_key: _StepKey | None = None
        self._position = self._spanned = self._clock_starts = self._clocked = 0
        self._spans: Counter[int] = Counter()
        """How many lines have each span, among those that hold the steps asked for."""
        self._is_printed: bool | None = None
        self._random = random.Random(0)
        self.count = 0
        """How many lines have been taken as samples."""
        self.longest_interval = 0.0
        """The longest time that any of those lines accounts for."""

    @property
    def printing_ranks(self) -> list[int]:
        return sorted(rank for rank, state in self._ranks.items() if state.line_count)

    @property
    def is_full(self) -> bool:
        return self.count == self._asked

    @property
    def is_buffered(self) -> bool:
        has_bursts = any(rank.in_bursts > _BURST_SHARE * rank.counted for rank in self._ranks.values())
        return has_bursts and self._resolution < 1

    @property
    def is_timed_by_clock(self) -> bool:
        return self._is_printed is False

    def add(self, rank: int, line: records.StepLine, received: float = 0) -> None:
        state = self._ranks.setdefault(rank, _Rank())
        epoch, last = state.key or (0, -1)
        number = last + 1 if line.number is None else line.number
        key = (epoch + (number < last), number)
        if line.is_start:
            # The first bar's start is ignored, because a resumed job jumps from it to the step that it had reached.
            if state.key:
                state.key, state.time, state.has_new_start = key, line.time, True
            return
        if key == state.key:
            if line.seconds and (earlier := self._pending.get(key, {}).get(rank)):
                earlier.printed = max(line.seconds, earlier.printed or 0)
            return
        if state.key and number > last:
            state.span = number - last
            if state.line_count == 1 and (first := self._pending.get(state.key, {}).get(rank)):
                first.span = max(1, min(last, state.span))
        clock = None
        # When a job that prints every few steps begins an epoch, the number of steps since its last line is unknown.
        is_span_known = number > last or state.span == 1
        if is_span_known and line.time is not None and state.time is not None and line.time >= state.time:
            clock = max(_SHORTEST_SECONDS, round((line.time - state.time) / state.span, 7))
        if self._taken_key is None or key > self._taken_key:
            self._pending.setdefault(key, {})[rank] = _Line(
                line.seconds, clock, state.span, received, state.has_new_start
            )
        state.key, state.time, state.has_new_start = key, line.time, clock is None
        state.line_count += 1

    def end(self, rank: int) -> None:
        """Notes that a rank will print no more, so that the others' steps do not wait for it."""
        self._ended.add(rank)

    def furthest_behind(self) -> int | None:
        """Returns the slowest of the printing ranks that are still running."""
        running = {rank: state.key for rank, state in self._ranks.items() if state.key and rank not in self._ended}
        return min(running, key=running.__getitem__, default=None)

    def take(self) -> list[Step]:
        """Returns the new steps after the warm-up to which no rank can add, up to the number asked for."""
        running = [state for rank, state in self._ranks.items() if state.key and rank not in self._ended]
        keys = [key for key in sorted(self._pending) if all(_is_past(state, key) for state in running)]
        for state in running:
            state.settled_key = state.key
        steps = []
        for key in keys:
            self._taken_key, lines = key, self._pending.pop(key)
            span = min(line.span for line in lines.values())
            is_clocked = not any(line.printed for line in lines.values())
            before = self._position
            self._position += span if before or is_clocked else 1
            # The clock's time for a line is that of all the steps in its span, so none of those may be warming up.
            is_warm = before >= self._warmup if is_clocked else self._position > self._warmup
            if is_warm and not self.is_full and (step := self._count(lines, span)):
                steps.append(step)
        return steps

    def _count(self, lines: dict[int, _Line], span: int) -> Step | None:
        if self._is_printed is None and any(line.printed or line.clock for line in lines.values()):
            self._is_printed = any(line.printed for line in lines.values())
        times = {
            rank: seconds
            for rank, line in lines.items()
            if (seconds := line.printed if self._is_printed else line.clock)
        }
        if not times:
            return None
        for rank, seconds in times.items():
            self._count_for_rank(self._ranks[rank], lines[rank], seconds)
        self._clock_starts += not self.count or any(line.is_first_timed for line in lines.values())
        if self._asked is None or self._spanned < self._asked:
            self._spans[span] += 1
            self._spanned += span
        self.count += 1
        self.longest_interval = max(self.longest_interval, max(times.values()) * span)
        clock = max(line.clock or 0 for line in lines.values()) if self._is_printed else 0
        self._clocked += clock > 0
        return Step(max(times.values()), clock or None, span, max(line.received for line in lines.values()))

    def _count_for_rank(self, state: _Rank, line: _Line, seconds: float) -> None:
        state.counted += 1
        state.in_bursts += line.clock is not None and line.clock * line.span < _BURST_SECONDS
        if state.counted <= _KEPT_TIMES:
            state.seconds.append(seconds)
        elif (place := self._random.randrange(state.counted)) < _KEPT_TIMES:
            state.seconds[place] = seconds

    def times_by_rank(self) -> dict[int, list[float]]:
        return {rank: state.seconds for rank, state in sorted(self._ranks.items()) if state.seconds}

    def summary(self) -> records.StepSummary:
        # A line that spans more steps than usual follows lines that are missing. Later steps do not make up for those.
        usual = median_low(self._spans.elements()) if self._spans else 1
        missing = 0 if self._skips_steps else sum(max(0, span - usual) * count for span, count in self._spans.items())
        return records.StepSummary(
            timed_by="printed" if self._is_printed else "clock",
            steps=max(0, min(self._spanned, self._asked or self._spanned) - missing),
            missing=missing,
            lines=self.count,
            lines_by_rank=tuple((rank, self._ranks[rank].counted) for rank in self.printing_ranks),
            clocked=self._clocked,
            is_buffered=self.is_buffered,
            rounding=0 if self._is_printed else self._resolution * self._clock_starts,
            has_whole_seconds=not self._is_printed and self._resolution >= 1,
        )


def trial_from_log(logged: Trial, wanted: Measurement) -> Trial:
    """Returns an imported job as a live run of that measurement would have recorded it."""
    stored = logged.series(WHOLE_GROUP)
    by_rank = [(each.rank, each.lines) for each in logged.step_lines]
    if not by_rank and len(stored.steps) == stored.count:  # Format 1 stored one rank's lines as samples.
        by_rank = [(0, list(map(records.StepLine, stored.steps, stored.seconds)))]
    if stored.verified is None or stored.verified.samples != sum(len(lines) for _, lines in by_rank):
        return logged
    resolution = max((each.resolution for each in logged.step_lines), default=0)
    table = StepTable(wanted, skips_steps=resolution >= 1, resolution=resolution)
    for rank, lines in by_rank:
        for line in lines:
            table.add(rank, line)
        table.end(rank)
    steps, number = table.take(), logged.start.id
    if not stored.faults and not steps:
        message = f"the log has no step after the warm-up of {wanted.warmup}"
        return Trial(logged.start, aborted=records.TrialAbort(id=number, kind="warmup", message=message))
    if not stored.faults and table.is_timed_by_clock and table.is_buffered:
        return Trial(logged.start, aborted=records.TrialAbort(id=number, kind="buffered", message=BUFFERED))
    if table.is_timed_by_clock and resolution >= 1:
        steps = _joined_within_each_second(steps)
    series = Series(verified=stored.verified.model_copy(update={"samples": len(steps), "steps": table.summary()}))
    for span, same in groupby(steps, lambda step: step.span):
        series.extend([step.seconds for step in same], span, 1)
    return Trial(logged.start, {WHOLE_GROUP: series})


def _joined_within_each_second(steps: Sequence[Step]) -> list[Step]:
    """Joins each line whose time stamp is no later than the previous line's to its neighbour, as their mean."""
    joined: list[Step] = []
    for step in steps:
        if joined and min(step.seconds, joined[-1].seconds) < 2 * _SHORTEST_SECONDS:
            last = joined.pop()
            span = last.span + step.span
            mean = (last.seconds * last.span + step.seconds * step.span) / span
            joined.append(Step(mean, None, span, 0))
        else:
            joined.append(step)
    return joined


def _is_past(state: _Rank, key: _StepKey) -> bool:
    """Whether a running rank can add nothing more to that step. Its first line waits for the second, for its span."""
    assert state.key
    return key < state.key or (key == state.key == state.settled_key and state.line_count > 1)


def sample_records(steps: Sequence[Step], trial: int, look: int, origin: float | None) -> Iterator[records.Samples]:
    """Yields the records for these steps. In a soak, `origin` is when it began on the controller's clock."""

    def record_key(step: Step) -> tuple[int, float]:
        return step.span, 0 if origin is None else step.received - origin

    for (span, at), group in groupby(steps, record_key):
        same = list(group)
        seconds, clock = [step.seconds for step in same], [step.clock for step in same if step.clock]
        yield records.Samples(
            id=trial, flow=WHOLE_GROUP, look=look, repeats=span, seconds=seconds, clock=clock or None, at=at
        )
