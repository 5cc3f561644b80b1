"""Compares one series of samples with one limit. The controller and the judge both use it, so they always agree."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_fabric.analysis import reduction, statistics
from pytest_fabric.analysis.outcomes import Outcome
from pytest_fabric.analysis.statistics import Bounds, Values
from pytest_fabric.checks.checks import Limit
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.units import Quantity
from pytest_fabric.evidence.digests import SortedRuns
from pytest_fabric.evidence.index import Series

_TAIL_SAMPLES, _TAIL_SECONDS = 200, 1.0
_CENTRE_SAMPLES = 8
_FEW_SAMPLES = 64
"""Up to this many, lists are quicker than numpy. A large scan has hundreds of thousands of such series."""
_BURST_SAMPLES = 600
"""The default for a tail, where the time allows. Fewer samples often hold no burst of slow ones at all."""


class Assessment(NamedTuple):
    outcome: Outcome
    value: float
    bound: float | None = None
    """The end of the confidence interval that decided. For `inconclusive`, it is the end that must meet the limit."""


class _Estimate(NamedTuple):
    """The range in which a statistic of the samples lies. It is a single value unless some were kept as digests."""

    best: float
    worst: float
    bounds: Callable[[float, float], Bounds]
    """Gives the confidence bounds for a quantile and a risk."""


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
    def planned_samples(self) -> int:
        """How many samples to take for the first look. If the time runs out first, `first_look` can still pass."""
        is_default_tail = self._is_tail and not (self.limit.min_samples or self.is_single)
        return max(self.first_look, _BURST_SAMPLES) if is_default_tail else self.first_look

    @cached_property
    def _is_tail(self) -> bool:
        return self.limit.statistic == "max" or (self.quantile or 0) > 0.5

    @cached_property
    def _samples_for_bound(self) -> int:
        if not (self.quantile and self.confidence):
            return 1
        return statistics.samples_needed(self.quantile, statistics.risk_at(1, self.confidence))

    def has_enough(self, series: Series) -> bool:
        return series.count >= self.min_samples and series.window >= self.min_duration

    def sees_only_means(self, series: Series) -> bool:
        """Returns whether the limit is on single operations while each sample is a mean, which hides the tail."""
        return (series.repeats > 1 or self.is_single) and not self.limit.is_rate and self.limit.statistic != "mean"

    def misses(self, seconds: Values) -> NDArray[np.bool_]:
        """Returns which of those times of one operation are on the wrong side of the limit."""
        return self._signed(seconds) > self._signed_limit

    @cached_property
    def _sign(self) -> int:
        return -1 if self.limit.is_floor else 1

    @cached_property
    def _signed_limit(self) -> float:
        return self._sign * self.limit.quantity.value

    def _signed(self, seconds: Values) -> Values:
        """Returns the figure of each time. It is negated for a floor, so that larger is always worse."""
        return self._sign * (self.work / seconds if self.limit.is_rate else seconds)

    def for_flows(self, flows: Iterable[str]) -> dict[str, "Criterion"]:
        """Returns each flow's criterion. They differ only if the limit has a floor for each kind of path."""
        floors, kinds = self._kinds
        return {flow: kinds[floors[flow]] if flow in floors else self for flow in flows}

    @cached_property
    def _kinds(self) -> tuple[dict[str, Quantity], dict[Quantity, "Criterion"]]:
        floors = dict(self.limit.by_flow)
        return floors, {floor: self._with_floor(floor) for floor in set(floors.values())}

    def _with_floor(self, floor: Quantity) -> "Criterion":
        return replace(self, limit=replace(self.limit, quantity=floor, by_flow=(), below_itself=None))

    def assess(self, series: Series) -> Assessment:
        if self.limit.below_itself is not None:
            floor = -self._from_samples(series)[0] * (1 - self.limit.below_itself)
            return self._with_floor(replace(self.limit.quantity, value=floor)).assess(series)
        if clear_pass := self._clear_pass(series):
            return clear_pass
        sign, limit, enough = self._sign, self._signed_limit, self.has_enough(series)
        best, worst, bounds = self._from_digests(series) if series.digests else self._from_samples(series)
        if self.sees_only_means(series):
            return Assessment("inconclusive", sign * worst)
        if not (self.quantile and self.confidence):
            if best > limit and (enough or self.limit.statistic == "max"):
                return Assessment("fail", sign * worst)
            return Assessment("pass" if enough and worst <= limit else "inconclusive", sign * worst)

        lower, upper = bounds(self.quantile, statistics.risk_at(series.look, self.confidence))
        if lower is not None and lower > limit:
            return Assessment("fail", sign * worst, sign * lower)
        met = enough and upper is not None and upper <= limit
        return Assessment("pass" if met else "inconclusive", sign * worst, None if upper is None else sign * upper)

    def _clear_pass(self, series: Series) -> Assessment | None:
        """Returns what `assess` would if a few samples are all far above a floor, as nearly all in a scan are."""
        if not (self.limit.is_rate and self.confidence) or series.digests or len(series.raw) > _FEW_SAMPLES:
            return None
        work, limit = self._sign * self.work, self._signed_limit
        ordered = sorted([work / seconds for seconds in series.raw])
        bounds = statistics.bounds_if_far(ordered, 0.5, statistics.risk_at(series.look, self.confidence), limit)
        if bounds is None or bounds.upper is None or ordered[-1] > limit or not self.has_enough(series):
            return None
        return Assessment("pass", self._sign * statistics.plain_quantile(ordered, 0.5), self._sign * bounds.upper)

    def _from_samples(self, series: Series) -> _Estimate:
        values: Values | list[float]
        if len(series.raw) > _FEW_SAMPLES:
            values = self._signed(np.asarray(series.raw, dtype=np.float64))
        elif self.limit.is_rate:
            work = self._sign * self.work
            values = [work / seconds for seconds in series.raw]
        else:
            values = [self._sign * seconds for seconds in series.raw]
        if self.quantile and not self.is_single:
            value = statistics.plain_quantile(statistics.in_order(values), self.quantile)
        elif self.limit.statistic == "mean" and series.has_mixed_repeats and not self.is_single:
            value = series.mean
        else:
            # If a tool ran several times, its worst run counts.
            value = float(np.max(values) if self.is_single or self.limit.statistic == "max" else np.mean(values))
        return _Estimate(value, value, partial(statistics.quantile_bounds, values, limit=self._signed_limit))

    def _from_digests(self, series: Series) -> _Estimate:
        """A pass must hold if every sample that was not kept is as slow as it can be, and a miss if it is as fast."""
        envelope, raw = series.envelope(), np.asarray(series.raw, dtype=np.float64)
        values = self._signed(envelope.slow.values)
        low, high = SortedRuns(values, envelope.fast.ends), SortedRuns(values, envelope.slow.ends)

        def bounds(quantile: float, risk: float) -> Bounds:
            of_misses = reduction.miss_correlation(raw, series.digests, self.misses)
            of_ranks = partial(reduction.rank_correlation, raw, series.digests, envelope)
            return statistics.bounds_between(low, high, quantile, risk, self._signed_limit, of_misses, of_ranks)

        if self.quantile:
            best, worst = (statistics.plain_quantile(each, self.quantile) for each in (low, high))
        else:
            best = worst = high[-1] if self.limit.statistic == "max" else self._sign * series.mean
        return _Estimate(best, worst, bounds)
