"""The log of a training job, in any of the named formats.

Its lines go through the same readers as a live job's. This module adds what only a file needs: time stamps in place of
arrival times, restarts, damaged lines, and joining the ranks that printed to one file.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import pairwise
from typing import NamedTuple

from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.checks.probes import COMMAND
from pytest_fabric.checks.scopes import Scope
from pytest_fabric.checks.units import format_duration
from pytest_fabric.evidence import records
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import Content, FileEvidence, LoggedTrial, Unreadable, caveat_of
from pytest_fabric.importers.text import add_note, quoted
from pytest_fabric.node.job_health import SIGNS, JobHealth
from pytest_fabric.node.step_formats import FORMATS
from pytest_fabric.node.step_log import StepLine

_MARKS = tuple(dict.fromkeys(mark for each in FORMATS.values() for mark in each.marks))
_LABELS = r"global_step: |steps?: +\d|\w+: +(?:\d+%\||\d+it \[|\| +\| \d+/\?)"
_TIME_STAMP = re.compile(r"(\d{4})-(\d\d)-(\d\d)[T ](\d\d):(\d\d):(\d\d)(?:[.,](\d{1,9}))?")
_HANG_SECONDS, _HANG_INTERVALS = 60, 3
"""A cancelled job had hung if it was silent for this long, and for this many of its longest waits for a line."""
_LINES_BEFORE_A_RESTART = 20
"""A step that comes sooner after a cancellation was only logged late."""


class _TimeStamp(NamedTuple):
    seconds: float
    resolution: float


def _time_stamp_in(text: str) -> _TimeStamp | None:
    """Returns the last one, since the job's own comes after any that a launcher adds."""
    if not (found := _TIME_STAMP.findall(text)):
        return None
    year, month, day, hour, minute, second = map(int, found[-1][:6])
    fraction = found[-1][6]
    try:
        whole = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp()
    except ValueError:
        return None
    return _TimeStamp(whole + float(f"0.{fraction}"), 10.0 ** -len(fraction))


@dataclass
class StepLog(Content):
    """The steps that one process printed in one start of a job. A restart begins another."""

    format: str
    steps: list[StepLine] = field(default_factory=list)
    last_line: int = 0
    resolution: float = 0
    """That of its time stamps, in seconds."""
    problem: str | None = None
    """Why its steps cannot be judged."""
    wrong_data: str | None = None
    is_cancelled: bool = False
    caveat: str | None = None

    def add_to(self, file: FileEvidence) -> None:
        file.add_run(self.format, self.line, self.problem, variables={})
        file.nodes.update(file.node_names.from_option(file.path))
        for job in reversed(file.jobs):
            if isinstance(job, _Job) and job.ranks[0].format == self.format:
                # The lines of a job's ranks are mixed, and those of separate jobs follow each other.
                if self.line < max(rank.last_line for rank in job.ranks):
                    job.ranks.append(self)
                    return
                break
        file.jobs.append(_Job([self]))


@dataclass
class _Job:
    ranks: list[StepLog]

    def __call__(self, nodes: tuple[str, ...]) -> LoggedTrial:
        first = self.ranks[0]
        scope: Scope = "node" if len(nodes) == 1 else "cluster"
        measurement = Measurement(probe=COMMAND.name, scope=scope, under=QUIET, timing="each", format=first.format)
        fault = next(filter(None, (rank.wrong_data for rank in self.ranks)), None)
        problem = next(filter(None, (rank.problem for rank in self.ranks)), None)
        if problem and not fault:
            return LoggedTrial(measurement, nodes, 1, first.line, problem=problem)
        ending = next(filter(None, (rank.caveat for rank in self.ranks)), None)
        caveat = caveat_of("the log does not show which nodes the job ran on", ending)
        lines = [(rank.resolution, steps) for rank, steps in zip(self.ranks, self._steps(), strict=True)]
        return _JobTrial(measurement, nodes, 1, first.line, fault=fault, caveat=caveat, lines=lines)

    def _steps(self) -> list[list[StepLine]]:
        """Returns each rank's lines. A cancellation may come when only some ranks have printed the last step."""
        steps = [rank.steps for rank in self.ranks]
        if not any(rank.is_cancelled for rank in self.ranks):
            return steps
        earliest_end = min(each[-1].number or 0 for each in steps)
        return [
            each[:-1] if each[1:] and each[-2].number == earliest_end != each[-1].number else each for each in steps
        ]


@dataclass
class _JobTrial(LoggedTrial):
    lines: list[tuple[float, list[StepLine]]] = field(default_factory=list)
    """For each printing rank, the resolution of its time stamps, and its lines."""

    def outcome_records(self, number: int) -> Iterator[records.Record]:
        for rank, (resolution, lines) in enumerate(self.lines):
            stored = [records.StepLine(*line) for line in lines]
            yield records.StepLines(id=number, rank=rank, resolution=resolution, lines=stored)
        count, faults = sum(len(lines) for _, lines in self.lines), [self.fault] if self.fault else []
        yield records.FlowEnd(id=number, flow=WHOLE_GROUP, samples=count, faults=faults, caveat=self.caveat)


class _LogBuilder:
    """Collects one start of a job, in one format."""

    def __init__(self, name: str, number: int, notes: list[str]) -> None:
        self._format, self._notes = FORMATS[name], notes
        self.log = StepLog(number, name, resolution=1 if self._format.is_bar else 0)
        self.reader = self._format.reader()
        self.health = JobHealth()

    def read_step(self, number: int, line: str, stamp: _TimeStamp | None) -> bool:
        """Reads a line with one of the format's marks. Returns false, and keeps nothing, if it begins another start."""
        ending, progress = self.health.ending, self.reader.progress
        if ending and ending.kind == "cancel" and number > ending.line + _LINES_BEFORE_A_RESTART:
            return False
        try:
            steps = self.reader.read(line, stamp.seconds if stamp and not self._format.is_bar else None)
        except ValueError as error:
            self.log.problem, steps = self.log.problem or quoted(str(error)), []
        if self._format.prints_times and not steps:
            raise Unreadable(f"a damaged step of {self.log.format}: expected its number, and a time above zero", number)
        # A bar starts again with each epoch. The other formats count a job's steps through.
        goes_back = steps and self.log.steps and (steps[0].number or 0) < (self.log.steps[-1].number or 0)
        if goes_back and not self._format.is_bar:
            return False
        if self.reader.progress > progress:
            if ending and ending.kind == "error":
                add_note(self._notes, ending.line, f"the job continued despite an error: {quoted(ending.words)}")
            self.health.note_progress()
            self.log.last_line = number
        if steps and stamp:
            self.log.resolution = max(self.log.resolution, stamp.resolution)
        self.log.steps += [step for step in steps if step not in self.log.steps[-1:]]
        return True

    def read_health(self, number: int, line: str) -> None:
        self.health.read(number, line)
        if self.health.bad_loss and not self.log.wrong_data:
            place = f"at step {self.log.steps[-1].number}" if self.log.steps else f"in line {number}"
            self.log.wrong_data = f"{place} the loss is not finite: the job printed `{quoted(self.health.bad_loss)}`"

    def finish(self) -> StepLog | None:
        log = self.log
        log.steps += self.reader.finish()
        if all(step.is_start for step in log.steps):
            return None
        log.problem = self._read_ending() or log.problem
        if any(step.seconds for step in log.steps):
            log.steps, log.resolution = [step._replace(time=None) for step in log.steps], 0
        elif all(step.time is None for step in log.steps):
            log.problem = log.problem or "its step lines have neither a step time nor a time stamp"
        return log

    def _read_ending(self) -> str | None:
        """Returns why the job does not count as finished, or notes an ending that leaves its steps good."""
        log, ending, last = self.log, self.health.ending, self.log.steps[-1].number
        if ending is None:
            if last is not None and last < (self.reader.planned_steps or 0):
                log.caveat = f"it stops at step {last:,} of {self.reader.planned_steps:,} without saying why"
            return None
        words = quoted(ending.words)
        if ending.kind == "cancel":
            if silence := self._hang_before(ending.words):
                return f"the job hung: it logged no step for {format_duration(silence)} after step {last}: {words}"
            log.is_cancelled, log.caveat = True, f"the job was cancelled after step {last}"
            add_note(self._notes, ending.line, f"{log.caveat}, and its steps are kept: {words}")
        elif last == self.reader.planned_steps and ending.words.startswith("exits with"):
            add_note(self._notes, ending.line, f"after its last planned step the job {words}")
        else:
            return f"the job did not finish: after step {last}: {words}"
        return None

    def _hang_before(self, cancellation: str) -> float | None:
        """Returns for how long the job had been silent when it was cancelled, if the log shows that it was too long."""
        stamp, times = _time_stamp_in(cancellation), [step.time for step in self.log.steps if step.time is not None]
        if stamp is None or not times or self._format.is_bar:
            return None
        longest = max((after - before for before, after in pairwise(times)), default=0)
        silence = stamp.seconds - times[-1]
        return silence if silence > max(_HANG_SECONDS, _HANG_INTERVALS * longest) else None


class StepLogReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._current: dict[str, _LogBuilder] = {}
        self._earlier: list[_LogBuilder] = []
        self._prefix = 0, ""

    def feed_prefix(self, number: int, prefix: str) -> None:
        self._prefix = number, prefix

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if any(map(line.__contains__, _MARKS)):
            for name, each in FORMATS.items():
                if mark := next(filter(line.__contains__, each.marks), None):
                    self._read_step(name, number, line, line.partition(mark)[2], is_whole)
        started = [builder for builder in self._current.values() if builder.reader.progress]
        for builder in started:
            builder.read_health(number, line)
        return any(builder.health.ending and builder.health.ending.line == number for builder in started)

    def job_formats(self) -> list[str]:
        return [name for name, builder in self._current.items() if builder.reader.progress]

    def feed_failure_of_other_rank(self, number: int, line: str) -> None:
        for builder in self._current.values():
            builder.read_health(number, line)

    def finish(self) -> list[Content]:
        logs = [log for builder in (*self._earlier, *self._current.values()) if (log := builder.finish())]
        # Any bar can be read as plain tqdm. A second bar is no fault of a log that another format has understood.
        is_understood = any(log.format != "tqdm" for log in logs)
        return [log for log in logs if not (is_understood and log.format == "tqdm" and log.problem)]

    def _read_step(self, name: str, number: int, line: str, after_mark: str, is_whole: bool) -> None:
        if FORMATS[name].prints_times and not self._has_a_time(name, line, after_mark, is_whole):
            return
        stamp = _time_stamp_in(f"{self._prefix[1] if self._prefix[0] == number else ''} {line}")
        builder = self._current.get(name)
        if builder is None or not builder.read_step(number, line, stamp):
            self._earlier += [builder] if builder else []
            builder = self._current[name] = _LogBuilder(name, number, self._notes)
            builder.read_step(number, line, stamp)

    def _has_a_time(self, name: str, line: str, after_mark: str, is_whole: bool) -> bool:
        """Returns false for a line that was cut off, or for the job's print statement as a traceback shows it."""
        if after_mark.startswith(("{", '"', "'")):
            return False
        # Megatron's loss comes after its time, and its line ends with a bar.
        if is_whole or (line.rstrip().endswith("|") if name == "megatron" else re.search(r"\.\d+,? ", after_mark)):
            return True
        if builder := self._current.get(name):
            builder.log.problem = f"the log is cut off after step {builder.log.steps[-1].number}"
        return False


FORMAT = Format(
    "a training job",
    text=TextOutput(StepLogReader, marks=_MARKS, failure=f"{SIGNS}|Exception ignored ", labels=_LABELS),
)
