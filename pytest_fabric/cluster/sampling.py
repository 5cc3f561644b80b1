"""The stopping rule: take samples until every limit is decided, or the time is spent."""

import math
from collections.abc import Sequence
from typing import Protocol

from pytest_fabric.evidence.index import Series
from pytest_fabric.judge.limits import Criterion

MAX_SAMPLES = 2_000_000
"""Per flow. It keeps an undecidable check on a fast operation from filling the disk."""


class Source(Protocol):
    """The flows of one round, which are sampled together."""

    series: list[Series]

    def draw(self, wanted: int, look: int) -> bool:
        """Add between one and `wanted` samples to each series, or return False if the time is spent."""


def sample_until_decided(source: Source, criteria: Sequence[Criterion]) -> None:
    """Looks once the minimums are met, and then only each time the samples have doubled."""
    target = max(criterion.first_look for criterion in criteria)
    duration = max(criterion.min_duration for criterion in criteria)
    look = 1
    while _fill(source, target, duration, look):
        outcomes = {criterion.assess(series).outcome for criterion in criteria for series in source.series}
        if "inconclusive" not in outcomes:
            return
        target, look = 2 * len(source.series[0].seconds), look + 1


def _fill(source: Source, target: int, duration: float, look: int) -> bool:
    while True:
        count, window = len(source.series[0].seconds), min(series.window for series in source.series)
        wanted = target - count
        if count and window < duration:
            wanted = max(wanted, math.ceil((duration - window) * count / window))
        if wanted <= 0:
            return True
        if count >= MAX_SAMPLES or not source.draw(min(wanted, MAX_SAMPLES - count), look):
            return False
