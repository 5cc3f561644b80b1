"""The nodes of a run: surveyed once, their workers started when first needed and again after a failure."""

import secrets
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.cluster.admission import interfaces_of, refuse_unsupported, unfit_nodes
from pytest_fabric.cluster.transport.agents import Agents, Answer, Request
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.steps import Member
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import NO_AGENT, PING, Failure, Message
from pytest_fabric.text import listing

SURVEY_SECONDS = 60
_STOP_SECONDS = _PING_SECONDS = 10
_ROLL_CALL_DELAY, _ROLL_CALL_SECONDS = 2, 30
"""Agents wait before they answer, because a launcher that fails does not drop all its connections in one instant."""
START_SECONDS = 180
"""For importing torch from a cold network file system, and again for opening the devices."""

MAIN = "main"
"""The pool of the workers that measure."""

Key = TypeVar("Key", bound=Hashable)

# When one node fails, the others in its job fail too. The cause is any other kind, or else the first in this list.
_CONSEQUENCES = ("crash", "exception", "hang", "stopped")
_MOST_WARNINGS = 20


class WorkerCalls(NamedTuple):
    """Calls to workers that succeed or fail together."""

    calls: Mapping[Member, Message]
    timeout: float


def survey(agents: Agents, nodes: Sequence[str]) -> dict[str, Inventory | Failure]:
    answers = agents.ask({node: Request({"op": "survey"}, SURVEY_SECONDS) for node in nodes})
    return {node: found if isinstance(found, Failure) else Inventory(**found) for node, (found, _) in answers.items()}


def fault_of(node: str, stage: records.FaultKind, failure: Failure) -> records.NodeFault:
    """A failure that does not say why the node cannot be used, such as a crash, gets the stage as its kind."""
    kind: str = failure.kind if failure.kind in get_args(records.FaultKind) else stage
    # In the evidence, `gpu` is for what the survey shows. The only native code that the survey runs is the driver's.
    if kind == "gpu" or (stage == "survey" and failure.kind in ("crash", "hang")):
        kind = "device"
    is_of_workers = stage == "workers" and kind not in (*NO_AGENT, "busy")
    message = f"the workers did not start: {failure.message}" if is_of_workers else failure.message
    return records.NodeFault.model_validate({"node": node, "kind": kind, "message": message, "detail": failure.detail})


def _cause_of(failures: Mapping[str, Failure], *, names_nodes: bool) -> Failure:
    """The one failure that explains those of a job's nodes, with NCCL's last warnings from all of them."""
    ranking = {kind: place for place, kind in enumerate(_CONSEQUENCES)}
    cause = min(failures.values(), key=lambda failure: ranking.get(failure.kind, -1))
    message = cause.message
    if names_nodes:
        message = f"on {listing([node for node, each in failures.items() if each.message == message])}, {message}"
    warned = {node: failure.warnings for node, failure in failures.items() if failure.warnings}
    if node := next(iter(warned), None):
        message += f". NCCL's last warning on {node} was: {warned[node][-1]}"
    lines = [f"{node}: NCCL WARN {line}" for node in warned for line in warned[node]]
    return Failure(cause.kind, message, "\n".join([cause.detail, *lines[:_MOST_WARNINGS]]).strip())


def call_of(method: str, **arguments: Any) -> Message:
    return {"method": method, "arguments": arguments}


class Fleet:
    def __init__(self, agents: Agents, thresholds: Thresholds, recorder: Recorder) -> None:
        self._agents, self._thresholds, self._recorder = agents, thresholds, recorder
        self._evidence = recorder.evidence
        self._admitted = False
        self._run_id = secrets.token_hex(8)
        self._in_use: dict[str, set[str]] = {}
        """By pool, the nodes on which it may have workers."""
        self.clock = 0.0
        """Seconds spent waiting for workers, which is nearly all of a run."""
        self.running: set[str] = set()
        """The nodes whose workers are up and idle. Any other's are replaced before their next use."""

    def survey(self) -> None:
        """Raises InputError, and records nothing, if the nodes' accelerators are not supported."""
        known = self._evidence.inventories.keys() | self._evidence.node_faults.keys()
        answers = survey(self._agents, [node for node in self._evidence.run.nodes if node not in known])
        if self._evidence.run.device_type.is_gpu:
            refuse_unsupported({node: found for node, found in answers.items() if isinstance(found, Inventory)})
        for node, answer in answers.items():
            if isinstance(answer, Failure):
                self.record_fault(node, "survey", answer)
            else:
                self._recorder.add(records.Survey(node=node, inventory=answer))

    def usable(self, nodes: Iterable[str]) -> list[str]:
        return [node for node in nodes if node not in self._evidence.node_faults]

    def start_workers(self, nodes: Iterable[str]) -> None:
        if not self._admitted:
            for fault in unfit_nodes(self._thresholds, self._evidence):
                self._recorder.add(fault)
            self._admitted = True
        starting = {node: self._interfaces(node) for node in self.usable(nodes) if node not in self.running}
        requests = {node: Request(self._start_message(node, len(starting[node])), START_SECONDS) for node in starting}
        self._in_use.setdefault(MAIN, set()).update(requests)
        for node, (answer, _) in self._ask(requests).items():
            if isinstance(answer, Failure):
                self.record_fault(node, "workers", _cause_of({node: answer}, names_nodes=False))
            else:
                ranks = [
                    records.Rank(**rank, interface=name) for rank, name in zip(answer, starting[node], strict=True)
                ]
                self._recorder.add(records.WorkersStart(node=node, ranks=ranks))
                self.running.add(node)
        self._give_way_to_another_run(requests)

    def _give_way_to_another_run(self, started: Iterable[str]) -> None:
        """The other run's traffic shares the network with every node of this one, so nothing is measured on any."""
        faults = (self._evidence.node_faults.get(node) for node in started)
        if busy := next((fault for fault in faults if fault and fault.kind == "busy"), None):
            for node in self.usable(self._evidence.run.nodes):
                self.record_fault(node, "busy", Failure("busy", f"another run of pytest-fabric is using {busy.node}"))

    def tidy_up(self) -> None:
        """Before a measurement: ends the workers that an interrupted one left busy, and finds those that have died."""
        for pool, nodes in list(self._in_use.items()):
            if stray := nodes - self.running if pool == MAIN else set(nodes):
                self.stop_pool(pool, stray)
        ranks = {node: range(len(self._evidence.ranks[node])) for node in self.usable(sorted(self.running))}
        self.call(
            {node: WorkerCalls({(node, rank): call_of(PING) for rank in ranks[node]}, _PING_SECONDS) for node in ranks}
        )

    def _interfaces(self, node: str) -> list[str | None]:
        """For each rank."""
        inventory, run = self._evidence.inventories[node], self._evidence.run
        ranks = self._thresholds.ranks_on(len(inventory.gpus), len(run.nodes), len(run.interfaces))
        names = interfaces_of(inventory, run)
        return [names[rank % len(names)] if names else None for rank in range(ranks)]

    def _start_message(self, node: str, ranks: int) -> Message:
        calls = [(rank, self.opening_call((node, rank))) for rank in range(ranks)]
        return {"op": "start", "calls": calls, "claims": self._claims(node, ranks), "run": self._run_id}

    def _claims(self, node: str, ranks: int) -> list[str]:
        """What no other run may use on that node meanwhile."""
        run = self._evidence.run
        network = ["network"] if len(run.nodes) > 1 and not run.rehearsal else []
        if run.device_type.is_gpu:
            return network + [gpu.uuid for gpu in self._evidence.inventories[node].gpus[:ranks] if gpu.uuid]
        if run.launcher == "local" or run.rehearsal:
            # Unrelated projects share a workstation or a CI runner, as all of its other programs do.
            return [f"cpu, for the project in {Path.cwd()}"]
        return [*network, "cpu"]

    def opening_call(self, member: Member) -> Message:
        gpus = [{"uuid": gpu.uuid, "cpus": gpu.cpus} for gpu in self._evidence.inventories[member[0]].gpus]
        env = self.interface_variables(member)
        return call_of("open_device", kind=self._evidence.run.device, rank=member[1], gpus=gpus, env=env)

    def interface_variables(self, member: Member) -> dict[str, str]:
        """gloo would go by the host name, which often resolves to loopback. NCCL is left to itself unless told."""
        run, interface = self._evidence.run, self._interfaces(member[0])[member[1]]
        if interface is None:
            return {}
        nccl = {"NCCL_SOCKET_IFNAME": f"={interface}"} if run.device_type.uses_nccl and run.interfaces else {}
        return {"GLOO_SOCKET_IFNAME": interface, **nccl}

    def call_pool(self, pool: str, job: WorkerCalls, *, start: str | None = None) -> dict[Member, Any]:
        """One job in another pool, on fresh workers of that kind if `start` names one. Raises Failure."""
        value = self.call({pool: job}, {"op": "start" if start else "call", "pool": pool, "kind": start})[pool].value
        if isinstance(value, Failure):
            raise value
        results: dict[Member, Any] = value
        return results

    def retire(self, nodes: Iterable[str]) -> None:
        """Their workers may be stuck, so they are replaced before their next use."""
        self.running.difference_update(nodes)

    def stop_pool(self, pool: str, nodes: Iterable[str]) -> None:
        requests = {node: Request({"op": "stop", "pool": pool}, _STOP_SECONDS) for node in self.usable(nodes)}
        if pool == MAIN:
            self.running.difference_update(requests)
        self._ask(requests)
        self._in_use.get(pool, set()).difference_update(requests)

    def call(self, jobs: Mapping[Key, WorkerCalls], header: Message | None = None) -> dict[Key, Answer]:
        """Runs jobs on separate nodes at once. Each gives its results by member, or a Failure."""
        requests: dict[str, Request] = {}
        teams: dict[Key, dict[str, None]] = {key: {} for key in jobs}
        for team, (key, job) in enumerate(jobs.items()):
            for (node, rank), call in job.calls.items():
                request = requests.setdefault(
                    node, Request({"op": "call", **(header or {}), "calls": []}, job.timeout, team)
                )
                request.message["calls"].append((rank, call))
                teams[key][node] = None
        # Until the answers are in: workers that an exception left in mid-call must not be used again.
        running = set() if header else self.running
        running.difference_update(requests)
        self._in_use.setdefault(header["pool"] if header else MAIN, set()).update(requests)
        answers = self._ask(requests)
        self.clock += max((answer.seconds for answer in answers.values()), default=0)
        outcomes = {}
        for key, nodes in teams.items():
            seconds = max(answers[node].seconds for node in nodes)
            if failures := {node: value for node in nodes if isinstance(value := answers[node].value, Failure)}:
                outcomes[key] = Answer(_cause_of(failures, names_nodes=len(nodes) > 1), seconds)
            else:
                running.update(nodes)
                results = {node: iter(answers[node].value) for node in nodes}
                outcomes[key] = Answer({member: next(results[member[0]]) for member in jobs[key].calls}, seconds)
        return outcomes

    def _ask(self, requests: Mapping[str, Request]) -> dict[str, Answer]:
        """Records each agent that is gone, but first asks all the others whether they are still there.

        Whether a lost node is to blame depends on the others, and those that are idle would not be seen to be lost.
        """
        answers = self._agents.ask(requests)
        lost = newly_lost = self._losses_in(answers)
        while newly_lost:
            others = [node for node in self.usable(self._evidence.run.nodes) if node not in lost]
            roll_call = Request({"op": PING, "seconds": _ROLL_CALL_DELAY}, _ROLL_CALL_SECONDS)
            newly_lost = self._losses_in(self._agents.ask(dict.fromkeys(others, roll_call)))
            lost = lost | newly_lost
        for node, failure in lost.items():
            self.record_fault(node, "lost", failure)
        return answers

    def _losses_in(self, answers: Mapping[str, Answer]) -> dict[str, Failure]:
        return {
            node: value
            for node, (value, _) in answers.items()
            if isinstance(value, Failure) and value.kind in NO_AGENT and node not in self._evidence.node_faults
        }

    def record_fault(self, node: str, stage: records.FaultKind, failure: Failure) -> None:
        if node not in self._evidence.node_faults:
            self._recorder.add(fault_of(node, stage, failure))
