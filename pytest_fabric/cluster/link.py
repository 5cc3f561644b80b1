"""The process behind one node's agent, and the channel to it."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import count
from typing import Any

from pytest_fabric.cluster.launchers import Launch
from pytest_fabric.node.children import signal_name
from pytest_fabric.node.protocol import SILENCE_LIMIT, Channel, Failure, Message, last_output

SEND_SECONDS = 10
EXIT_SECONDS = 5


class AgentLink:
    def __init__(self, launch: Launch) -> None:
        self.node = launch.node
        self._ids = count(1)
        self._awaited = 0
        self.last_heard = time.monotonic()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `end`
        # In a session of its own, so that Ctrl-C reaches only the controller, which ends it in order.
        self._process = subprocess.Popen(
            launch.command,
            env=launch.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self.channel = Channel(self._stdout.fileno(), self._stdin.fileno())

    def post(self, request: Message) -> None:
        self._awaited = next(self._ids)
        self.channel.send({**request, "id": self._awaited}, SEND_SECONDS)

    def answers(self) -> list[Any]:
        """The answer to the latest request, if it has come: a result or a Failure."""
        replies = [reply for reply in self.channel.receive() if reply.get("id") == self._awaited]
        self.last_heard = time.monotonic()
        return [Failure(**reply["failure"]) if "failure" in reply else reply["result"] for reply in replies]

    def loss(self) -> Failure:
        """Why its channel closed."""
        status = self._status(time.monotonic() + 1)
        if status is None:
            ending = "closed its connection"
        elif status == -signal.SIGALRM:
            ending = f"ended itself, stuck or after {SILENCE_LIMIT} s without a word from the controller"
        else:
            ending = f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"
        output = last_output(self._errors.fileno())
        last_line = f": {output.splitlines()[-1][:300]}" if output and status and status > 0 else ""
        return Failure("lost", f"the agent {ending}{last_line}", output)

    def hang_up(self) -> None:
        self.channel.stop_sending()
        self._stdin.close()

    def end(self, deadline: float) -> None:
        if self._errors.closed:
            return
        self.hang_up()
        self._status(deadline)
        # The agent has not been reaped yet, so its id still names its own process group and no other.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self._stdout.close()
        self._errors.close()

    def _status(self, deadline: float) -> int | None:
        """The exit status, negative for a signal, without reaping the process."""
        while True:
            try:
                ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return self._process.returncode or 0
            if ended:
                return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.005)
