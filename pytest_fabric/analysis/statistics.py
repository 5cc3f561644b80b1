"""Distribution-free confidence bounds on a quantile, for samples that are correlated and looked at repeatedly."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

_WIDE_MARGIN = 3
"""An interval is far from a limit when they are this many of its widths apart.

The interval could then be 7 times as wide, as a correlation of 0.96 would make it, and still decide the same way.
"""


class Ordered(Protocol):
    """Values in ascending order."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> float: ...


class Bounds(NamedTuple):
    """The order statistics on either side of a quantile. A bound is None if there are too few samples for it."""

    lower: float | None
    upper: float | None


def risk_at(look: int, confidence: float) -> float:
    """Returns the chance of error that one look may take. Over all looks, these add up to 1 - confidence."""
    share = 0.2 if look <= 4 else 0.2 / ((look - 4) * (look - 3))
    return (1 - confidence) * share


def samples_needed(quantile: float, risk: float) -> int:
    """Returns how many independent samples it takes for their maximum to be an upper bound on the quantile."""
    return math.ceil(math.log(risk) / math.log(quantile))


def plain_quantile(ordered: Ordered, quantile: float) -> float:
    """Returns the median for 0.5, and otherwise the nearest-rank quantile, which is always one of the samples."""
    count = len(ordered)
    if quantile == 0.5:
        return (float(ordered[(count - 1) // 2]) + float(ordered[count // 2])) / 2
    return float(ordered[math.ceil(round(quantile * count, 6)) - 1])


def in_order(values: Values | list[float]) -> Ordered:
    return sorted(values) if isinstance(values, list) else np.sort(values)


def quantile_bounds(values: Values | list[float], quantile: float, risk: float, limit: float) -> Bounds:
    """Returns confidence bounds on the quantile, to compare with the limit. The values must have the limit's sign."""
    ordered, count = in_order(values), len(values)
    of_misses = 0.0
    if ordered[0] <= limit < ordered[-1]:
        of_misses = cautious_correlation(lag_one(np.greater(values, limit).astype(np.float64)), count)

    def of_ranks() -> float:
        return cautious_correlation(lag_one(mid_ranks(np.asarray(values))), count) if ordered[0] < ordered[-1] else 0

    return bounds_between(ordered, ordered, quantile, risk, limit, of_misses, of_ranks)


def bounds_between(
    low: Ordered,
    high: Ordered,
    quantile: float,
    risk: float,
    limit: float,
    miss_correlation: float,
    rank_correlation: Callable[[], float],
) -> Bounds:
    """Returns confidence bounds on the quantile of sorted samples that are known to lie between `low` and `high`."""
    independent, correlation = _order_bounds(low, high, quantile, risk, 0), miss_correlation
    if not _is_far_from(limit, independent):
        correlation = max(correlation, rank_correlation())
    return _order_bounds(low, high, quantile, risk, correlation) if correlation else independent


def bounds_if_far(ordered: Ordered, quantile: float, risk: float, limit: float) -> Bounds | None:
    """Returns the bounds for independent samples, if they are so far from the limit that drift cannot matter."""
    bounds = _order_bounds(ordered, ordered, quantile, risk, 0)
    return bounds if _is_far_from(limit, bounds) else None


def _order_bounds(low: Ordered, high: Ordered, quantile: float, risk: float, correlation: float) -> Bounds:
    count = len(low)
    below, above = _ranks_outside_both(count, quantile, risk, correlation)
    return Bounds(float(low[below - 1]) if below else None, float(high[-above]) if above else None)


@lru_cache(maxsize=1024)
def _ranks_outside_both(count: int, quantile: float, risk: float, correlation: float) -> tuple[int, int]:
    effective = max(1.0, count * (1 - correlation) / (1 + correlation))
    return _ranks_outside(count, quantile, risk, effective), _ranks_outside(count, 1 - quantile, risk, effective)


def _ranks_outside(count: int, tail: float, risk: float, effective: float) -> int:
    """Returns how many of the sorted samples at one end lie beyond the quantile, with a chance of at least 1 - risk."""
    from scipy.special import betainc  # Imported late, because it would delay the start of the workers.

    def chance_of_at_most(beyond: int) -> float:
        scaled = beyond * effective / count
        return float(betainc(effective - scaled, scaled + 1, 1 - tail))  # The binomial CDF, for real numbers.

    return bisect_right(range(count), risk, key=chance_of_at_most)


def _is_far_from(limit: float, independent: Bounds) -> bool:
    """Returns whether the interval is so far from the limit that drift cannot matter.

    Without this test, a link at twice its floor would stay undecided for as long as it warms up.
    """
    if independent.lower is None or independent.upper is None:
        return False
    one, other = math.log(independent.lower / limit), math.log(independent.upper / limit)
    low, high = (one, other) if one <= other else (other, one)
    return max(low, -high) > _WIDE_MARGIN * (high - low)


def mid_ranks(values: Values) -> Values:
    """Returns each value's rank. Equal values share the mean of their ranks."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Values = (np.cumsum(sizes) - sizes / 2)[group]
    return ranks


def lag_one(values: Values) -> float:
    """Returns the lag-1 autocorrelation, or 0 if the values are all equal."""
    centred = values - values.mean()
    variation = float((centred * centred).sum())
    return float((centred[1:] * centred[:-1]).sum()) / variation if variation else 0.0


def cautious_correlation(estimate: float, count: int) -> float:
    """Returns a lag-1 correlation between 0 and 1 that the true one is unlikely to be far above.

    An estimate from a short series is too low and noisy, so its bias and half its standard error are added.
    """
    error = math.sqrt(max(0, 1 - estimate**2) / count)
    return min(1.0, max(0.0, estimate + (1 + 4 * estimate) / count + error / 2))
