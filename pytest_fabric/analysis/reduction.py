"""Reduces a soak's samples to digests, and recovers from those the serial correlations that a bound needs."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pytest_fabric.analysis import statistics
from pytest_fabric.analysis.statistics import Values
from pytest_fabric.evidence import records
from pytest_fabric.evidence.digests import Digest, Envelope

Misses = Callable[[Values], NDArray[np.bool_]]
"""Says which of the times miss a limit. A time that is longer than one that misses also misses."""

SLOWEST_KEPT = 16
_TAIL_STEP = 0.2
"""Beyond the slowest, the step from one kept rank to the next is at most this share of the samples that are slower."""
_BODY_STEPS = 40
"""No step is larger than the count of samples divided by this."""


def digest_of(
    seconds: Values, start: float, end: float, limits: Sequence[Misses], quantiles: Sequence[float]
) -> records.SampleDigest:
    """Returns the digest of samples that follow each other. It keeps the two samples on either side of each limit."""
    count = len(seconds)
    bursts = {count - int(missed.sum()): _bursts(missed) for missed in (misses(seconds) for misses in limits)}
    wanted = {*_ladder(count), *bursts, *(rank + 1 for rank in bursts)}
    wanted |= {math.ceil(quantile * count) for quantile in (0.5, *quantiles)}
    ranks = sorted(rank for rank in wanted if 1 <= rank <= count)
    return records.SampleDigest(
        start=start,
        end=end,
        total=float(seconds.sum()),
        ranks=ranks,
        seconds=np.sort(seconds)[np.array(ranks) - 1].tolist(),
        first=float(seconds[0]),
        last=float(seconds[-1]),
        correlation=round(statistics.lag_one(statistics.mid_ranks(seconds)), 6),
        bursts=sorted(bursts.items()),
    )


def _ladder(count: int) -> list[int]:
    ranks, slower = [1], 0
    while slower < count:
        ranks.append(count - slower)
        slower += 1 if slower < SLOWEST_KEPT else max(1, int(min(_TAIL_STEP * slower, count / _BODY_STEPS)))
    return ranks


def _bursts(missed: NDArray[np.bool_]) -> int:
    """Returns the number of unbroken runs of misses."""
    return int(missed.sum() - (missed[1:] & missed[:-1]).sum())


def miss_correlation(samples: Values, digests: Sequence[Digest], misses: Misses) -> float:
    """Returns the lag-1 correlation of missing the limit, over the raw samples and then the digests.

    For a limit that a digest was not made for, it assumes the worst: that all of its misses came in one burst.
    """
    parts = [_misses_in(each, misses) for each in digests]
    if len(samples):
        missed = misses(samples)
        parts.insert(0, (int(missed.sum()), _bursts(missed), bool(missed[0]), bool(missed[-1])))
    counts, bursts, firsts, lasts = np.array(parts, dtype=np.int64).T
    total, count = len(samples) + sum(each.count for each in digests), int(counts.sum())
    if count in (0, total):
        return 0
    neighbours = count - int(bursts.sum()) + int((lasts[:-1] & firsts[1:]).sum())
    share = count / total
    covariance = neighbours - share * (2 * count - int(firsts[0] + lasts[-1])) + (total - 1) * share**2
    return statistics.cautious_correlation(covariance / (count * (1 - share)), total)


def _misses_in(digest: Digest, misses: Misses) -> tuple[int, int, bool, bool]:
    """Returns how many samples may miss and in how many bursts, and whether the first and the last do."""
    meeting = len(digest.ranks) - int(misses(digest.seconds).sum())
    rank = int(digest.ranks[meeting - 1]) if meeting else 0
    first, last = misses(np.array([digest.first, digest.last]))
    return digest.count - rank, digest.bursts.get(rank, int(rank < digest.count)), first, last


def rank_correlation(samples: Values, digests: Sequence[Digest], envelope: Envelope) -> float:
    """Estimates the lag-1 correlation of all samples' ranks, from that within each part and the drift between them."""
    values, ends = envelope.slow.values, np.append(0, envelope.slow.ends)
    parts = [(each.seconds, each.weights, each.correlation) for each in digests]
    if len(samples):
        parts.append((samples, np.ones(len(samples), np.int64), statistics.lag_one(statistics.mid_ranks(samples))))
    variation = uncorrelated = 0.0
    for seconds, weights, correlation in parts:
        below, up_to = ends[np.searchsorted(values, seconds)], ends[np.searchsorted(values, seconds, side="right")]
        ranks = (below + up_to) / (2 * ends[-1]) - 0.5
        own_variation = float(weights @ ranks**2)
        variation += own_variation
        uncorrelated += (own_variation - float(weights @ ranks) ** 2 / int(weights.sum())) * (1 - correlation)
    return statistics.cautious_correlation(1 - uncorrelated / variation, len(envelope.slow)) if variation else 0
