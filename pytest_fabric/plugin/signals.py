"""SIGINT, SIGTERM and SIGHUP end a run in order, so that it still leaves its evidence and reports."""

import signal
import threading
from types import FrameType
from typing import Any

from pytest_fabric.cluster.stopping import StopRequest


class Signals:
    def __init__(self, stop: StopRequest) -> None:
        self._stop = stop
        self._previous: dict[int, Any] = {}
        self.in_users_test = False
        """A user's test does not poll the stop request, so a signal has to raise KeyboardInterrupt in it."""

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respects nohup.
                    self._previous[number] = signal.signal(number, self._handle)

    def restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._stop.reason = self._stop.reason or signal.Signals(number).name
        if self.in_users_test:
            self.in_users_test = False
            raise KeyboardInterrupt
