"""Distribution-free confidence bounds on a quantile, for samples that are correlated and looked at repeatedly."""

import math
from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

_WIDE_MARGIN = 3
"""An interval is far from a limit when they are this many of its widths apart.

The interval could then be 7 times as wide, as a correlation of 0.96 would make it, and still decide the same way.
"""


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


def plain_quantile(values: Values, quantile: float) -> float:
    """Returns the median for 0.5, and otherwise the nearest-rank quantile, which is always one of the samples."""
    ordered, count = np.sort(values), len(values)
    if quantile == 0.5:
        return (float(ordered[(count - 1) // 2]) + float(ordered[count // 2])) / 2
    return float(ordered[math.ceil(round(quantile * count, 6)) - 1])


def quantile_bounds(values: Values, quantile: float, risk: float, limit: float) -> Bounds:
    """Returns confidence bounds on the quantile, to compare with the limit. The values must have the limit's sign."""
    ordered = np.sort(values)
    correlation = _lag_one((values > limit).astype(np.float64)) if ordered[0] <= limit < ordered[-1] else 0
    independent = _order_bounds(ordered, quantile, risk, 0)
    if not _is_far_from(limit, independent):
        correlation = max(correlation, _lag_one(_ranks(values)))
    return _order_bounds(ordered, quantile, risk, correlation) if correlation else independent


def _order_bounds(ordered: Values, quantile: float, risk: float, correlation: float) -> Bounds:
    count = len(ordered)
    effective = max(1.0, count * (1 - correlation) / (1 + correlation))
    below = _ranks_outside(count, quantile, risk, effective)
    above = _ranks_outside(count, 1 - quantile, risk, effective)
    return Bounds(float(ordered[below - 1]) if below else None, float(ordered[-above]) if above else None)


@lru_cache(maxsize=1024)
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
    low, high = sorted(math.log(bound / limit) for bound in (independent.lower, independent.upper))
    return max(low, -high) > _WIDE_MARGIN * (high - low)


def _ranks(values: Values) -> Values:
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Values = (np.cumsum(sizes) - sizes / 2)[group]
    return ranks


def _lag_one(values: Values) -> float:
    """Returns a cautious estimate of the lag-1 autocorrelation, between 0 and 1."""
    centred = values - values.mean()
    variation = float((centred * centred).sum())
    if variation == 0:
        return 0.0
    estimate = float((centred[1:] * centred[:-1]).sum()) / variation
    # The estimate is too low and noisy in a short series, so its bias and half its standard error are added.
    count = len(values)
    return min(1.0, max(0.0, estimate + (1 + 4 * estimate) / count + math.sqrt((1 - estimate**2) / count) / 2))
