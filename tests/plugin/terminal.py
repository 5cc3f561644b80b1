"""Runs `pytest --fabric` on a real pseudo-terminal, and keeps what a person would see of it."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import termios
import time

import pyte

from tests.support.running import DEADLINE, Finished, clean_environment

ROWS, COLUMNS = 12, 110
_TAKE_THE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.executable, sys.argv[1:])"
)


def on_terminal(project, *arguments, env=None, interrupt_at=None):
    """`output` is the screen at the end, with what has scrolled off. `seen` has every line that was ever on it."""
    screen, seen, folder = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000), set(), project.path / "on-terminal"
    stream = pyte.ByteStream(screen)
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    pytest = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", "--fabric", f"--fabric-out={folder}"]
    process = subprocess.Popen(
        [sys.executable, "-c", _TAKE_THE_TERMINAL, *pytest, *arguments],
        cwd=project.path,
        env=clean_environment({"TERM": "xterm", "COLUMNS": COLUMNS, **(env or {})}),
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    )
    os.close(theirs)
    try:
        for chunk in _chunks(ours):
            stream.feed(chunk)
            seen.update(line.rstrip() for line in screen.display)
            if interrupt_at and any(interrupt_at in line for line in screen.display):
                os.write(ours, b"\x03")
                interrupt_at = None
        process.wait(DEADLINE)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    scrolled = ["".join(line[column].data for column in range(COLUMNS)) for line in screen.history.top]
    run = Finished(process.returncode, "\n".join(line.rstrip() for line in [*scrolled, *screen.display]), folder)
    run.seen = seen
    return run


def _chunks(descriptor):
    deadline = time.monotonic() + DEADLINE
    while select.select([descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
        try:
            chunk = os.read(descriptor, 65536)
        except OSError:  # How Linux says that the other end has closed.
            return
        if not chunk:
            return
        yield chunk
    raise TimeoutError("pytest did not end")
