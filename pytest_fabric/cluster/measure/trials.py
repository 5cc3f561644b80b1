"""A running trial: it builds the requests for its workers, and records their replies as evidence."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import Any

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.checks.devices import DeviceType
from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.cluster.fleet import WorkerCalls, call_of
from pytest_fabric.cluster.groups import Group
from pytest_fabric.cluster.measure.soaking import Soak, SoakWriter
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Series
from pytest_fabric.evidence.steps import Member
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import Failure

GRACE_SECONDS = 5
"""A worker counts as hung when its reply is this many seconds later than the check's timeout."""

Replies = Mapping[Member, Any]


def groups_for(
    measurement: Measurement, nodes: Sequence[str], ranks: int, rail: int | None, device: DeviceType
) -> list[Group]:
    """Returns the process groups that a trial on those nodes needs."""
    local = range(ranks) if rail is None else [rail]
    groups = measurement.probe_type.groups(measurement, local, device)
    return [tuple((node, rank) for node in nodes for rank in group) for group in groups]


class LiveTrial:
    def __init__(self, trial_start: records.TrialStart, timeout: float, recorder: Recorder, soak: float = 0) -> None:
        """`soak` is how long it will sample in addition to its timeout."""
        recorder.add(trial_start)
        self.start, self._timeout, self._recorder = trial_start, timeout, recorder
        self._trial = recorder.evidence.trials[trial_start.id]
        self.remaining = timeout + soak
        """The seconds left of its timeout. Waiting for a slower trial of the same wave does not count."""
        self.repeats = 1
        self.sample_seconds = 0.0
        """The wall time of one sample in the latest request."""
        self.prepare_seconds = 0.0
        self.flows: Sequence[str] = ()
        self._names: dict[Member, dict[str, str]] = {}
        self._writers: dict[str, SoakWriter] = {}
        self._unwritten: dict[str, list[float]] = {}
        """Outside a soak, each flow's samples since its last record. They are all for one look."""
        self._look = 1

    @property
    def is_aborted(self) -> bool:
        return self._trial.aborted is not None

    @property
    def series(self) -> list[Series]:
        return [self._trial.series(flow) for flow in self.flows]

    @property
    def rank_count(self) -> int:
        return len(self._names)

    @property
    def sample_count(self) -> int:
        """How many samples each flow of this round has, whether written or not."""
        writer = self._writers.get(self.flows[0])
        unwritten = writer.unwritten if writer else self._unwritten.get(self.flows[0], ())
        return self._trial.series(self.flows[0]).count + len(unwritten)

    @property
    def sampled_seconds(self) -> float:
        """The least time that the samples of a flow of this round add up to, whether written or not."""
        return min(self._trial.series(flow).window + self._unwritten_window(flow) for flow in self.flows)

    def _unwritten_window(self, flow: str) -> float:
        writer = self._writers.get(flow)
        return writer.unwritten_window if writer else self.repeats * sum(self._unwritten.get(flow, ()))

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten) or any(writer.unwritten for writer in self._writers.values())

    def start_soaking(self, soak: Soak, criteria: Sequence[Criterion], *, is_coupled: bool) -> None:
        """Makes this round's samples go through a `SoakWriter` for each flow."""
        may_reduce = self.start.measurement.has_independent_flows and not is_coupled
        self._writers = {
            flow: SoakWriter(self._recorder, self.start, flow, soak, criteria, may_reduce=may_reduce)
            for flow in self.flows
        }

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()
        unwritten, self._unwritten = self._unwritten, {}
        for flow, seconds in unwritten.items():
            self._recorder.add(
                records.Samples(id=self.start.id, flow=flow, look=self._look, repeats=self.repeats, seconds=seconds)
            )

    def abort(self, failure: Failure) -> None:
        self.flush()
        self._recorder.add(records.TrialAbort(id=self.start.id, **failure.to_message()))

    def abort_for_time(self) -> None:
        self.abort(Failure("time", f"the timeout of {self._timeout:g} s was spent"))

    def prepare_job(self, flows: Sequence[str]) -> WorkerCalls:
        """Starts a round of these flows, and returns the request that prepares the workers for it."""
        trial_start, measurement = self.start, self.start.measurement
        self.flows, self._names = flows, {}
        parsed = list(map(Flow.parse, flows))
        every_rank = range(trial_start.ranks) if trial_start.rail is None else [trial_start.rail]
        for name, flow in zip(flows, parsed, strict=True):
            for member in product(trial_start.nodes, every_rank if flow.rail is None else [flow.rail]):
                self._names.setdefault(member, {})[flow.direction] = name
        parameters = measurement.probe_type.parameters(measurement, parsed)
        return self.job("prepare", 0, probe=measurement.probe, **parameters)

    def job(self, method: str, expected_seconds: float, **arguments: Any) -> WorkerCalls:
        # A hang in a soak is noticed after the timeout, and not only when the soak would have ended.
        timeout = max(min(self.remaining, self._timeout), 3 * expected_seconds) + GRACE_SECONDS
        return WorkerCalls(dict.fromkeys(self._names, call_of(method, **arguments)), timeout)

    def _by_flow(self, replies: Replies) -> dict[str, list[Any]]:
        """Returns the ranks' replies for each flow, under the name that the flow has in the evidence."""
        by_flow: dict[str, list[Any]] = {flow: [] for flow in self.flows}
        for member, reply in replies.items():
            for name, value in reply.items():
                by_flow[self._names[member][name]].append(value)
        return by_flow

    def record_samples(self, replies: Replies, look: int, at: float) -> None:
        # nccl-tests averages a batch over the ranks. A single operation or step ends with its slowest rank.
        combine = fmean if self.start.measurement.timing == "batch" else max
        for flow, by_rank in self._by_flow(replies).items():
            is_valid = by_rank and all(0 <= seconds < math.inf for rank in by_rank for seconds in rank)
            seconds = [combine(ranks) for ranks in zip(*by_rank, strict=True)] if is_valid else []
            if not seconds or min(seconds) == 0:
                self.abort(Failure("timer", "the timer gave no positive, finite number"))
                return
            if self._writers:
                self._writers[flow].add(seconds, self.repeats, look, at)
            else:
                self._unwritten.setdefault(flow, []).extend(seconds)
                self._look = look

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
            samples = self._trial.series(flow).count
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
