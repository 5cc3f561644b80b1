"""The network model, with training jobs, users' programs and load that run on its virtual clock."""

from dataclasses import dataclass, field

from pytest_fabric.cluster.transport.agents import Answer
from pytest_fabric.node.protocol import Failure
from tests.support.simulator.model import Model

STEP = 0.1


@dataclass
class JobModel(Model):
    output: object = None
    """Called with a node and a span of the program's life. Gives the steps printed in it, and the exit status."""
    step_alone: dict = field(default_factory=dict)
    """By node, where the step of a workload on that node by itself is not the usual: seconds, "nan" or "crash"."""
    diverging: set = field(default_factory=set)
    """Nodes whose loss is not finite when they train together with others."""
    set_up: float = 0.01
    when_loaded: object = None
    load_cycle: float = 0.001

    def ask(self, requests):
        message = next((request.message for request in requests.values()), {})
        call = message["calls"][0][1] if message.get("calls") else {"method": None}
        if message.get("op") == "stop":
            return dict.fromkeys(requests, Answer(None, 0))
        if message.get("pool") == "load":
            if call["method"] == "start_load" and self.when_loaded:
                self.when_loaded(self)
            report = {"cycles": 9, "seconds": 1, "busy": 1, "bytes": 1e9, "pause": None}
            return _to_all(requests, lambda node: report if call["method"] == "report_load" else self.load_cycle)
        if message.get("pool") == "job":
            return self._run_program(requests, call)
        if call["method"] == "prepare":
            self._is_training = call["arguments"]["probe"] == "training"
        if call["method"] in ("prepare", "sample", "profile", "finish") and self._is_training:
            return self._train(requests, call)
        return super().ask(requests)

    def _run_program(self, requests, call):
        if call["method"] != "poll":
            self._age = 0
            return _to_all(requests, lambda node: 1)
        start, self._age = self._age, self._age + call["arguments"]["seconds"]

        def state(node):
            steps, status = self.output(node, start, self._age)
            return {
                "steps": steps,
                "status": status,
                "problem": None,
                "bad_loss": None,
                "ending": None,
                "last_lines": [],
            }

        return _to_all(requests, state, self._age - start)

    def _train(self, requests, call):
        def step(node):
            if len(self._groups[node, 0]) == self.rails:
                return self.step_alone.get(node, STEP)
            return "nan" if node in self.diverging else STEP

        def reply(node):
            return {
                "prepare": {
                    "faults": {"all": "the loss is not finite"} if step(node) == "nan" else {},
                    "seconds": STEP,
                },
                "sample": {"all": [step(node)] * count},
                "profile": {"compute": [STEP / 2], "tokens": 1000 * len(self._groups[node, 0])},
                "finish": {"faults": {}, "channels": []},
            }[call["method"]]

        count = call["arguments"].get("count", 0)
        answers = _to_all(requests, reply, self.set_up if call["method"] == "prepare" else STEP * count + 0.001)
        return answers | {node: Answer(Failure("crash", "killed"), 1) for node in requests if step(node) == "crash"}


def _to_all(requests, reply, seconds=0.001):
    return {node: Answer([reply(node)] * len(request.message["calls"]), seconds) for node, request in requests.items()}


def steps_between(start, end, seconds=STEP):
    return [(number, seconds) for number in range(int(start / seconds) + 1, int(end / seconds) + 1)]
