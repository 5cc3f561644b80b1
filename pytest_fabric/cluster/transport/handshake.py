"""Starts every node's agent. For each node, the handshake has these steps:

1. The node waits in a queue until fewer nodes than the launcher's fan-out are logging in.
2. The controller runs the launcher's command, which starts a one-line Python stub on the node.
3. The stub sends `hello`, with its Python version. An old Python, or a terminal on stdin, fails the node here.
4. The controller replies with the launch's next order. On another machine, the first order restarts the stub in the
   agent's environment, and step 3 repeats. The last order carries the agent's code.
5. The agent sends `ready`, and its link is handed to the caller.

If the command ends early, its output decides the kind of failure and whether to try again, as when a jump host or an
API server is busy. All attempts at one node share one connect timeout. No step blocks, so no node delays another.
"""

import math
import random
import select
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pytest_fabric.cluster.launchers import Launch, Site
from pytest_fabric.cluster.launchers.shipping import OLDEST_PYTHON
from pytest_fabric.cluster.launchers.site import allow_open_files
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.clock import Clock
from pytest_fabric.cluster.transport.link import AgentLink, end_all
from pytest_fabric.node.protocol import ChannelClosed, Failure, Message

LOGIN_SECONDS = 2
"""A host that is silent this long stops counting against the fan-out, so dead hosts time out concurrently."""
_NARROWEST_FAN_OUT, _LONGEST_LOGIN_SECONDS = 4, 16
_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.25, 8
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _PendingNode:
    """The state that all attempts to start one node's agent share. The connect timeout begins with the first."""

    launch: Launch
    deadline: float = math.inf
    failures: int = 0
    last_failure: Failure | None = None
    retry_at: float = 0


def connect(
    site: Site, env: Mapping[str, str], stop: StopRequest, clock: Clock | None = None
) -> Iterator[tuple[str, AgentLink | Failure]]:
    """Yield each node with its link once its agent is ready, or with its failure. The caller must end the links."""
    allow_open_files(len(site.nodes))
    clock = clock or Clock()
    queue = _StartQueue(site.launches(env, stop), site.fan_out)
    attempts: list[_Handshake] = []
    try:
        while queue or attempts:
            stop.raise_if_set()
            for start in queue.take(attempts, clock.now()):
                try:
                    attempts.append(_Handshake(start, site.chosen.start_timeout, clock))
                except OSError as error:
                    problem = f"{start.launch.command[0]} could not be run: {error.strerror}"
                    yield start.launch.node, Failure("launcher_usage", problem)
            settled = _advance(attempts)
            # A signal to the whole job also kills the launchers, which is not the nodes' fault.
            stop.raise_if_set()
            end_all([attempt.link for attempt, outcome in settled if isinstance(outcome, Failure)])
            for attempt, outcome in settled:
                attempts.remove(attempt)
                if not (isinstance(outcome, Failure) and queue.retry(attempt, outcome, clock.now())):
                    yield attempt.link.node, outcome
    finally:
        end_all([attempt.link for attempt in attempts])


class _StartQueue:
    """The nodes that wait for an attempt. Retries go first, because their timeouts are running."""

    def __init__(self, launches: list[Launch], fan_out: int) -> None:
        self._untried = deque(map(_PendingNode, launches))
        self._retries: list[_PendingNode] = []
        self._fan_out, self._login_seconds = fan_out, LOGIN_SECONDS

    def __bool__(self) -> bool:
        return bool(self._untried or self._retries)

    def take(self, attempts: list["_Handshake"], now: float) -> list[_PendingNode]:
        """Remove and return as many nodes as the fan-out allows, given the attempts that are under way."""
        logging_in = sum(not each.has_said_hello and now - each.began < self._login_seconds for each in attempts)
        room = max(0, self._fan_out - logging_in)
        taken = [start for start in self._retries if start.retry_at <= now][:room]
        for start in taken:
            self._retries.remove(start)
        return taken + [self._untried.popleft() for _ in range(min(room - len(taken), len(self._untried)))]

    def retry(self, attempt: "_Handshake", failure: Failure, now: float) -> bool:
        """Queue the node again if its failure may be temporary and there is time left. Return whether it was queued."""
        start = attempt.start
        back_off = min(_FIRST_BACK_OFF_SECONDS * 2 ** min(start.failures, 16), _LONGEST_BACK_OFF_SECONDS)
        # The jitter keeps the starts that were refused together from being retried together.
        start.retry_at = now + back_off * random.uniform(1, 1.5)
        start.failures, start.last_failure = start.failures + 1, failure
        if start.failures > attempt.retries or start.retry_at >= start.deadline:
            return False
        if failure.kind == "launcher_busy":
            # Logins are slower than was assumed, so too many were under way at once.
            self._fan_out = max(self._fan_out // 2, min(self._fan_out, _NARROWEST_FAN_OUT))
            self._login_seconds = min(2 * self._login_seconds, _LONGEST_LOGIN_SECONDS)
        self._retries.append(start)
        return True


class _Handshake:
    """One attempt at the handshake with one node, from running its command to the agent's `ready`."""

    def __init__(self, start: _PendingNode, timeout: float, clock: Clock) -> None:
        self.start, self.link = start, AgentLink(start.launch)
        self.began = clock.now()
        start.deadline = min(start.deadline, self.began + timeout)
        self.has_said_hello = False
        self.retries: float = 0
        """After a failure, this is how many retries that kind of failure allows."""
        self._timeout, self._clock = timeout, clock
        self._orders = deque(start.launch.orders)
        self._unsent = memoryview(b"")
        self._closed_at: float | None = None

    def watch(self, poll: "select.poll") -> None:
        if self._closed_at is None:
            poll.register(self.link.channel.fileno(), select.POLLIN)
            if self._unsent:
                poll.register(self.link.channel.write_fd, select.POLLOUT)

    def advance(self, ready: set[int]) -> AgentLink | Failure | None:
        """Read and write what the ready descriptors allow. Return the outcome, or None if there is none yet."""
        channel, now = self.link.channel, self._clock.now()
        try:
            for message in channel.receive() if channel.fileno() in ready else []:
                if outcome := self._on_message(message):
                    return outcome
            if channel.write_fd in ready:
                self._unsent = self._unsent[channel.write_some(self._unsent) :]
        except ChannelClosed:
            self._closed_at = now
        if self._closed_at is not None:
            # The command's exit status and its last output get up to a second to arrive.
            return self._refused() if self.link.has_exited() or now > self._closed_at + 1 else None
        if now > self.start.deadline:
            # A retry had only the rest of the timeout, so the earlier failure explains more than this silence does.
            return self.start.last_failure or self.link.silence(self._timeout)
        return None

    def _refused(self) -> Failure:
        failure = self.link.loss(0)
        failure.kind, self.retries = self.link.refusal()
        return failure

    def _on_message(self, message: Message) -> AgentLink | Failure | None:
        if message.get("op") == "ready":
            self.link.mark_ready()
            return self.link
        if message.get("op") != "hello" or not self._orders:
            return None
        self.has_said_hello = True
        if tuple(message["python"]) < OLDEST_PYTHON:
            found, needed = (".".join(map(str, version)) for version in (message["python"], OLDEST_PYTHON))
            return Failure("python", f"{message['path']} is Python {found}, and {needed} or newer is needed")
        if message["tty"]:
            problem = "the launcher gave the agent a terminal, which garbles messages. Leave out its -t."
            return Failure("launcher_usage", problem)
        self._unsent = memoryview(self._orders.popleft())
        return None


def _advance(attempts: list[_Handshake]) -> list[tuple[_Handshake, AgentLink | Failure]]:
    poll = select.poll()
    for attempt in attempts:
        attempt.watch(poll)
    ready = {fd for fd, _ in poll.poll(_POLL_SECONDS * 1000)}
    return [(attempt, outcome) for attempt in attempts if (outcome := attempt.advance(ready))]
