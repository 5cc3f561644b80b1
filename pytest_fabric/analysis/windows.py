"""Divides a soak into windows. The controller cuts its digests where the judge cuts the windows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_OVERRUN = 0.25
"""The share of a window by which a soak can overrun. One request for samples takes at most this long."""


@dataclass(frozen=True)
class WindowGrid:
    soak: float
    count: int

    @classmethod
    def of(cls, soak: float, window: float) -> "WindowGrid":
        """Returns equal windows that fill the soak, and are as near to that length as they can be."""
        return cls(soak, max(1, round(soak / window)))

    @property
    def length(self) -> float:
        return self.soak / self.count

    def slots(self, times: ArrayLike) -> NDArray[np.int64]:
        """Returns the index of the window at each time.

        The last window includes the overrun. Later samples, taken to decide the check, would dilute it and so stay out.
        """
        places = np.asarray(times) / self.length
        is_overrun = (self.count <= places) & (places < self.count + _OVERRUN)
        return np.where(is_overrun, self.count - 1, places).astype(np.int64)

    def start_of(self, slot: int) -> float:
        return round(slot * self.length, 9)  # Without rounding, a third of 0.3 s is 0.0999... s.
