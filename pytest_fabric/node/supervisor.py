"""Runs a user's program so that none of its descendants outlives the worker that started it.

The worker forks a supervisor, which starts the program. The supervisor is a child subreaper, so a process that calls
`setsid` or loses its parent stays among its descendants. It holds one end of a pipe from the worker. However the
worker ends, that pipe closes, and the supervisor then kills every descendant.
"""

import ctypes
import gc
import os
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
_KILLING_SECONDS = 60
"""A process that is stuck inside a GPU driver can outlast SIGKILL, so the supervisor gives up after this long."""
_LIFELINE, _STATUS = 0, 3
"""The supervisor's descriptors for the pipe from the worker, and for the one back."""


class SupervisedProgram:
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        """Starts the program. The calling process must not have started any thread, because it forks."""
        lifeline, self._lifeline = os.pipe()
        self.output, output = os.pipe()
        """The descriptor from which the program's stdout and stderr are read."""
        self._status_pipe, status = os.pipe()
        self._status: int | None = None
        self._is_killed = False
        if os.fork() == 0:
            _supervise(command, env, lifeline, output, status)
        for descriptor in (lifeline, output, status):
            os.close(descriptor)

    def status(self) -> int | None:
        """Returns the program's exit status, the negated signal that killed it, or None while it runs."""
        if self._status is None and self._has_news(0):
            self._status = int(os.read(self._status_pipe, 16) or -signal.SIGKILL)
        return self._status

    def kill(self, timeout: float) -> None:
        """Kills all that is left of the program, and waits up to `timeout` for it to be gone."""
        if not self._is_killed:
            self._is_killed = True
            os.close(self._lifeline)
        # The supervisor writes the status, and closes the pipe by exiting.
        self._has_news(timeout)
        self.status()
        self._has_news(timeout)

    def _has_news(self, timeout: float) -> bool:
        poll = select.poll()
        poll.register(self._status_pipe, select.POLLIN)
        return bool(poll.poll(timeout * 1000))


def _supervise(command: Sequence[str], env: Mapping[str, str], lifeline: int, output: int, status: int) -> NoReturn:
    try:
        # The inherited descriptors would keep the agent's connections open. Their Python objects must not close theirs
        # later, when the numbers have been used again.
        gc.disable()
        for old, new in ((lifeline, _LIFELINE), (output, 1), (output, 2), (status, _STATUS)):
            os.dup2(old, new)
        os.closerange(_STATUS + 1, os.sysconf("SC_OPEN_MAX"))
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)  # The program would inherit SIG_IGN.
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # The shell reports a missing program in the usual words, with status 127.
        program = subprocess.Popen(
            ["/bin/sh", "-c", 'exec "$@"', "sh", *command], env=env, stdin=subprocess.DEVNULL, start_new_session=True
        )
        threading.Thread(target=_kill_when_the_worker_ends, args=[program], daemon=True).start()
        _reap_until_none_is_left(program)
    except BaseException:  # noqa: BLE001 - nothing may unwind into the worker's code
        traceback.print_exc()
    finally:
        os._exit(0)


def _reap_until_none_is_left(program: subprocess.Popen[bytes]) -> None:
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == program.pid:
                program.returncode = os.waitstatus_to_exitcode(status)
                with suppress(BrokenPipeError):
                    os.write(_STATUS, str(program.returncode).encode())


def _kill_when_the_worker_ends(program: subprocess.Popen[bytes]) -> None:
    os.read(_LIFELINE, 1)
    deadline = time.monotonic() + _KILLING_SECONDS
    # A process may fork between the listing and the kill, so this repeats until the main thread has reaped them all.
    while time.monotonic() < deadline:
        group = [-program.pid] if program.returncode is None else []
        for pid in [*group, *_descendants()]:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    os._exit(0)


def _descendants() -> list[int]:
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # The process has ended meanwhile.
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(folder.name))
    found = [os.getpid()]
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found[1:]
