"""The clock of the controller's deadlines, which stands still while the controller is paused."""

import threading
import time
from typing import NamedTuple

TICK_SECONDS = 1
"""The clock must be read at least this often, since it takes a long gap between reads for a pause."""
_SHORTEST_PAUSE = 3


class Pause(NamedTuple):
    at: float
    seconds: float


class Clock:
    """Ctrl-Z, a debugger or a sleeping laptop stops the controller. That time must not count against any node."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_read = _seconds_since_boot()
        self._now = 0.0
        self._pauses: list[Pause] = []

    def now(self) -> float:
        with self._lock:
            real = _seconds_since_boot()
            gap, self._last_read = real - self._last_read, real
            if gap > _SHORTEST_PAUSE:
                self._pauses.append(Pause(self._now, gap))
            else:
                self._now += gap
            return self._now

    def longest_pause_since(self, moment: float) -> float:
        self.now()
        return max((pause.seconds for pause in self._pauses if pause.at >= moment), default=0)


def _seconds_since_boot() -> float:
    """Unlike `time.monotonic`, this counts the time for which the machine was asleep."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
