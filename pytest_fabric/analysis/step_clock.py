"""Holds the step times that a job prints against the times at which its lines arrived."""

from dataclasses import replace
from typing import NamedTuple

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.evidence.index import Series

_SHARE, _JITTER_SECONDS = 0.1, 0.005
"""Two figures agree if they differ by no more than this share, plus the time that a line may wait to be read."""


class ClockComparison(NamedTuple):
    """The same statistic by the job's own times and by the clock."""

    statistic: str
    printed: float
    clock: float

    @property
    def is_understated(self) -> bool:
        return self.clock > self.printed * (1 + _SHARE) + _JITTER_SECONDS

    @property
    def is_overstated(self) -> bool:
        return self.printed > self.clock * (1 + _SHARE) + _JITTER_SECONDS


def compare_with_clock(criterion: Criterion, printed: Series, clock: Series, *, is_buffered: bool) -> ClockComparison:
    """Compares the limit's statistic. Of buffered output, only the mean can be compared."""
    if not is_buffered:
        return ClockComparison(
            criterion.limit.statistic, criterion.assess(printed).value, criterion.assess(clock).value
        )
    mean, longest = (Criterion(replace(criterion.limit, statistic=name)) for name in ("mean", "max"))
    # The longest wait is left out, because the last burst may hold more steps than were counted.
    share = max(0.0, 1 - longest.assess(clock).value * clock.repeats / clock.window)
    return ClockComparison("mean", mean.assess(printed).value, mean.assess(clock).value * share)
