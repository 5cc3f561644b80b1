"""Reads the steps of a training job from its output, by regular expression.

A live job and an imported log go through the same readers. `step_formats` has those of the named formats, and
`job_health` reads whether the job diverged or died.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_THOUSANDS = ",'_\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_WITHOUT_THOUSANDS = str.maketrans("", "", _THOUSANDS)
_DIGIT_RUN = re.compile(rf"(?:(?<!\.)\.)?\d+(?:[.{_THOUSANDS}]\d+)*(?:[eE][+-]?\d+)?")
_NUMBER = re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[{_THOUSANDS}]\d{{3}})+)(?:\.\d+)?(?:[eE][+-]?\d+)?")
_TQDM_RATE = re.compile(r" ?(?:s/it|it/s)\b")
_ENDS_IN_EVALUATION = re.compile(r"(?i)(?<![a-z])(?:eval[a-z]*|val|valid[a-z]*|test(?:ing)?)[\W_]*$")
_LARGEST_STEP = 10**12
_LONGEST_NUMBER = 40


def plain(line: str) -> str:
    """Returns the line without the terminal's codes for colour and cursor movement."""
    return _COLOUR.sub("", line)


class StepLine(NamedTuple):
    """What one line of output says about a step."""

    number: int | None
    seconds: float | None
    """The step's time as the job printed it."""
    time: float | None = None
    """When the line arrived, or its time stamp in a log. Only the differences between lines have a meaning."""
    is_start: bool = False
    """Whether it is an empty progress bar, which shows when counting began and is not a step."""


class StepReader(ABC):
    """Finds the steps in one process's output."""

    def __init__(self) -> None:
        self.progress = 0
        """How many lines have shown a new step. A line that is printed twice counts once."""
        self.planned_steps: int | None = None
        self._latest: dict[Hashable, int | None] = {}

    @abstractmethod
    def read(self, line: str, time: float | None) -> list[StepLine]:
        """Returns the steps that this line makes known. Raises ValueError if it is a step line that cannot be used."""

    def finish(self) -> list[StepLine]:
        """Returns the steps that were still held back when the output ended."""
        return []

    def _count_progress(self, number: int | None, counter: Hashable = None) -> None:
        if number is None or number != self._latest.get(counter):
            self.progress += 1
        self._latest[counter] = number


class _Numbering:
    """Notices when step numbers leave their sequence and later return to it, which one counter never does."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._stride = 0
        self._due_before_going_back: int | None = None
        self._due_before_jumping: int | None = None

    def follow(self, number: int) -> None:
        last, self._last = self._last, number
        if last is None or number == last:
            return
        due = last + self._stride if self._stride else None
        if number != due and number in (self._due_before_going_back, self._due_before_jumping):
            raise ValueError(
                f"the job's step lines hold two different counters: after step {last}, an earlier count went on with "
                f"{number}. Use a `pattern` that matches only the lines of training steps"
            )
        self._due_before_jumping = due if due and number > due else None
        if number < last:
            self._due_before_going_back = due
        else:
            self._stride = number - last


class PatternReader(StepReader):
    """Reads the groups `step`, `ms` and `s`. Of several patterns, the first that matches any line is kept.

    Once training has begun, a match that follows a word such as `eval` is not a step.
    """

    def __init__(self, *patterns: str) -> None:
        super().__init__()
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._numbering = _Numbering()
        self._has_seen_training = False

    def read(self, line: str, time: float | None) -> list[StepLine]:
        match = next(filter(None, (pattern.search(line) for pattern in self._patterns)), None)
        if not match:
            return []
        self._patterns = [match.re]
        if not _ENDS_IN_EVALUATION.search(line, max(0, match.start() - 20), match.start()):
            self._has_seen_training = True
        elif self._has_seen_training:
            return []
        groups = {name for name, text in match.groupdict().items() if text is not None}
        number = _count_in(match, "step") if "step" in groups else None
        unit = next(iter(groups & {"ms", "s"}), None)
        # tqdm's rate is a moving average, which hides slow steps. Without it, the line is timed by its arrival.
        if unit and _TQDM_RATE.match(line, match.end(unit)):
            unit = None
        if number is None and (unit is None or "step" in match.re.groupindex):
            raise ValueError(f"the pattern matched neither a step's number nor its own time, in: {line[:200]}")
        seconds = _number_in(match, unit) / (1000 if unit == "ms" else 1) if unit else None
        if seconds is not None and not 0 < seconds < math.inf:
            raise ValueError(f"a step time that is not a positive number, in: {line[:200]}")
        if "total" in groups and match["total"].isdecimal():
            self.planned_steps = int(match["total"][:18])
        if number is not None:
            self._numbering.follow(number)
        self._count_progress(number)
        return [StepLine(number, seconds, time)]


def _count_in(match: re.Match[str], group: str) -> int:
    number = _number_in(match, group)
    if not (number.is_integer() and number < _LARGEST_STEP):
        raise ValueError(f"a step number that is not a count, in: {match.string[:200]}")
    return int(number)


def _number_in(match: re.Match[str], group: str) -> float:
    r"""Returns the whole number that the group is part of, so that `[\d.]+` on `1,100.0` gives 1100 and not 1.

    The number ends where the pattern itself has a separator next to the group, as a pattern for CSV has.
    """
    line, (start, end) = match.string, match.span(group)
    separated_before, separated_after = _separators_around(group, match.re.pattern)
    first = start if separated_before else line.rfind(" ", 0, start) + 1
    last = end if separated_after else min(len(line), end + _LONGEST_NUMBER)
    runs = [run for run in _DIGIT_RUN.finditer(line, first, last) if run.start() < end and run.end() > start]
    if len(runs) == 1 and _NUMBER.fullmatch(text := runs[0][0]):
        unread = line[start : runs[0].start()] + line[runs[0].end() : end]
        if not unread.strip(" .,+"):
            return float(text.translate(_WITHOUT_THOUSANDS))
    raise ValueError(f"the group `{group}` matched something that is not one plain number, in: {line[:200]}")


@cache
def _separators_around(group: str, pattern: str) -> tuple[bool, bool]:
    """Returns whether the pattern has a point or a comma directly before that group, and whether directly after it."""
    separator = rf"(?:\\\.|[{_THOUSANDS}])"
    before, after = rf"{separator}\(\?P<{group}>", rf"\(\?P<{group}>[^()]*\){separator}"
    return bool(re.search(before, pattern)), bool(re.search(after, pattern))
