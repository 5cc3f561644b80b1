"""The controller's end of its agents: requests with deadlines, heartbeats, and a clean end."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from pytest_fabric.cluster.launchers import Launch
from pytest_fabric.node.children import signal_name
from pytest_fabric.node.protocol import (
    SILENCE_LIMIT,
    Channel,
    ChannelClosed,
    Failure,
    Message,
    last_output,
    readable,
)

_HEARTBEAT_SECONDS = 5
_POLL_SECONDS = 0.1
_SEND_SECONDS = 10
_ANSWER_MARGIN = 10
"""An agent keeps a request's deadline itself. One that is silent this much longer is lost."""
_EXIT_SECONDS = 5


class Stopped(Exception):
    """The run was asked to stop."""


class StopRequest:
    """Set from a signal handler, so it takes no lock; each wait looks at it."""

    reason: str | None = None

    def raise_if_set(self) -> None:
        if self.reason:
            raise Stopped(self.reason)


class AgentLink:
    def __init__(self, launch: Launch) -> None:
        self.node = launch.node
        self._ids = count(1)
        self._awaited = 0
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
        self.channel.send({**request, "id": self._awaited}, _SEND_SECONDS)

    def answers(self) -> list[Any]:
        """The answer to the latest request, if it has come: a result or a Failure."""
        replies = [reply for reply in self.channel.receive() if reply["id"] == self._awaited]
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
            self._process.wait(_EXIT_SECONDS)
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


class Agents:
    def __init__(self, launches: Iterable[Launch], stop: StopRequest) -> None:
        self._stop = stop
        self._links = {launch.node: AgentLink(launch) for launch in launches}
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="fabric-heartbeat", daemon=True)
        self._heartbeat.start()

    def ask(self, requests: Mapping[str, Message], timeout: float, *, stages: int = 1) -> dict[str, Any]:
        """Each node's result, or its Failure. An agent gives each stage of its work the whole timeout."""
        self._stop.raise_if_set()
        answers: dict[str, Any] = {}
        waiting: dict[Channel, AgentLink] = {}
        for node, request in requests.items():
            link = self._links[node]
            try:
                link.post({**request, "timeout": timeout})
                waiting[link.channel] = link
            except ChannelClosed:
                answers[node] = link.loss()
        patience = stages * timeout + _ANSWER_MARGIN
        deadline = time.monotonic() + patience
        while waiting and time.monotonic() < deadline:
            for channel in readable(waiting, _POLL_SECONDS):
                link = waiting[channel]
                try:
                    arrived = link.answers()
                except ChannelClosed:
                    arrived = [link.loss()]
                for answer in arrived:
                    answers[waiting.pop(channel).node] = answer
            # Checked after reading: a signal to the whole job also kills the agent, which is not the node's fault.
            self._stop.raise_if_set()
        for link in waiting.values():
            answers[link.node] = Failure("lost", f"the agent did not answer within {patience:.0f} s")
        for node, answer in answers.items():
            if isinstance(answer, Failure) and answer.kind == "lost":
                self._stop.raise_if_set()
                self._links[node].end(time.monotonic())
        return answers

    def close(self) -> None:
        self._closing.set()
        self._heartbeat.join(_SEND_SECONDS)
        for link in self._links.values():
            link.hang_up()
        deadline = time.monotonic() + _EXIT_SECONDS
        for link in self._links.values():
            link.end(deadline)

    def _beat(self) -> None:
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            for link in self._links.values():
                # A dead or frozen agent is found, and reported, by the next request to it.
                with suppress(ChannelClosed):
                    link.channel.send({"op": "heartbeat"}, 0)
