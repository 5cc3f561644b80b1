"""The network model, with operations whose times follow a script through a soak."""

from dataclasses import dataclass, field

import numpy as np

from pytest_fabric.cluster.transport.agents import Answer
from pytest_fabric.node.protocol import Failure
from tests.support.simulator.model import Model


@dataclass
class SoakModel(Model):
    operation: float = 0.001
    """The usual seconds of one operation."""
    slowed: tuple = (0, 0, 1)
    """From when to when in the soak operations take how many times as long."""
    stalls_at: dict = field(default_factory=dict)
    """By time into the soak, for how many seconds everything stands still."""
    stalls_in: str = "sample"
    """Where those seconds fall: in a timed `sample`, `between` two samples, or in a `prepare`."""

    def __post_init__(self):
        super().__post_init__()
        self.clock = None
        self.sampled = []
        """Every sample that was given, by request."""
        self._generator, self._stalls = np.random.default_rng(self.seed), dict(self.stalls_at)

    def ask(self, requests):
        message = next((request.message for request in requests.values()), {})
        call = message["calls"][0][1] if message.get("calls") else {"method": None}
        if call["method"] == "sample":
            self.clock = self.clock or 0
            answers = self._sample(requests, **call["arguments"])
        else:
            stall = self._due_stall() if call["method"] == self.stalls_in else 0
            answers = {node: Answer(value, 0.01 + stall) for node, (value, _) in super().ask(requests).items()}
        if self.clock is not None:
            self.clock += max((answer.seconds for answer in answers.values()), default=0)
        return answers

    def _times(self, members):
        return {member: dict.fromkeys(flows, self.operation) for member, flows in super()._times(members).items()}

    def _due_stall(self):
        return sum(self._stalls.pop(at) for at in list(self._stalls) if at <= (self.clock or 0))

    def _sample(self, requests, count, repeats):
        seconds = self.operation * self._generator.lognormal(0, self.noise, count)
        start, end, factor = self.slowed
        clock = self.clock
        for place in range(count) if clock < end and start < clock + seconds.sum() * repeats else ():
            seconds[place] *= factor if start <= clock < end else 1
            clock += seconds[place] * repeats
        stall = 0 if self.stalls_in == "prepare" else self._due_stall()
        wall = 0.001 + seconds.sum() * repeats + stall
        seconds[0] += stall / repeats if self.stalls_in == "sample" else 0
        self.sampled.append(seconds)

        def answer(node, request):
            if wall > request.timeout:
                return Answer(Failure("hang", "no answer from rank 0"), request.timeout)
            members = [(node, rank) for rank, _ in request.message["calls"]]
            return Answer([dict.fromkeys(self._busy_times.get(each, ()), seconds.tolist()) for each in members], wall)

        return {node: answer(node, request) for node, request in requests.items()}
