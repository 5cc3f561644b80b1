"""Lets a scan stop sampling a flow that is far too slow, once one of its nodes has already missed alone.

That earlier miss had its full samples, and it fails the run whatever follows. Later flows only help to place the blame.
"""

from collections.abc import Sequence

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.checks.probes import Batch
from pytest_fabric.evidence.index import Series

_LEAST_SAMPLES = 3
_CLEAR_FACTOR = 1.5
"""A miss is clear if every sample takes at least this many times as long as the floor allows."""


def is_clear_miss(criterion: Criterion, series: Series) -> bool:
    allowed = _allowed_seconds(criterion)
    return allowed > 0 and len(series.seconds) >= _LEAST_SAMPLES and min(series.seconds) >= _CLEAR_FACTOR * allowed


def samples_for_clear_miss(criteria: Sequence[Criterion], batch: Batch, sample_seconds: float) -> int | None:
    """Returns how many such samples fit in the time of a pass, or None if they are not much longer than a pass's."""
    operation = max(map(_allowed_seconds, criteria))
    if not all(map(_allowed_seconds, criteria)):
        return None
    passing = operation * max(1, min(batch.operations, int(batch.seconds / operation)))
    if sample_seconds < _CLEAR_FACTOR * passing:
        return None
    return max(_LEAST_SAMPLES, int(max(each.first_look for each in criteria) * passing / sample_seconds))


def _allowed_seconds(criterion: Criterion) -> float:
    """Returns the time of one operation at the floor, or 0 if the limit is not a known floor on a rate."""
    limit = criterion.limit
    is_floor = limit.is_rate and limit.quantity.value > 0 and limit.below_itself is None
    return criterion.work / limit.quantity.value if is_floor else 0
