"""One measurement on one group, round by round, written to the evidence as it goes."""

import math
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pytest_fabric.cluster.groups import Group
from pytest_fabric.cluster.sampling import sample_until_decided
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.judge.limits import Criterion
from pytest_fabric.node.protocol import Failure
from pytest_fabric.spec.checks import TimedCheck
from pytest_fabric.spec.measurements import HOST, Measurement

# What nvbandwidth and nccl-tests put in one sample. A slow path gets fewer, so that it fails and does not time out.
_REPEATS = {"copy": 16, "collective": 20}
_SAMPLE_SECONDS = 2.0
_REQUEST_SECONDS = 2.0
"""Samples are fetched about this often, which is all that a killed run loses."""
GRACE_SECONDS = 5
"""A worker has hung when it is this late past the check's timeout."""


def measure(group: Group, checks: Sequence[TimedCheck], recorder: Recorder, number: int) -> bool:
    """Serves all the checks, which share a measurement. Returns whether the group can be used again."""
    measurement, ranks = checks[0].measurement, len(group.members)
    recorder.add(records.Begun(id=number, measurement=measurement, ranks=ranks))
    if measurement.obstacle(ranks):
        return True
    timeout = max(check.timeout for check in checks)
    criteria = [Criterion.of(check.limit, measurement, ranks) for check in checks]
    rounds = measurement.rounds(ranks)
    try:
        if _needs_process_group(measurement, recorder.evidence.run.device):
            group.join(timeout)
        deadline = time.monotonic() + timeout
        for done, flows in enumerate(rounds):
            if done and time.monotonic() >= deadline:
                message = f"the timeout of {timeout:g} s was spent"
                recorder.add(records.Aborted(id=number, kind="time", message=message))
                break
            _Round(group, recorder, number, measurement, flows, deadline, len(rounds) - done).run(criteria)
    except Failure as failure:
        recorder.add(records.Aborted(id=number, **failure.to_message()))
        return False
    return True


def _needs_process_group(measurement: Measurement, device: str) -> bool:
    return measurement.probe != "copy" or (device == "cpu" and measurement.between != HOST)


def _parameters(measurement: Measurement, flows: Sequence[str]) -> dict[str, Any]:
    if measurement.probe == "copy":
        return {"flows": flows, "size": measurement.size}
    if measurement.probe == "collective":
        return {"op": measurement.op, "size": measurement.size, "timing": measurement.timing}
    return {"model": dict(measurement.model or ()), "warmup": measurement.warmup}


class _Round:
    def __init__(
        self,
        group: Group,
        recorder: Recorder,
        number: int,
        measurement: Measurement,
        flows: Sequence[str],
        deadline: float,
        rounds_left: int,
    ) -> None:
        self._group, self._recorder, self._number = group, recorder, number
        self._measurement, self._flows, self._deadline = measurement, flows, deadline
        # An undecided round samples on only within its share, so that it cannot starve those after it.
        self._share = (deadline - time.monotonic()) / rounds_left
        self._share_ends = time.monotonic() + self._share
        self._repeats = 1
        self._pace = 0.0
        """Wall seconds for one sample, as last seen."""
        self.series = [recorder.evidence.measured[measurement].series(flow) for flow in flows]

    def run(self, criteria: Sequence[Criterion]) -> None:
        start = time.monotonic()
        parameters = _parameters(self._measurement, self._flows)
        replies = self._call("prepare", 0, probe=self._measurement.probe, **parameters)
        preparing = time.monotonic() - start
        # With faults already found, another look at the data would add nothing, and a hang in it would hide them.
        if any(reply["faults"] for reply in replies):
            self._record_verified(replies)
            self._call("finish", preparing)
            return
        self._plan(max((reply["seconds"] or 0 for reply in replies), default=0) or preparing, criteria)
        sample_until_decided(self, criteria)
        self._record_verified(self._call("finish", preparing))

    def _plan(self, operation_seconds: float, criteria: Sequence[Criterion]) -> None:
        if self._measurement.timing == "batch":
            samples = 2 * max(criterion.first_look for criterion in criteria)
            fitting = min(_SAMPLE_SECONDS, self._share / samples) / operation_seconds
            self._repeats = max(1, int(min(fitting, _REPEATS[self._measurement.probe])))
        self._pace = operation_seconds * self._repeats

    def draw(self, wanted: int, look: int) -> bool:
        start, taken = time.monotonic(), len(self.series[0].seconds)
        remaining = (self._deadline if look == 1 else self._share_ends) - start
        if remaining <= 0 and taken:
            return False
        # The pace is a guess until a request has shown it, so requests grow by steps.
        count = max(1, int(min(wanted, 64 + 8 * taken, min(remaining, _REQUEST_SECONDS) / self._pace)))
        replies = self._call("sample", count * self._pace, count=count, repeats=self._repeats)
        self._pace = (time.monotonic() - start) / count
        # nccl-tests averages a batch over the ranks. A single operation or step ends with its slowest rank.
        combine = fmean if self._measurement.timing == "batch" else max
        for flow in self._flows:
            by_rank = [reply[flow] for reply in replies if flow in reply]
            if not by_rank or not all(0 <= seconds < math.inf for rank in by_rank for seconds in rank):
                raise Failure("exception", "the timer gave something that is not a time")
            seconds = [combine(ranks) for ranks in zip(*by_rank, strict=True)]
            self._recorder.add(
                records.Samples(id=self._number, flow=flow, look=look, repeats=self._repeats, seconds=seconds)
            )
            if min(seconds) == 0:
                return False
        return True

    def _call(self, method: str, expected_seconds: float, **arguments: Any) -> list[Any]:
        timeout = max(self._deadline - time.monotonic(), 3 * expected_seconds) + GRACE_SECONDS
        return self._group.call(method, timeout, **arguments)

    def _record_verified(self, replies: Sequence[Any]) -> None:
        for flow, series in zip(self._flows, self.series, strict=True):
            faults = [reply["faults"][flow] for reply in replies if flow in reply["faults"]]
            self._recorder.add(records.Verified(id=self._number, flow=flow, samples=len(series.seconds), faults=faults))
