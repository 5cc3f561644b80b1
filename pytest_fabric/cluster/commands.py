"""The user's own job as a measurement: its steps are matched across ranks, and the slowest counts."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any

from pytest_fabric.cluster.fleet import MAIN, Fleet, Member
from pytest_fabric.cluster.programs import Program
from pytest_fabric.cluster.sampling import StoppingRule
from pytest_fabric.cluster.trials import GRACE_SECONDS
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Series
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.judge.limits import Criterion
from pytest_fabric.node.protocol import Failure
from pytest_fabric.spec.measurements import WHOLE_GROUP

_POLL_SECONDS = 0.2

StepKey = tuple[int, int]
"""How often the numbering has started again, as it may with each epoch, and the step's number."""


class StepTable:
    """What each rank has printed. Ranks that print no step are left out."""

    def __init__(self, warmup: int) -> None:
        self._warmup = warmup
        self.by_rank: dict[Member, dict[StepKey, float]] = {}

    def add(self, member: Member, number: int | None, seconds: float) -> None:
        steps = self.by_rank.setdefault(member, {})
        epoch, last = next(reversed(steps), (0, -1))
        number = last + 1 if number is None else number
        key = (epoch + (number < last), number)
        steps[key] = max(seconds, steps.get(key, 0))

    def matched(self) -> list[StepKey]:
        """The steps after the warm-up that every printing rank has got past."""
        if not self.by_rank:
            return []
        reached = min(next(reversed(steps)) for steps in self.by_rank.values())
        keys = sorted({key for steps in self.by_rank.values() for key in steps if key <= reached})
        # By number, so that a log of every tenth step does not lose ten lines.
        return [key for place, key in enumerate(keys) if place >= self._warmup or key[1] - keys[0][1] >= self._warmup]

    def slowest(self, key: StepKey) -> float:
        return max(steps.get(key, 0) for steps in self.by_rank.values())

    @staticmethod
    def stride(keys: Sequence[StepKey]) -> int:
        """Above 1 where steps are missing, so that each line may be the mean of several."""
        gaps = [after[1] - before[1] for before, after in pairwise(keys) if before[0] == after[0]]
        return max(2, int(median(gaps))) if any(gap > 1 for gap in gaps) else 1


class CommandRun:
    def __init__(
        self, fleet: Fleet, recorder: Recorder, begun: records.Begun, criteria: Sequence[Criterion], timeout: float
    ) -> None:
        self._fleet, self._recorder, self._begun, self._criteria = fleet, recorder, begun, criteria
        self._timeout = timeout + (begun.measurement.soak or 0)
        members = [(node, rank) for node in begun.nodes for rank in range(begun.ranks)]
        self._program = Program(fleet, recorder.evidence, "job", members)
        self._table = StepTable(begun.measurement.warmup or 0)
        self._arrivals: dict[StepKey, float] = {}

    def run(self) -> None:
        measurement = self._begun.measurement
        self._fleet.stop_pool(MAIN, self._begun.nodes)  # The job gets all of the GPUs' memory.
        try:
            self._program.launch(measurement.command or "", measurement.pattern, measurement.format)
            self._record(*self._watch())
        except Failure as failure:
            self._recorder.add(records.Aborted(id=self._begun.id, **failure.to_message()))
        self._program.stop()

    def _watch(self) -> tuple[list[StepKey], int]:
        """The steps that count, and the look that they make."""
        measurement, series = self._begun.measurement, Series()
        rule = StoppingRule([series], self._criteria)
        start = last_step = self._fleet.clock
        while True:
            states = self._program.poll(_POLL_SECONDS)
            self._take(states)
            now, keys = self._fleet.clock, self._table.matched()[: measurement.steps]
            if keys and keys[-1] not in self._arrivals:
                last_step = now
                self._arrivals |= {key: now for key in keys if key not in self._arrivals}
            elif not keys and any(state["steps"] for state in states.values()):
                last_step = now
            # Anew each time: a rank that was slow to print its first step changes those before.
            look, series.seconds, series.window = rule.look, [], 0
            series.extend([self._table.slowest(key) for key in keys], self._table.stride(keys), look)
            has_soaked = bool(keys) and now - self._arrivals[keys[0]] >= (measurement.soak or 0)
            is_hopeless = series.repeats > 1 and all(each.limit.statistic != "mean" for each in self._criteria)
            if len(keys) == measurement.steps or (has_soaked and (is_hopeless or not rule.wanted())):
                return keys, look
            has_ended = all(state["status"] == 0 for state in states.values())
            if has_ended or now - start > self._timeout:
                self._check_progress(keys, states, 0 if has_ended else now - last_step)
                return keys, look

    def _take(self, states: dict[Member, Any]) -> None:
        for member, state in states.items():
            if state["status"]:
                ending = f"exited with status {state['status']}" if state["status"] > 0 else "was killed"
                raise self._program.failure("program", f"{self._program.name(member)} {ending}", states, member)
            if state["problem"]:
                raise Failure("program", state["problem"])
            for number, seconds in state["steps"]:
                self._table.add(member, number, seconds)

    def _check_progress(self, keys: Sequence[StepKey], states: dict[Member, Any], silence: float) -> None:
        if not self._table.by_rank:
            raise self._program.failure("program", "no line of the output matched the pattern", states)
        behind = min(self._table.by_rank, key=lambda member: next(reversed(self._table.by_rank[member])))
        usual = [self._table.slowest(key) for key in keys] or self._table.by_rank[behind].values()
        longest = max(usual) * self._table.stride(keys)
        if silence > max(min(GRACE_SECONDS, self._timeout / 2), 3 * longest):
            problem = f"{self._program.name(behind)} has printed no step for {silence:.0f} s"
            raise self._program.failure("program", problem, states, behind)
        if not keys:
            raise self._program.failure("program", "it printed no step after the warm-up", states)

    def _record(self, keys: Sequence[StepKey], look: int) -> None:
        number, stride = self._begun.id, self._table.stride(keys)
        by_arrival: dict[float, list[float]] = {}
        for key in keys:
            at = self._arrivals[key] - self._arrivals[keys[0]] if self._begun.measurement.soak else 0
            by_arrival.setdefault(at, []).append(self._table.slowest(key))
        for at, seconds in by_arrival.items():
            self._recorder.add(
                records.Samples(id=number, flow=WHOLE_GROUP, look=look, repeats=stride, seconds=seconds, at=at)
            )
        ranks = [
            records.RankTimes(node=node, rank=self._program.members.index((node, rank)), seconds=own)
            for (node, rank), steps in sorted(self._table.by_rank.items())
            if (own := [steps[key] for key in keys if key in steps])
        ]
        self._recorder.add(records.Profiled(id=number, ranks=ranks))
        self._recorder.add(records.Verified(id=number, flow=WHOLE_GROUP, samples=len(keys), faults=[]))
