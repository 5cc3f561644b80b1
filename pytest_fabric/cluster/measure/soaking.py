"""A running soak: its clock, and the writing of its samples in a size that does not grow with their rate."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.analysis.reduction import digest_of
from pytest_fabric.analysis.windows import WindowGrid
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import ending_times
from pytest_fabric.evidence.storage import Recorder

RAW_SAMPLES = 200_000
"""A soak writes this many samples in full, over all of its flows, before it starts to reduce them."""
_RAW_PER_RECORD = 64
"""A record of this many samples is no larger than their digest, so it is never reduced."""
_WRITE_SECONDS = 3.0
"""Samples are written with the first reply that comes this long after the previous record."""
_TURNS = 25_000
"""Turns are lengthened so that a soak of up to a day has about this many, one after another."""


@dataclass
class Soak:
    length: float = 0
    """0 for a measurement that is not a soak."""
    windows: Sequence[float] = ()
    """The window length of each check that will judge it."""
    began: float | None = None
    """The fleet's clock when sampling began. Setting up is not part of a soak."""
    raw_samples: int = 0
    """How many samples have been written in full."""

    @property
    def window(self) -> float:
        return min(self.windows, default=self.length or math.inf)

    @property
    def shortest_turn(self) -> float:
        """How long a flow that takes turns is timed operation by operation. Each turn adds a digest to the evidence."""
        return min(self.length / _TURNS, _WRITE_SECONDS)

    def left(self, clock: float) -> float:
        return self.length if self.began is None else max(0, self.began + self.length - clock)


class SoakWriter:
    """Collects one flow's samples for a few seconds, and then writes them as one record.

    Each record starts where the previous one ended, so the judge can tell if any part of the soak is missing.
    """

    def __init__(
        self,
        recorder: Recorder,
        trial_start: records.TrialStart,
        flow: str,
        soak: Soak,
        criteria: Sequence[Criterion],
        *,
        may_reduce: bool,
    ) -> None:
        self._recorder, self._id, self._flow, self._soak = recorder, trial_start.id, flow, soak
        self._criteria, self._may_reduce = criteria, may_reduce
        self._since = self._at = recorder.evidence.soaked.get(trial_start.measurement, 0)
        self._look = self._repeats = 1
        self._is_first = True
        self.unwritten = array("d")
        self.unwritten_window = 0.0
        """The total time of the operations that the unwritten samples cover."""

    def add(self, seconds: Sequence[float], repeats: int, look: int, at: float) -> None:
        self.unwritten.extend(seconds)
        self.unwritten_window += sum(seconds) * repeats
        self._repeats, self._look, self._at = repeats, look, at
        if at - self._since >= min(_WRITE_SECONDS, self._soak.window / 8):
            self.flush()

    def flush(self) -> None:
        count = len(self.unwritten)
        if not count:
            return
        is_reduced = self._may_reduce and count > _RAW_PER_RECORD and self._soak.raw_samples + count > RAW_SAMPLES
        self._recorder.add(
            records.Samples(
                id=self._id,
                flow=self._flow,
                look=self._look,
                repeats=self._repeats,
                seconds=[] if is_reduced else self.unwritten.tolist(),
                digests=self._digests() if is_reduced else None,
                since=self._since,
                at=self._at,
            )
        )
        self._soak.raw_samples += 0 if is_reduced else count
        self._since, self._is_first = self._at, False
        self.unwritten, self.unwritten_window = array("d"), 0.0

    def _digests(self) -> list[records.SampleDigest]:
        """Returns a digest for each run of samples that lies within one window of every check."""
        seconds = np.array(self.unwritten)
        times = ending_times(seconds, self._repeats, None if self._is_first else self._since, self._at)
        cuts = {0, len(seconds)}
        for window in self._soak.windows:
            cuts.update(np.flatnonzero(np.diff(WindowGrid.of(self._soak.length, window).slots(times))) + 1)
        limits = [criterion.misses for criterion in self._criteria]
        quantiles = [criterion.quantile for criterion in self._criteria if criterion.quantile]
        return [
            digest_of(seconds[start:end], times[start], times[end - 1], limits, quantiles)
            for start, end in pairwise(sorted(cuts))
        ]
