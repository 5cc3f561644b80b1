"""One trial while it runs: what to ask of which workers, and what to record of their answers."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pytest_fabric.checks.measurements import HOST, Measurement, RailFlow
from pytest_fabric.cluster.fleet import WorkerCalls, call_of
from pytest_fabric.cluster.groups import Group
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Series
from pytest_fabric.evidence.steps import Member
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import Failure

GRACE_SECONDS = 5
"""A worker has hung when it is this late past the check's timeout."""

Replies = Mapping[Member, Any]


def groups_for(
    measurement: Measurement, nodes: Sequence[str], ranks: int, rail: int | None, device: str
) -> list[Group]:
    if measurement.probe == "message":
        # A group for each rail, so that NCCL cannot relay a GPU's traffic through a neighbouring GPU to that one's NIC.
        # NCCL still chooses the NICs: it spreads the GPU over those nearest to it, so a rail need not be one NIC.
        return [tuple((node, each) for node in nodes) for each in range(ranks)]
    if measurement.probe == "command":
        return []
    if measurement.probe == "copy" and (device == "cuda" or measurement.between == HOST):
        return []
    return [tuple((node, rank) for node in nodes for rank in (range(ranks) if rail is None else [rail]))]


class LiveTrial:
    def __init__(self, trial_start: records.TrialStart, timeout: float, recorder: Recorder) -> None:
        recorder.add(trial_start)
        self.start, self._timeout, self._recorder = trial_start, timeout, recorder
        self._trial = recorder.evidence.trials[trial_start.id]
        self.remaining = timeout
        """Its own time only: waiting for a slower trial in the same wave is not held against it."""
        self.repeats = 1
        self.pace = 0.0
        """Wall seconds for one sample, as last seen."""
        self.preparing = 0.0
        self.flows: Sequence[str] = ()
        self._names: dict[Member, dict[str, str]] = {}

    @property
    def is_aborted(self) -> bool:
        return self._trial.aborted is not None

    @property
    def series(self) -> list[Series]:
        return [self._trial.series(flow) for flow in self.flows]

    def abort(self, failure: Failure) -> None:
        self._recorder.add(records.TrialAbort(id=self.start.id, **failure.to_message()))

    def abort_for_time(self) -> None:
        self.abort(Failure("time", f"the timeout of {self._timeout:g} s was spent"))

    def prepare_job(self, flows: Sequence[str]) -> WorkerCalls:
        """Begins a round."""
        trial_start, measurement = self.start, self.start.measurement
        self.flows, self._names = flows, {}
        if measurement.probe == "message":
            for flow in map(RailFlow.parse, flows):
                for node in trial_start.nodes:
                    self._names.setdefault((node, flow.rail), {})[flow.direction] = str(flow)
        else:
            ranks = range(trial_start.ranks) if trial_start.rail is None else [trial_start.rail]
            self._names = {(node, rank): {flow: flow for flow in flows} for node in trial_start.nodes for rank in ranks}
        parameters = _parameters(measurement, list(next(iter(self._names.values()))))
        if measurement.probe == "message":
            parameters["at_once"] = measurement.scope == "halves" or RailFlow.parse(flows[0]).together
        return self.job("prepare", 0, probe=measurement.probe, **parameters)

    def job(self, method: str, expected_seconds: float, **arguments: Any) -> WorkerCalls:
        timeout = max(self.remaining, 3 * expected_seconds) + GRACE_SECONDS
        return WorkerCalls(dict.fromkeys(self._names, call_of(method, **arguments)), timeout)

    def _by_flow(self, replies: Replies) -> dict[str, list[Any]]:
        """What the members said of each flow, under the flow's name in the evidence."""
        said: dict[str, list[Any]] = {flow: [] for flow in self.flows}
        for member, reply in replies.items():
            for name, value in reply.items():
                said[self._names[member][name]].append(value)
        return said

    def record_samples(self, replies: Replies, look: int, at: float) -> None:
        # nccl-tests averages a batch over the ranks. A single operation or step ends with its slowest rank.
        combine = fmean if self.start.measurement.timing == "batch" else max
        for flow, by_rank in self._by_flow(replies).items():
            is_sound = by_rank and all(0 <= seconds < math.inf for rank in by_rank for seconds in rank)
            seconds = [combine(ranks) for ranks in zip(*by_rank, strict=True)] if is_sound else []
            if not seconds or min(seconds) == 0:
                self.abort(Failure("timer", "the timer gave no positive, finite number"))
                return
            at = at if self.start.measurement.soak else 0
            self._recorder.add(
                records.Samples(id=self.start.id, flow=flow, look=look, repeats=self.repeats, seconds=seconds, at=at)
            )

    def record_profile(self, replies: Replies) -> None:
        ranks = [
            records.RankTimes(node=node, rank=rank, seconds=reply["compute"])
            for rank, ((node, _), reply) in enumerate(replies.items())
        ]
        self._recorder.add(
            records.JobProfile(id=self.start.id, tokens=next(iter(replies.values()))["tokens"], ranks=ranks)
        )

    def record_verified(self, replies: Replies) -> None:
        kind: Any = next((reply["fault_kind"] for reply in replies.values() if "fault_kind" in reply), "wrong_data")
        for flow, faults in self._by_flow({member: reply["faults"] for member, reply in replies.items()}).items():
            samples = len(self._trial.series(flow).seconds)
            self._recorder.add(
                records.FlowEnd(
                    id=self.start.id, flow=flow, samples=samples, faults=faults, fault_kind=kind if faults else None
                )
            )

    def record_channels(self, replies: Replies) -> None:
        for (node, rank), reply in replies.items():
            states = self._recorder.evidence.channel_states.get((self.start.measurement, node), {})
            channels = [records.NcclChannel(**written) for written in reply["channels"]]
            if channels and set(channels) != next(reversed(states.values()), {}).get(rank):
                self._recorder.add(records.Channels(id=self.start.id, node=node, rank=rank, channels=channels))


def _parameters(measurement: Measurement, flows: Sequence[str]) -> dict[str, Any]:
    if measurement.probe == "collective":
        return {"op": measurement.op, "size": measurement.size, "timing": measurement.timing}
    if measurement.probe == "training":
        return {"workload": measurement.workload, "model": dict(measurement.model or ()), "warmup": measurement.warmup}
    return {"flows": flows, "size": measurement.size, "at_once": measurement.at_once}
