"""The nodes of a run: surveyed once, their workers started when first needed and again after a failure."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_fabric.cluster.agents import Agents, Request
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import Failure, Message
from pytest_fabric.spec.schema import Thresholds

SURVEY_SECONDS = 60
START_SECONDS = 180
"""For importing torch from a cold network file system, and again for opening the devices."""

Member = tuple[str, int]
"""A node, and one of its local ranks."""


def survey(agents: Agents, nodes: Sequence[str]) -> dict[str, Inventory | Failure]:
    asked = agents.ask({node: Request({"op": "survey"}, SURVEY_SECONDS) for node in nodes})
    answers = {node: answer.value for node, answer in asked.items()}
    return {node: answer if isinstance(answer, Failure) else Inventory(**answer) for node, answer in answers.items()}


def call_of(method: str, **arguments: Any) -> Message:
    return {"method": method, "arguments": arguments}


class Fleet:
    def __init__(self, agents: Agents, thresholds: Thresholds, recorder: Recorder) -> None:
        self._agents, self._thresholds, self._recorder = agents, thresholds, recorder
        self._evidence = recorder.evidence
        self._running: set[str] = set()

    def survey(self) -> None:
        known = self._evidence.inventories.keys() | self._evidence.node_faults.keys()
        nodes = [node for node in self._evidence.run.nodes if node not in known]
        for node, answer in survey(self._agents, nodes).items():
            if isinstance(answer, Failure):
                self._record_fault(node, "survey", answer)
            else:
                self._recorder.add(records.Surveyed(node=node, inventory=answer))

    def start_workers(self, nodes: Sequence[str]) -> bool:
        """Whether all of those nodes now have working devices."""
        requests = {}
        for node in nodes:
            if node in self._running or node in self._evidence.node_faults:
                continue
            inventory = self._evidence.inventories[node]
            ranks = self._thresholds.ranks_on(len(inventory.gpus), len(self._evidence.run.nodes))
            if self._thresholds.device == "cuda" and (problem := inventory.gpu_problem(ranks)):
                self._recorder.add(records.NodeFault(node=node, kind="gpu", message=problem))
                continue
            gpus = [{"uuid": gpu.uuid, "cpus": gpu.cpus} for gpu in inventory.gpus]
            calls = [
                call_of("open_device", kind=self._thresholds.device, rank=rank, gpus=gpus) for rank in range(ranks)
            ]
            requests[node] = {"op": "start", "calls": list(enumerate(calls))}
        for node, (answer, _) in self._agents.ask({n: Request(r, START_SECONDS) for n, r in requests.items()}).items():
            if isinstance(answer, Failure):
                self._record_fault(node, "workers", answer)
            else:
                self._recorder.add(records.Started(node=node, ranks=answer))
                self._running.add(node)
        return self._running.issuperset(nodes)

    def retire_workers(self, nodes: Sequence[str]) -> None:
        """They will be replaced before the next use."""
        self._running.difference_update(nodes)

    def members(self, nodes: Sequence[str]) -> tuple[Member, ...]:
        return tuple((node, rank) for node in nodes for rank in range(len(self._evidence.ranks[node])))

    def call(self, calls: Mapping[Member, Message], timeout: float) -> list[Any]:
        """The results, in the calls' order. After a Failure the workers are gone, until they are started again."""
        requests: dict[str, Message] = {}
        for (node, rank), call in calls.items():
            requests.setdefault(node, {"op": "call", "calls": []})["calls"].append((rank, call))
        # Until the answers are in: workers that an exception left in mid-call must not be used again.
        self._running -= requests.keys()
        answers = {
            n: a.value for n, a in self._agents.ask({n: Request(r, timeout) for n, r in requests.items()}).items()
        }
        failures = {node: answer for node, answer in answers.items() if isinstance(answer, Failure)}
        for node, failure in failures.items():
            if failure.kind == "lost":
                self._record_fault(node, "lost", failure)
        if failures:
            raise next(iter(failures.values()))
        self._running |= requests.keys()
        results = {node: iter(answer) for node, answer in answers.items()}
        return [next(results[node]) for node, _ in calls]

    def _record_fault(self, node: str, stage: records.FaultKind, failure: Failure) -> None:
        kind: records.FaultKind = "lost" if failure.kind == "lost" else stage
        prefix = "the workers did not start: " if kind == "workers" else ""
        message = prefix + failure.message
        self._recorder.add(records.NodeFault(node=node, kind=kind, message=message, detail=failure.detail))
