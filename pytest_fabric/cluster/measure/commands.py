"""The user's own job as a measurement: its steps are matched across ranks, and the slowest counts."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.analysis.stopping_rule import StoppingRule
from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.cluster.fleet import MAIN, Fleet
from pytest_fabric.cluster.measure.programs import Program
from pytest_fabric.cluster.measure.trials import GRACE_SECONDS
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Series
from pytest_fabric.evidence.steps import Member, StepKey, StepTable, stride_of
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import Failure

_POLL_SECONDS, _POLL_SECONDS_PER_STEP = 0.2, 2e-5


class CommandRun:
    def __init__(
        self,
        fleet: Fleet,
        recorder: Recorder,
        trial_start: records.TrialStart,
        criteria: Sequence[Criterion],
        timeout: float,
    ) -> None:
        self._fleet, self._recorder, self._begun, self._criteria = fleet, recorder, trial_start, criteria
        self._timeout = timeout + (trial_start.measurement.soak or 0)
        members = [(node, rank) for node in trial_start.nodes for rank in range(trial_start.ranks)]
        self._program = Program(fleet, recorder.evidence, "job", members)
        self._table = StepTable(trial_start.measurement.warmup or 0)
        self._arrivals: dict[StepKey, float] = {}

    def run(self) -> None:
        measurement = self._begun.measurement
        self._fleet.stop_pool(MAIN, self._begun.nodes)  # The job gets all of the GPUs' memory.
        try:
            self._program.launch(measurement.command or "", measurement.pattern, measurement.format)
            self._record(*self._watch())
        except Failure as failure:
            self._recorder.add(records.TrialAbort(id=self._begun.id, **failure.to_message()))
        self._program.stop()

    def _watch(self) -> tuple[list[StepKey], int]:
        """The steps that count, and the look that they make."""
        measurement, series = self._begun.measurement, Series()
        rule = StoppingRule([series], self._criteria)
        start = last_step = self._fleet.clock
        while True:
            # Less often in a long soak, where going over the steps takes a while.
            states = self._program.poll(_POLL_SECONDS + _POLL_SECONDS_PER_STEP * len(series.seconds))
            self._take(states)
            now, keys = self._fleet.clock, self._table.matched()[: measurement.steps]
            is_moving = keys[-1] not in self._arrivals if keys else any(state["steps"] for state in states.values())
            last_step = now if is_moving else last_step
            self._arrivals = dict.fromkeys(keys, now) | self._arrivals
            # Anew each time: a rank that was slow to print its first step changes those before.
            look, series.raw, series.window = rule.look, [], 0
            series.extend([self._table.slowest[key] for key in keys], stride_of(keys), look)
            has_soaked = bool(keys) and self._times(keys)[-1] >= (measurement.soak or 0)
            is_hopeless = series.repeats > 1 and all(each.limit.statistic != "mean" for each in self._criteria)
            if len(keys) == measurement.steps or (has_soaked and (is_hopeless or not rule.wanted())):
                return keys, look
            has_ended = all(state["status"] == 0 for state in states.values())
            if has_ended or now - start > self._timeout:
                self._check_progress(keys, states, 0 if has_ended else now - last_step)
                return keys, look

    def _times(self, keys: Sequence[StepKey]) -> list[float]:
        """When each step came in, from the first."""
        first = min(self._arrivals[key] for key in keys)
        return [self._arrivals[key] - first for key in keys]

    def _take(self, states: dict[Member, Any]) -> None:
        for member, state in states.items():
            if state["status"]:
                ending = f"exited with status {state['status']}" if state["status"] > 0 else "was killed"
                raise self._program.failure(f"{self._program.name(member)} {ending}", states, member)
            if state["problem"]:
                raise Failure("program", state["problem"])
            for number, seconds in state["steps"]:
                self._table.add(member, number, seconds)
            if state["status"] == 0:
                self._table.ended.add(member)

    def _check_progress(self, keys: Sequence[StepKey], states: dict[Member, Any], silence: float) -> None:
        if not self._table.by_rank:
            raise self._program.failure("no line of the output matched the pattern", states)
        behind = self._table.furthest_behind() or next(iter(self._table.by_rank))
        longest = max(self._table.slowest[key] for key in keys or self._table.slowest) * stride_of(keys)
        if silence > max(min(GRACE_SECONDS, self._timeout / 2), 3 * longest):
            problem = f"{self._program.name(behind)} has printed no step for {silence:.0f} s"
            raise self._program.failure(problem, states, behind)
        if not keys:
            raise self._program.failure("it printed no step after the warm-up", states)

    def _record(self, keys: Sequence[StepKey], look: int) -> None:
        number, stride = self._begun.id, stride_of(keys)
        by_arrival: dict[float, list[float]] = {}
        for key, at in zip(keys, accumulate(self._times(keys), max), strict=True):
            by_arrival.setdefault(at if self._begun.measurement.soak else 0, []).append(self._table.slowest[key])
        since = 0.0
        for at, seconds in by_arrival.items():
            record = records.Samples(id=number, flow=WHOLE_GROUP, look=look, repeats=stride, seconds=seconds, at=at)
            record.since, since = since if self._begun.measurement.soak else None, at
            self._recorder.add(record)
        ranks = [
            records.RankTimes(node=node, rank=self._program.members.index((node, rank)), seconds=own)
            for (node, rank), steps in sorted(self._table.by_rank.items())
            if (own := [steps[key] for key in keys if key in steps])
        ]
        self._recorder.add(records.JobProfile(id=number, ranks=ranks))
        self._recorder.add(records.FlowEnd(id=number, flow=WHOLE_GROUP, samples=len(keys), faults=[]))
