"""Requests to many agents at once, with deadlines and heartbeats."""

import math
import threading
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_fabric.cluster.connecting import connect
from pytest_fabric.cluster.launchers import Site
from pytest_fabric.cluster.link import EXIT_SECONDS, SEND_SECONDS, AgentLink, end_all
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.node.protocol import HEARTBEAT_SECONDS, SILENCE_LIMIT, ChannelClosed, Failure, Message, readable

_POLL_SECONDS = 0.1
_ANSWER_MARGIN = 10
"""An agent keeps a request's deadline itself. One that is silent this much longer is lost."""
_SETTLE_SECONDS = 1
"""How long a failed node's team mates get to report what they saw, before they are told to stop."""


@dataclass(frozen=True)
class Request:
    message: Message
    timeout: float
    team: Hashable = None
    """Nodes of one team wait for each other, so when one fails the rest are stopped."""


class Answer(NamedTuple):
    value: Any
    """The result, or a Failure."""
    seconds: float


@dataclass
class _Awaited:
    link: AgentLink
    request: Request
    deadline: float
    stop_at: float = math.inf
    stopped: bool = False


class Agents:
    def __init__(self, site: Site, env: Mapping[str, str], stop: StopRequest) -> None:
        self._stop = stop
        self._links: dict[str, AgentLink] = {}
        self._losses: dict[str, Failure] = {}
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="fabric-heartbeat", daemon=True)
        self._heartbeat.start()
        try:
            for node, link in connect(site, env, stop):
                if isinstance(link, Failure):
                    self._losses[node] = link
                else:
                    self._links[node] = link
        except BaseException:
            self.close()
            raise

    def ask(self, requests: Mapping[str, Request]) -> dict[str, Answer]:
        self._stop.raise_if_set()
        start = time.monotonic()
        answers: dict[str, Answer] = {}
        waiting: dict[str, _Awaited] = {}

        def settle(node: str, value: Any) -> None:
            answers[node] = Answer(value, time.monotonic() - start)
            waiting.pop(node, None)
            if isinstance(value, Failure) and (team := requests[node].team) is not None:
                for mate in (each for each in waiting.values() if each.request.team == team):
                    mate.stop_at = min(mate.stop_at, time.monotonic() + _SETTLE_SECONDS)

        for node, request in requests.items():
            if node not in self._losses:
                # Starting is two stages, importing torch and opening the devices, and each gets the whole timeout.
                patience = request.timeout * (2 if request.message["op"] == "start" else 1) + _ANSWER_MARGIN
                waiting[node] = _Awaited(self._links[node], request, time.monotonic() + patience)
                self._post(self._links[node], {**request.message, "timeout": request.timeout})
        for node in requests.keys() & self._losses.keys():
            settle(node, self._losses[node])
        while waiting:
            by_channel = {each.link.channel: each for each in waiting.values()}
            for channel in readable(by_channel, _POLL_SECONDS):
                for value in self._read(by_channel[channel]):
                    settle(by_channel[channel].link.node, value)
            # After reading: a signal to the whole job also kills the agents, which is not the nodes' fault.
            self._stop.raise_if_set()
            for node, awaited in list(waiting.items()):
                if loss := self._overdue(awaited, start):
                    settle(node, loss)
        self._stop.raise_if_set()
        return {node: answers[node] for node in requests}

    def _post(self, link: AgentLink, message: Message) -> None:
        link.last_heard = time.monotonic()
        try:
            link.post(message)
        except ChannelClosed:
            self._lose(link, link.loss())

    def _read(self, awaited: _Awaited) -> list[Any]:
        try:
            values = awaited.link.answers()
        except ChannelClosed:
            return [self._lose(awaited.link, awaited.link.loss())]
        return [Failure("stopped", "another node failed") for _ in values] if awaited.stopped else values

    def _overdue(self, awaited: _Awaited, start: float) -> Failure | None:
        now, link = time.monotonic(), awaited.link
        if now >= awaited.stop_at and not awaited.stopped:
            awaited.stopped, awaited.deadline = True, now + _ANSWER_MARGIN
            self._post(link, {"op": "stop", "pool": awaited.request.message.get("pool", "main")})
            return self._losses.get(link.node)
        silent = awaited.request.message["op"] != "start" and now - link.last_heard > SILENCE_LIMIT
        if now > awaited.deadline or silent:
            return self._lose(link, Failure("lost", f"the agent did not answer within {now - start:.0f} s"))
        return None

    def _lose(self, link: AgentLink, loss: Failure) -> Failure:
        self._losses[link.node] = loss
        link.end(time.monotonic())
        return loss

    def close(self) -> None:
        self._closing.set()
        self._heartbeat.join(SEND_SECONDS)
        end_all(list(self._links.values()), time.monotonic() + EXIT_SECONDS)

    def _beat(self) -> None:
        while not self._closing.wait(HEARTBEAT_SECONDS):
            for link in list(self._links.values()):
                # A dead or frozen agent is found, and reported, by the next request to it.
                with suppress(ChannelClosed):
                    link.channel.send({"op": "heartbeat"}, 0)
