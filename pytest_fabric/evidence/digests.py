"""What a long soak keeps of its samples, and the bounds that this gives on every order statistic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_fabric.evidence import records

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@dataclass(frozen=True, slots=True, eq=False)
class Digest:
    """A `records.SampleDigest` in a compact form. That class describes the fields."""

    start: float
    end: float
    total: float
    ranks: Integers
    seconds: Floats
    first: float
    last: float
    correlation: float
    bursts: Mapping[int, int]

    @classmethod
    def of(cls, record: records.SampleDigest) -> "Digest":
        return cls(
            start=record.start,
            end=record.end,
            total=record.total,
            ranks=np.array(record.ranks, dtype=np.int64),
            seconds=np.array(record.seconds),
            first=record.first,
            last=record.last,
            correlation=record.correlation,
            bursts=dict(record.bursts),
        )

    @property
    def count(self) -> int:
        return int(self.ranks[-1])

    @property
    def weights(self) -> Integers:
        """How many samples each kept one stands for: itself, and the faster ones down to the next that was kept."""
        return np.diff(self.ranks, prepend=0)

    def time_above(self, seconds: float) -> float:
        """Returns a lower bound on the sum of the samples that are longer than `seconds`."""
        if self.seconds[-1] <= seconds:
            return 0
        return float((self.seconds * np.diff(self.ranks, append=self.count + 1))[self.seconds > seconds].sum())


@dataclass(frozen=True)
class SortedRuns:
    """A long ascending sequence, stored as runs of equal values."""

    values: Floats
    ends: Integers
    """For each value, how many items there are up to the end of its run."""

    def __len__(self) -> int:
        return int(self.ends[-1])

    def __getitem__(self, index: int) -> float:
        return float(self.values[np.searchsorted(self.ends, index % len(self), side="right")])

    def evenly_spaced(self, count: int) -> list[float]:
        """Returns the middle item of each of `count` equal parts."""
        places = ((np.arange(count) + 0.5) * len(self) / count).astype(np.int64)
        spaced: list[float] = self.values[np.searchsorted(self.ends, places, side="right")].tolist()
        return spaced


class Envelope(NamedTuple):
    """The sorted samples of a series, where the true k-th fastest lies between `fast[k]` and `slow[k]`.

    A sample that was not kept counts as the next faster one that was kept in `fast`, and the next slower in `slow`.
    """

    fast: SortedRuns
    slow: SortedRuns

    @classmethod
    def of(cls, samples: Sequence[float], digests: Sequence[Digest]) -> "Envelope":
        """There must be at least one digest."""
        values = np.concatenate([np.asarray(samples, dtype=np.float64), *(each.seconds for each in digests)])
        weights = np.concatenate([np.ones(len(samples), dtype=np.int64), *(each.weights for each in digests)])
        order = np.argsort(values)
        values.sort()
        # In `fast`, each sample takes the weight of the next. For a digest's last, that is a first sample's 1.
        fast, slow = weights.take(order + 1, mode="wrap"), weights[order]
        return cls(SortedRuns(values, fast.cumsum(out=fast)), SortedRuns(values, slow.cumsum(out=slow)))
