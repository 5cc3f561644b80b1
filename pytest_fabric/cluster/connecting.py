"""Starting every node's agent."""

import select
import time
from collections import deque
from collections.abc import Iterator, Mapping

from pytest_fabric.cluster.launchers import Launch, Site
from pytest_fabric.cluster.launchers.descriptors import allow_descriptors
from pytest_fabric.cluster.launchers.shipping import OLDEST_PYTHON
from pytest_fabric.cluster.link import AgentLink, end_all
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.node.protocol import ChannelClosed, Failure, Message

FAN_OUT = 32
SSH_FAN_OUT = 8
"""By default, the sshd of a jump host starts to drop connections once ten have yet to log in."""
TURN_SECONDS = 2
"""A host that is silent this long stops counting against the fan-out, so that dead hosts wait side by side."""
_POLL_SECONDS = 0.05


def connect(site: Site, env: Mapping[str, str], stop: StopRequest) -> Iterator[tuple[str, AgentLink | Failure]]:
    """Each node, as soon as its agent is ready for requests or is known not to come. The caller ends the links."""
    allow_descriptors(len(site.nodes))
    fan_out = SSH_FAN_OUT if site.carrier == "ssh" else FAN_OUT
    queue = deque(site.launches(env, stop))
    attempts: list[_Attempt] = []
    try:
        while queue or attempts:
            stop.raise_if_set()
            for _ in range(min(len(queue), fan_out - sum(attempt.holds_a_turn() for attempt in attempts))):
                launch = queue.popleft()
                try:
                    attempts.append(_Attempt(launch, site.connect_timeout))
                except OSError as error:
                    yield launch.node, Failure("lost", f"{launch.command[0]} could not be run: {error.strerror}")
            settled = _advance(attempts)
            # A signal to the whole job also kills the launchers, which is not the nodes' fault.
            stop.raise_if_set()
            end_all([attempt.link for attempt, outcome in settled if isinstance(outcome, Failure)])
            for attempt, outcome in settled:
                attempts.remove(attempt)
                yield attempt.link.node, outcome
    finally:
        end_all([attempt.link for attempt in attempts])


class _Attempt:
    """The exchange with one node, up to its agent's first word. No step waits, so no node holds up another."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        self.link = AgentLink(launch)
        self.unsent = memoryview(b"")
        self._orders = deque(launch.orders)
        self._timeout = timeout
        self._start = time.monotonic()
        self._greeted = False
        self._closed_at: float | None = None

    def holds_a_turn(self) -> bool:
        return not self._greeted and time.monotonic() - self._start < TURN_SECONDS

    def watch(self, poll: "select.poll") -> None:
        if self._closed_at is None:
            poll.register(self.link.channel.fileno(), select.POLLIN)
            if self.unsent:
                poll.register(self.link.channel.write_fd, select.POLLOUT)

    def advance(self, ready: set[int]) -> AgentLink | Failure | None:
        channel, now = self.link.channel, time.monotonic()
        try:
            for message in channel.receive() if channel.fileno() in ready else []:
                if outcome := self._take(message):
                    return outcome
            if channel.write_fd in ready:
                self.unsent = self.unsent[channel.write_some(self.unsent) :]
        except ChannelClosed:
            self._closed_at = now
        if self._closed_at is not None:
            # Its exit status, and its last words, follow shortly.
            return self.link.loss(0) if self.link.has_exited() or now > self._closed_at + 1 else None
        if now - self._start > self._timeout:
            return self.link.silence(self._timeout)
        return None

    def _take(self, message: Message) -> AgentLink | Failure | None:
        if message.get("op") == "ready":
            self.link.mark_ready()
            return self.link
        if message.get("op") != "hello" or not self._orders:
            return None
        self._greeted = True
        if tuple(message["python"]) < OLDEST_PYTHON:
            found, needed = (".".join(map(str, version)) for version in (message["python"], OLDEST_PYTHON))
            advice = "Name another with --fabric-python."
            return Failure("lost", f"{message['path']} is Python {found}, and {needed} or newer is needed. {advice}")
        if message["tty"]:
            return Failure("lost", "the launcher gave the agent a terminal, which garbles messages. Leave out its -t.")
        self.unsent = memoryview(self._orders.popleft())
        return None


def _advance(attempts: list[_Attempt]) -> list[tuple[_Attempt, AgentLink | Failure]]:
    poll = select.poll()
    for attempt in attempts:
        attempt.watch(poll)
    ready = {fd for fd, _ in poll.poll(_POLL_SECONDS * 1000)}
    return [(attempt, outcome) for attempt in attempts if (outcome := attempt.advance(ready))]
