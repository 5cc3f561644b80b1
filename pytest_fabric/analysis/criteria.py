"""Compares one series of samples with one limit. The controller and the judge both use it, so they always agree."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytest_fabric.analysis import statistics
from pytest_fabric.analysis.outcomes import Outcome
from pytest_fabric.checks.checks import Limit
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Series

_TAIL_SAMPLES, _TAIL_SECONDS = 200, 1.0
_CENTRE_SAMPLES = 8


class Assessment(NamedTuple):
    outcome: Outcome
    value: float
    bound: float | None = None
    """The end of the confidence interval that decided. For `inconclusive`, it is the end that must meet the limit."""


@dataclass(frozen=True)
class Criterion:
    """A limit, together with the samples that it takes to decide it."""

    limit: Limit
    work: float = 0
    """For a limit on a rate, what one operation does, such as the bytes that it moves."""
    is_single: bool = False
    """Whether the series holds one figure for each run of a stock tool, instead of samples."""

    @classmethod
    def of(cls, limit: Limit, measurement: Measurement, ranks: int) -> "Criterion":
        work = measurement.probe_type.work(measurement, limit.statistic, ranks) if limit.is_rate else 0
        return cls(limit, work, measurement.tool is not None)

    @cached_property
    def quantile(self) -> float | None:
        """The quantile that the limit applies to, which is the median for a rate. None for `mean` and `max`."""
        if self.limit.is_rate:
            return 0.5
        return float(self.limit.statistic[1:]) / 100 if self.limit.statistic.startswith("p") else None

    @cached_property
    def confidence(self) -> float | None:
        """The confidence level of the interval. None if the statistic is compared without an interval."""
        return self.limit.confidence if self.quantile and not self.is_single else None

    @cached_property
    def min_samples(self) -> int:
        if self.limit.min_samples:
            return self.limit.min_samples
        if self.is_single:
            return 1
        return _TAIL_SAMPLES if self._is_tail else _CENTRE_SAMPLES

    @cached_property
    def min_duration(self) -> float:
        if self.limit.min_duration is not None:
            return self.limit.min_duration
        return _TAIL_SECONDS if self._is_tail else 0

    @cached_property
    def first_look(self) -> int:
        """The smallest number of samples that could pass."""
        return max(self.min_samples, self._samples_for_bound)

    @cached_property
    def _is_tail(self) -> bool:
        return self.limit.statistic == "max" or (self.quantile or 0) > 0.5

    @cached_property
    def _samples_for_bound(self) -> int:
        if not (self.quantile and self.confidence):
            return 1
        return statistics.samples_needed(self.quantile, statistics.risk_at(1, self.confidence))

    def has_enough(self, series: Series) -> bool:
        return len(series.seconds) >= self.min_samples and series.window >= self.min_duration

    def sees_only_means(self, series: Series) -> bool:
        """Returns whether the limit is on single operations while each sample is a mean, which hides the tail."""
        return (series.repeats > 1 or self.is_single) and not self.limit.is_rate and self.limit.statistic != "mean"

    def assess(self, series: Series) -> Assessment:
        seconds = np.asarray(series.seconds, dtype=np.float64)
        # The values are negated for a floor, so that larger is always worse below.
        sign = -1 if self.limit.is_floor else 1
        values = sign * (self.work / seconds if self.limit.is_rate else seconds)
        limit = sign * self.limit.quantity.value
        enough = self.has_enough(series)

        if self.is_single:
            value = float(values.max())  # If the tool ran several times, its worst run counts.
        elif self.quantile:
            value = statistics.plain_quantile(values, self.quantile)
        else:
            value = float(values.max() if self.limit.statistic == "max" else values.mean())
        if self.sees_only_means(series):
            return Assessment("inconclusive", sign * value)
        if not (self.quantile and self.confidence):
            if value > limit and (enough or self.limit.statistic == "max"):
                return Assessment("fail", sign * value)
            return Assessment("pass" if enough and value <= limit else "inconclusive", sign * value)

        risk = statistics.risk_at(series.look, self.confidence)
        lower, upper = statistics.quantile_bounds(values, self.quantile, risk, limit)
        if lower is not None and lower > limit:
            return Assessment("fail", sign * value, sign * lower)
        met = enough and upper is not None and upper <= limit
        return Assessment("pass" if met else "inconclusive", sign * value, None if upper is None else sign * upper)
