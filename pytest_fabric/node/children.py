"""The agent's child processes. Each is forked, takes calls over a socket, and dies when the agent does."""

import ctypes
import gc
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from .devices import nccl_logging
from .protocol import (
    PING,
    SILENCE_LIMIT,
    ChannelClosed,
    Failure,
    Message,
    MessageChannel,
    describe_exception,
    last_output,
    readable,
)
from .scratch import scratch_file

Handler = Callable[[Message], object]

_PR_SET_PDEATHSIG = 1


class ChildProcess:
    """A process that answers each message with the result of its handler."""

    def __init__(self, name: str, make_handler: Callable[[], Handler]) -> None:
        self.name = name
        self._status: int | None = None
        # The agent holds both files, so that it can read them after the child has hung or died.
        self._output, self._nccl_log = scratch_file(), scratch_file()
        self._socket, theirs = socket.socketpair()
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            _run_child(parent, theirs.fileno(), self._output.fileno(), self._nccl_log.fileno(), make_handler)
        theirs.close()
        self.channel = MessageChannel(self._socket.fileno(), self._socket.fileno())

    def output(self) -> str:
        return last_output(self._output.fileno())

    def nccl_warnings(self) -> list[str]:
        return nccl_logging.last_warnings(self.pid, self._nccl_log.fileno())

    def ending(self) -> str:
        """Describe how the process ended. Call this once its channel has closed."""
        self._reap(time.monotonic() + 1)
        if self._status is None:
            return "stopped answering"
        if os.WIFSIGNALED(self._status):
            return f"was killed by {signal_name(os.WTERMSIG(self._status))}"
        return f"exited with status {os.WEXITSTATUS(self._status)}"

    def kill(self) -> None:
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)

    def close(self, deadline: float) -> None:
        # A process stuck inside a GPU driver can outlast SIGKILL, so even this wait has a deadline.
        self._reap(deadline)
        self._socket.close()
        self._output.close()
        self._nccl_log.close()

    def _reap(self, deadline: float) -> None:
        while self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self._status = status
            elif time.monotonic() > deadline:
                return
            else:
                time.sleep(0.005)


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _run_child(
    parent: int, socket_fd: int, output_fd: int, nccl_log_fd: int, make_handler: Callable[[], Handler]
) -> NoReturn:
    try:
        os.dup2(output_fd, 1)
        os.dup2(output_fd, 2)
        os.environ[nccl_logging.AGENTS_FILE] = str(nccl_log_fd)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            _serve(MessageChannel(socket_fd, socket_fd), make_handler())
    except ChannelClosed:
        pass
    except BaseException:  # noqa: BLE001 - nothing may unwind into the parent's code
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(channel: MessageChannel, handle: Handler) -> NoReturn:
    while True:
        if not readable([channel], SILENCE_LIMIT):
            continue
        for message in channel.receive():
            try:
                reply = {"result": None if message.get("method") == PING else handle(message)}
            except Exception as error:  # noqa: BLE001 - reported to the controller, as the check's error
                failure = error if isinstance(error, Failure) else Failure("exception", describe_exception(error))
                reply = {"failure": failure.to_message() | {"detail": traceback.format_exc()[-4000:]}}
            channel.send(reply, SILENCE_LIMIT)


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Pause the garbage collector during an import, and exclude all that exists afterwards from later collections.

    Importing torch makes about a million objects that are never freed. Skipping them saves time, and keeps their
    pages shared after a fork.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
