"""Shows the progress while pytest waits for a measurement: live on a terminal, and in plain lines elsewhere."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import pytest

from pytest_fabric.checks.units import format_estimate
from pytest_fabric.cluster.estimate import Plan
from pytest_fabric.plugin.progress.status import Progress, Status
from pytest_fabric.text import printable

_TICK_SECONDS = 0.5
_LEAST_GAP, _LEAST_QUIET_GAP, _LONGEST_GAP = 10, 60, 300
"""Seconds between plain lines. CI services take ten silent minutes for a hang."""


def estimate_line(plan: Plan) -> str:
    line = f"fabric: estimated {format_estimate(plan.seconds)} for a healthy run"
    longest = max(plan.phases.values(), key=lambda phase: phase.seconds, default=None)
    if longest and longest.seconds >= _LEAST_QUIET_GAP:
        line += f"; the longest part is {longest.name}, {format_estimate(longest.seconds)}"
    return printable(line)


def is_estimate_shown(plan: Plan, config: pytest.Config) -> bool:
    return plan.seconds > (_LEAST_QUIET_GAP if _is_quiet(config) else 0)


def _is_quiet(config: pytest.Config) -> bool:
    return bool(config.getoption("verbose", 0) < 0)


def time_left(status: Status) -> str:
    return f"about {format_estimate(status.left)} left" if status.left else "past its estimate"


class Form(Protocol):
    """A way to show the progress. Each method returns the text to write."""

    def show(self, status: Status, is_mid_line: bool) -> str: ...

    def clear(self) -> str: ...


class PlainLines:
    """Progress for a log file. Lines get rarer as the run goes on. Under -q they appear only during a long wait."""

    def __init__(self, is_quiet: bool) -> None:
        self._is_quiet = is_quiet
        self._last: float | None = None if is_quiet else 0
        self._has_ended_the_line = False

    def show(self, status: Status, is_mid_line: bool) -> str:
        self._last = status.elapsed if self._last is None else self._last
        gap = min(max(_LEAST_QUIET_GAP if self._is_quiet else _LEAST_GAP, status.elapsed / 5), _LONGEST_GAP)
        if status.elapsed - self._last < gap:
            return ""
        lead = "\n" if is_mid_line and not self._has_ended_the_line else ""
        self._last, self._has_ended_the_line = status.elapsed, True
        return f"{lead}fabric: {printable(status.doing)}; {format_estimate(status.elapsed)} gone, {time_left(status)}\n"

    def clear(self) -> str:
        self._has_ended_the_line = False
        if self._is_quiet:
            self._last = None
        return ""


class Display:
    """Writes the progress from its own thread, so that a slow or paused terminal delays no measurement."""

    def __init__(self) -> None:
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._form: Form | None = None
        self._progress: Progress | None = None
        self._is_waiting = False

    def start(self, config: pytest.Config, progress: Progress) -> None:
        """Must be called between tests, when pytest is not capturing standard output."""
        if not config.pluginmanager.has_plugin("terminalreporter"):
            return
        try:
            self._descriptor = os.dup(sys.stdout.fileno())
        except (OSError, ValueError, AttributeError):
            return  # pytest is running inside another program, which has replaced the stream.
        self._writer, self._progress = config.get_terminal_writer(), progress
        if os.isatty(self._descriptor) and os.environ.get("TERM") != "dumb":
            from pytest_fabric.plugin.progress.live_line import LiveLine

            self._form = LiveLine(self._descriptor, has_colour=self._writer.hasmarkup)
        else:
            self._form = PlainLines(_is_quiet(config))
        threading.Thread(target=self._tick, args=(self._form, progress), name="fabric-progress", daemon=True).start()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Shows the progress inside the block, where pytest writes nothing, and removes it afterwards."""
        if self._form is None or self._progress is None:
            yield
            return
        self._is_waiting = True
        try:
            yield
        finally:
            self._progress.end_measurement()
            with self._lock:
                self._is_waiting = False
                self._write(self._form.clear())

    def close(self) -> None:
        if self._form:
            self._closing.set()
            with self._lock:
                self._form, self._is_waiting = None, False
                os.close(self._descriptor)

    def _tick(self, form: Form, progress: Progress) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            with self._lock:
                if self._is_waiting:
                    self._write(form.show(progress.status(), self._writer.width_of_current_line > 0))

    def _write(self, text: str) -> None:
        rest = text.encode(errors="replace")
        with suppress(OSError):  # A closed pipe or terminal must not end the run.
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
