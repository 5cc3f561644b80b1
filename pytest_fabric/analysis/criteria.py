"""One series of samples against one limit. The sampler stops by the same rule that the judge applies."""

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
    """The side of the confidence interval that decided; for `inconclusive`, the side that a pass needs."""


@dataclass(frozen=True)
class Criterion:
    limit: Limit
    work: float = 0
    """For a limit on a rate, what one operation does, such as the bytes that it moves."""
    is_single: bool = False
    """Whether a stock tool's one figure stands in place of samples."""

    @classmethod
    def of(cls, limit: Limit, measurement: Measurement, ranks: int) -> "Criterion":
        work = measurement.probe_type.work(measurement, limit.statistic, ranks) if limit.is_rate else 0
        return cls(limit, work, measurement.tool is not None)

    @cached_property
    def quantile(self) -> float | None:
        """None for `mean` and `max`."""
        if self.limit.is_rate:
            return 0.5
        return float(self.limit.statistic[1:]) / 100 if self.limit.statistic.startswith("p") else None

    @cached_property
    def confidence(self) -> float | None:
        """None where the statistic is compared plainly."""
        return self.limit.confidence if self.quantile and not self.is_single else None

    @cached_property
    def min_samples(self) -> int:
        return self.limit.min_samples or (1 if self.is_single else _TAIL_SAMPLES if self._is_tail else _CENTRE_SAMPLES)

    @cached_property
    def min_duration(self) -> float:
        if self.limit.min_duration is not None:
            return self.limit.min_duration
        return _TAIL_SECONDS if self._is_tail else 0

    @cached_property
    def first_look(self) -> int:
        """The fewest samples that could pass."""
        return max(self.min_samples, self._needed)

    @cached_property
    def _is_tail(self) -> bool:
        return self.limit.statistic == "max" or (self.quantile or 0) > 0.5

    @cached_property
    def _needed(self) -> int:
        if not (self.quantile and self.confidence):
            return 1
        return statistics.samples_needed(self.quantile, statistics.risk_at(1, self.confidence))

    def has_enough(self, series: Series) -> bool:
        return len(series.seconds) >= self.min_samples and series.window >= self.min_duration

    def sees_only_means(self, series: Series) -> bool:
        """A percentile of batch means hides the tail."""
        return (series.repeats > 1 or self.is_single) and not self.limit.is_rate and self.limit.statistic != "mean"

    def assess(self, series: Series) -> Assessment:
        seconds = np.asarray(series.seconds, dtype=np.float64)
        # Negated for a floor, so that larger is worse from here on.
        sign = -1 if self.limit.is_floor else 1
        values = sign * (self.work / seconds if self.limit.is_rate else seconds)
        limit = sign * self.limit.quantity.value
        enough = self.has_enough(series)

        if self.is_single:
            value = float(values.max())  # Where the tool ran again, a good run does not erase a bad one.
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
