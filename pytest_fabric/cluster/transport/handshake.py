"""Starting every node's agent, a few at a time, and again where a jump host or an API server turns a start away."""

import math
import random
import select
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pytest_fabric.cluster.launchers import Launch, Site
from pytest_fabric.cluster.launchers.descriptors import allow_descriptors
from pytest_fabric.cluster.launchers.shipping import OLDEST_PYTHON
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.clock import Clock
from pytest_fabric.cluster.transport.link import AgentLink, end_all
from pytest_fabric.node.protocol import ChannelClosed, Failure, Message

FAN_OUT = 32
SSH_FAN_OUT = 8
"""By default, the sshd of a jump host starts to drop connections once ten have yet to log in."""
TURN_SECONDS = 2
"""A host that is silent this long stops counting against the fan-out, so that dead hosts wait side by side."""
_NARROWEST_FAN_OUT, _LONGEST_TURN_SECONDS = 4, 16
_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.25, 8
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Start:
    """All the attempts at one node's agent. They share one connect timeout, which begins with the first."""

    launch: Launch
    deadline: float = math.inf
    failures: int = 0
    last_failure: Failure | None = None
    retry_at: float = 0


def connect(
    site: Site, env: Mapping[str, str], stop: StopRequest, clock: Clock | None = None
) -> Iterator[tuple[str, AgentLink | Failure]]:
    """Each node, as soon as its agent is ready for requests or is known not to come. The caller ends the links."""
    allow_descriptors(len(site.nodes))
    clock = clock or Clock()
    queue = _Queue(site.launches(env, stop), SSH_FAN_OUT if site.carrier == "ssh" else FAN_OUT)
    attempts: list[_Attempt] = []
    try:
        while queue or attempts:
            stop.raise_if_set()
            for start in queue.take(attempts, clock.now()):
                try:
                    attempts.append(_Attempt(start, site.connect_timeout, clock))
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


class _Queue:
    """The nodes that wait for an attempt. Retries go first, because their timeouts are running."""

    def __init__(self, launches: list[Launch], fan_out: int) -> None:
        self._untried = deque(map(_Start, launches))
        self._retries: list[_Start] = []
        self._fan_out, self._turn_seconds = fan_out, TURN_SECONDS

    def __bool__(self) -> bool:
        return bool(self._untried or self._retries)

    def take(self, attempts: list["_Attempt"], now: float) -> list[_Start]:
        """As many as the fan-out has room for beside those attempts."""
        logging_in = sum(not each.is_greeted and now - each.began < self._turn_seconds for each in attempts)
        room = max(0, self._fan_out - logging_in)
        taken = [start for start in self._retries if start.retry_at <= now][:room]
        for start in taken:
            self._retries.remove(start)
        return taken + [self._untried.popleft() for _ in range(min(room - len(taken), len(self._untried)))]

    def retry(self, attempt: "_Attempt", failure: Failure, now: float) -> bool:
        """Queues the node again if its failure may pass and there is time left, and says whether it did."""
        start = attempt.start
        back_off = min(_FIRST_BACK_OFF_SECONDS * 2 ** min(start.failures, 16), _LONGEST_BACK_OFF_SECONDS)
        # With jitter, so that the starts that were turned away together do not come back together.
        start.retry_at = now + back_off * random.uniform(1, 1.5)
        start.failures, start.last_failure = start.failures + 1, failure
        if start.failures > attempt.retries or start.retry_at >= start.deadline:
            return False
        if failure.kind == "launcher_busy":
            # Logins are slower than was assumed, so too many were under way at once.
            self._fan_out = max(self._fan_out // 2, min(self._fan_out, _NARROWEST_FAN_OUT))
            self._turn_seconds = min(2 * self._turn_seconds, _LONGEST_TURN_SECONDS)
        self._retries.append(start)
        return True


class _Attempt:
    """The exchange with one node, up to its agent's first word. No step waits, so no node holds up another."""

    def __init__(self, start: _Start, timeout: float, clock: Clock) -> None:
        self.start, self.link = start, AgentLink(start.launch)
        self.began = clock.now()
        start.deadline = min(start.deadline, self.began + timeout)
        self.is_greeted = False
        self.retries: float = 0
        """Once it has failed, how many retries of the node that failure is worth."""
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
        channel, now = self.link.channel, self._clock.now()
        try:
            for message in channel.receive() if channel.fileno() in ready else []:
                if outcome := self._take(message):
                    return outcome
            if channel.write_fd in ready:
                self._unsent = self._unsent[channel.write_some(self._unsent) :]
        except ChannelClosed:
            self._closed_at = now
        if self._closed_at is not None:
            # Its exit status, and its last words, follow shortly.
            return self._refused() if self.link.has_exited() or now > self._closed_at + 1 else None
        if now > self.start.deadline:
            # A retry had only what the earlier attempts left of the timeout, so its silence says less than they did.
            return self.start.last_failure or self.link.silence(self._timeout)
        return None

    def _refused(self) -> Failure:
        failure = self.link.loss(0)
        failure.kind, self.retries = self.link.refusal()
        return failure

    def _take(self, message: Message) -> AgentLink | Failure | None:
        if message.get("op") == "ready":
            self.link.mark_ready()
            return self.link
        if message.get("op") != "hello" or not self._orders:
            return None
        self.is_greeted = True
        if tuple(message["python"]) < OLDEST_PYTHON:
            found, needed = (".".join(map(str, version)) for version in (message["python"], OLDEST_PYTHON))
            return Failure("python", f"{message['path']} is Python {found}, and {needed} or newer is needed")
        if message["tty"]:
            problem = "the launcher gave the agent a terminal, which garbles messages. Leave out its -t."
            return Failure("launcher_usage", problem)
        self._unsent = memoryview(self._orders.popleft())
        return None


def _advance(attempts: list[_Attempt]) -> list[tuple[_Attempt, AgentLink | Failure]]:
    poll = select.poll()
    for attempt in attempts:
        attempt.watch(poll)
    ready = {fd for fd, _ in poll.poll(_POLL_SECONDS * 1000)}
    return [(attempt, outcome) for attempt in attempts if (outcome := attempt.advance(ready))]
