"""The side of join mode that every process but node 0's runs. `rendezvous` lists the messages.

A member starts its agent from its own installation. Node 0 sends requests, and never code.
"""

import random
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from pytest_fabric.cluster.launchers import Site
from pytest_fabric.cluster.launchers.join import Placement
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.handshake import connect
from pytest_fabric.cluster.transport.link import EXIT_SECONDS, SEND_SECONDS, AgentLink
from pytest_fabric.cluster.transport.permissions import Permissions
from pytest_fabric.cluster.transport.rendezvous import HELLO_SECONDS, Hello
from pytest_fabric.cluster.transport.sealed import NotAuthentic, SealedChannel, Token, token_problem
from pytest_fabric.errors import InputError
from pytest_fabric.node.protocol import ChannelClosed, Failure, Message

_POLL_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2
_REMINDER_SECONDS = 60
_DIAL_SECONDS = 5


class NoController(Exception):
    """Node 0 was never reached, or was lost before it gave the run's status."""


class Ending(NamedTuple):
    status: int
    reason: str
    """Node 0's error, if the run did not begin."""


class Member:
    """One process that joins node 0.

    1. It calls node 0 until it is admitted, is refused, or reaches the connect timeout.
    2. On `begin`, it starts this node's agent, and then passes messages between the two.
    3. It returns the status that node 0 sends. If node 0 hangs up or falls silent first, it raises NoController.

    However it ends, it ends the agent first.
    """

    def __init__(
        self,
        site: Site,
        placement: Placement,
        token: Token,
        permissions: Permissions | None,
        stop: StopRequest,
        say: Callable[[str], None],
    ) -> None:
        """`permissions` limits what node 0 may ask for. It is None only where node 0 must prove a token."""
        self._site, self._placement, self._token, self._permissions = site, placement, token, permissions
        self._stop, self._say = stop, say
        self._inbox: deque[Message] = deque()
        self._agent: AgentLink | None = None
        self._loss: Failure | None = None

    def serve(self) -> Ending:
        """Raise InputError if node 0 refuses this process, and Stopped after a signal."""
        with closing(self._join()) as head:
            try:
                ending = self._follow(head)
            except ChannelClosed as error:
                raise NoController(f"node 0 at {self._placement.address} was lost during the run: {error}") from None
            finally:
                self._end_agent(0 if self._stop.reason else EXIT_SECONDS)
            with suppress(ChannelClosed):
                head.stop_sending()
                head.wait_for(select.POLLRDHUP, 2 * EXIT_SECONDS)
            return ending

    def _join(self) -> SealedChannel:
        began, pause, reminders = time.monotonic(), _FIRST_PAUSE, 0
        address, timeout = self._placement.address, self._site.connect_timeout
        while True:
            self._stop.raise_if_set()
            try:
                return self._call()
            except (OSError, ChannelClosed) as error:
                # A pod's name resolves only some time after it starts, so even an unknown name is tried again.
                problem = getattr(error, "strerror", None) or str(error)
            except UnicodeError:
                raise InputError(f"node 0's address, {address}, is not a host name. Give --fabric-join.") from None
            if (waited := time.monotonic() - began) >= timeout:
                raise NoController(
                    f"node 0 did not answer at {address} within {timeout:g} s: {problem}. "
                    "Check that it runs and that the port is open, or raise --fabric-connect-timeout"
                )
            if waited >= 2 + reminders * _REMINDER_SECONDS and not self._placement.is_quiet:
                reminders += 1
                self._say(f"waiting up to {timeout - waited:.0f} s for node 0 at {address}: {problem}")
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _call(self) -> SealedChannel:
        connection = socket.create_connection((self._placement.host, self._placement.port), _DIAL_SECONDS)
        head = SealedChannel(connection, self._token, is_listener=False)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answer = self._introduce(head)
            if answer.get("op") != "welcome":
                raise InputError(
                    f"node 0 at {self._placement.address} refused this node, because {answer.get('reason')}"
                )
        except BaseException:
            head.close()
            raise
        if answer.get("is_late"):
            self._say("the run began without this node, which now only waits for its exit status")
        elif not self._placement.is_quiet:
            self._say(f"joined node 0 at {self._placement.address}, as rank {self._placement.rank}")
        return head

    def _introduce(self, head: SealedChannel) -> Message:
        """Send the hello, and return node 0's answer."""
        deadline, has_spoken = time.monotonic() + min(HELLO_SECONDS, self._site.connect_timeout), False
        while not self._inbox:
            self._stop.raise_if_set()
            if not head.wait_for(select.POLLIN, _POLL_SECONDS) and time.monotonic() < deadline:
                continue
            try:
                self._inbox.extend(head.receive())
            except NotAuthentic:
                problem = token_problem(node_0_has_one=head.peer_has_token, other_has_one=bool(self._token))
                return {"op": "refused", "reason": problem}
            if not self._inbox and time.monotonic() >= deadline:
                raise ChannelClosed("the program on that port did not answer as pytest-fabric does")
            if head.is_open and not has_spoken:
                head.send(Hello.of(self._placement).model_dump(), SEND_SECONDS)
                has_spoken = True
        return self._inbox.popleft()

    def _follow(self, head: SealedChannel) -> Ending:
        last_heard = time.monotonic()
        while True:
            while self._inbox:
                if (message := self._inbox.popleft()).get("op") == "exit":
                    return _ending_in(message)
                self._obey(message, head)
            poll = select.poll()
            poll.register(head, select.POLLIN)
            if self._agent:
                poll.register(self._agent.channel, select.POLLIN)
            ready = {fd for fd, _ in poll.poll(_POLL_SECONDS * 1000)}
            self._stop.raise_if_set()
            if head.fileno() in ready:
                self._inbox.extend(head.receive())
            if self._inbox:
                last_heard = time.monotonic()
            elif time.monotonic() - last_heard > self._site.silence_limit:
                raise ChannelClosed(f"it sent nothing for {self._site.silence_limit} s")
            if self._agent and self._agent.channel.fileno() in ready:
                self._pass_replies(self._agent, head)

    def _obey(self, message: Message, head: SealedChannel) -> None:
        op = message.get("op")
        if op == "end":
            self._end_agent(EXIT_SECONDS)
        elif self._loss:
            if op != "heartbeat":
                self._report(self._loss, head)
        elif self._permissions and (problem := self._permissions.objection_to(message)):
            self._say(f"refused a request of node 0: {problem}")
            self._report(Failure("launcher_rights", f"it refused a request, because {problem}"), head)
        elif op == "begin":
            self._begin(message["env"], head)
        elif self._agent:
            try:
                self._agent.channel.send(message, SEND_SECONDS)
            except ChannelClosed:
                self._report(self._agent.loss(), head)

    def _begin(self, env: dict[str, str], head: SealedChannel) -> None:
        self._end_agent(EXIT_SECONDS)
        [(_, outcome)] = connect(self._site, env, self._stop)
        if isinstance(outcome, Failure):
            self._report(outcome, head)
        else:
            self._agent = outcome
            head.send({"op": "ready"}, self._site.silence_limit)

    def _pass_replies(self, agent: AgentLink, head: SealedChannel) -> None:
        try:
            replies = agent.channel.receive()
        except ChannelClosed:
            self._report(agent.loss(), head)
            return
        for reply in replies:
            head.send(reply, self._site.silence_limit)

    def _report(self, loss: Failure, head: SealedChannel) -> None:
        """Tell node 0 that this node has no agent. The process stays, to exit with the run's status."""
        self._loss = loss
        self._end_agent(0)
        head.send({"op": "lost", **loss.to_message()}, self._site.silence_limit)

    def _end_agent(self, patience: float) -> None:
        if self._agent:
            self._agent.end(time.monotonic() + patience)
            self._agent = None


def _ending_in(message: Message) -> Ending:
    status = message.get("status")
    if not isinstance(status, int) or not 0 <= status <= 255:
        raise ChannelClosed("a message arrived garbled")
    return Ending(status, str(message.get("reason") or ""))
