"""Distribution-free confidence bounds on a quantile, for samples that are correlated and looked at repeatedly."""

import math
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

Values = NDArray[np.float64]


class Bounds(NamedTuple):
    """Order statistics on either side of the quantile. None where there are too few samples."""

    lower: float | None
    upper: float | None


def risk_at(look: int, confidence: float) -> float:
    """The chance of error allowed at one look. Over any number of looks they add up to 1 - confidence."""
    share = 0.2 if look <= 4 else 0.2 / ((look - 4) * (look - 3))
    return (1 - confidence) * share


def samples_needed(quantile: float, risk: float) -> int:
    """The fewest independent samples whose largest is an upper bound."""
    return math.ceil(math.log(risk) / math.log(quantile))


def plain_quantile(values: Values, quantile: float) -> float:
    """The usual median; otherwise the nearest rank, which is always one of the samples."""
    if quantile == 0.5:
        return float(np.median(values))
    return float(np.sort(values)[math.ceil(round(quantile * len(values), 6)) - 1])


def quantile_bounds(values: Values, quantile: float, risk: float, effective: float) -> Bounds:
    ordered = np.sort(values)
    below = _ranks_outside(len(ordered), quantile, risk, effective)
    above = _ranks_outside(len(ordered), 1 - quantile, risk, effective)
    return Bounds(float(ordered[below - 1]) if below else None, float(ordered[-above]) if above else None)


def _ranks_outside(count: int, tail: float, risk: float, effective: float) -> int:
    """How many samples, from one end, lie beyond the quantile with a chance of at least 1 - risk."""

    def chance_of_at_most(beyond: int) -> float:
        scaled = beyond * effective / count
        return float(betainc(effective - scaled, scaled + 1, 1 - tail))  # The binomial CDF, for real numbers.

    return bisect_right(range(count), risk, key=chance_of_at_most)


def effective_size(values: Values, limit: float, needed: int) -> float:
    """How many independent samples these are worth, for telling on which side of the limit a quantile lies."""
    count = len(values)
    if _is_wide_margin(values, limit, needed):
        return count
    correlation = max(_lag_one(_ranks(values)), _lag_one((values > limit).astype(np.float64)), 0.0)
    return max(1.0, count * (1 - correlation) / (1 + correlation))


def _is_wide_margin(values: Values, limit: float, needed: int) -> bool:
    """Whether every sample is further from the limit, as a ratio, than the samples are from each other.

    Drift of the size that was seen cannot then reach the limit. Without this, a link twice as fast as its floor
    would stay undecided while it warms up. The fewest samples must clear it by twice their range.
    """
    logs = np.log(np.abs(values)) - math.log(abs(limit))
    lowest, highest = float(logs.min()), float(logs.max())
    return max(lowest, -highest) > (highest - lowest) * max(1.0, 2 * needed / len(values))


def _ranks(values: Values) -> Values:
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Values = (np.cumsum(sizes) - sizes / 2)[group]
    return ranks


def _lag_one(values: Values) -> float:
    centred = values - values.mean()
    variation = float((centred * centred).sum())
    if variation == 0:
        return 0.0
    estimate = float((centred[1:] * centred[:-1]).sum()) / variation
    # The estimate runs low in short series, by about this much.
    return min(1.0, estimate + (1 + 4 * estimate) / len(values))
