"""Runs waves. A wave is a set of trials of one measurement that run at the same time on separate nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.checks.checks import NO_LIMIT, Limit
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.cluster.fleet import Fleet
from pytest_fabric.cluster.groups import Groups
from pytest_fabric.cluster.measure.commands import CommandRun
from pytest_fabric.cluster.measure.rounds import Pacing, Round
from pytest_fabric.cluster.measure.soaking import Soak
from pytest_fabric.cluster.measure.tools import ToolWave
from pytest_fabric.cluster.measure.trials import LiveTrial, groups_for
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder

_JOIN_SECONDS_PER_NODE = 0.5


@dataclass(frozen=True)
class Task:
    """A measurement to take, with the limits that decide when it has enough samples."""

    measurement: Measurement
    limits: Sequence[Limit]
    timeout: float
    soak: Soak
    least_seconds: float
    """The least time that each flow's samples must add up to, even if the limits are decided sooner."""
    both_ways: bool = False
    """Whether a cut's two directions run at once, although the measurement asks for one at a time."""


class Waves:
    """Runs the waves that the controller and the scans ask for. One instance serves a whole run.

    Each call of `run` goes through these steps:

    1. It drops the trials that have an unusable node, leaves the process groups that are in the wave's way, and
       restarts any workers that were stopped.
    2. It records the start of each trial. A stock tool or a user's job is then handed to `ToolWave` or `CommandRun`.
    3. Otherwise the ranks join their process groups, and a `Round` prepares, samples and verifies each round of flows.
    4. It retires the workers of every aborted trial, so that their nodes start the next wave afresh.

    A soak repeats its waves for as long as `passes` yields. `close` leaves the process groups that remain.
    """

    def __init__(self, fleet: Fleet, recorder: Recorder) -> None:
        self._fleet, self._recorder, self._evidence = fleet, recorder, recorder.evidence
        self._groups = Groups(fleet, self._evidence)
        self._numbers = count(1)

    def run(
        self,
        task: Task,
        places: Sequence[Sequence[str]],
        *,
        rail: int | None = None,
        purpose: records.Purpose = "first",
        repeats_wave: int | None = None,
        coupled: bool = False,
        first_look: int = 1,
    ) -> None:
        """Runs one trial on each list of nodes in `places`. A list that has an unusable node is skipped."""
        measurement, device = task.measurement, self._evidence.run.device_type
        places = [nodes for nodes in places if self._is_usable(nodes)]
        if not places:
            return
        ranks = len(self._evidence.ranks[places[0][0]]) - measurement.spare_gpus
        if ranks < 1:
            return
        is_program = measurement.probe_type.is_program or measurement.tool
        groups = {
            tuple(nodes): [] if is_program else groups_for(measurement, nodes, ranks, rail, device) for nodes in places
        }
        self._groups.make_way_for(group for each in groups.values() for group in each)
        if not is_program:
            self._fleet.start_workers(node for nodes in places for node in nodes)

        shared = {"measurement": measurement, "ranks": ranks, "rail": rail, "purpose": purpose}
        shared |= {"wave": next(self._numbers), "repeats_wave": repeats_wave, "both_ways": task.both_ways}
        soak_left = task.soak.left(self._fleet.clock) if measurement.soaks_continuously else 0
        trials = []
        for nodes in filter(self._is_usable, groups):
            trial_start = records.TrialStart.model_validate(
                {"id": len(self._evidence.trials) + 1, "nodes": nodes, **shared}
            )
            trials.append(LiveTrial(trial_start, task.timeout, self._recorder, soak_left))
        if not trials or measurement.obstacle(trials[0].start.group_size):
            return
        if measurement.tool:
            ToolWave(self._fleet, self._recorder, [trial.start for trial in trials], task.timeout).run()
            return
        criteria = [Criterion.of(limit, measurement, trials[0].start.group_size) for limit in task.limits]
        has_long_turns = measurement.scope_type.needs_two_nodes and measurement.timing == "each"
        turn = min(task.soak.shortest_turn, task.timeout / 4) if has_long_turns else 0
        if least_seconds := max(task.least_seconds, turn):
            criteria.append(Criterion(replace(NO_LIMIT, min_samples=1, min_duration=least_seconds)))
        if measurement.probe_type.is_program:
            CommandRun(self._fleet, self._recorder, trials[0].start, criteria, task.timeout).run()
            return
        join_timeout = max(device.join_seconds + _JOIN_SECONDS_PER_NODE * len(places[0]), task.timeout)
        for trial, failure in self._groups.join(
            {each: groups[each.start.nodes] for each in trials}, join_timeout
        ).items():
            trial.abort(failure)
        pacing = Pacing(criteria, coupled, task.soak, measurement.soaks_continuously)
        self._run_rounds(trials, pacing, first_look)
        for trial in trials:
            if trial.is_aborted:
                self._fleet.retire(trial.start.nodes)

    def passes(self, task: Task) -> Iterator[None]:
        """Yields once for each pass over the measurement. A soak repeats until its time is over or a trial breaks."""
        measurement = task.measurement
        while True:
            before = len(self._evidence.trials_of(measurement))
            yield
            trials = self._evidence.trials_of(measurement)[before:]
            all_finished = trials and all(trial.flows and not trial.aborted for trial in trials)
            is_over = self._evidence.soaked.get(measurement, 0) >= (measurement.soak or 0)
            has_faults = any(each.faults for one in trials for each in one.flows.values())
            if is_over or not all_finished or has_faults or measurement.probe_type.is_program:
                return

    def _run_rounds(self, trials: Sequence[LiveTrial], pacing: Pacing, first_look: int) -> None:
        rounds = trials[0].start.rounds
        for done, flows in enumerate(rounds):
            for trial in trials:
                if not trial.is_aborted and trial.remaining <= 0:
                    trial.abort_for_time()
            if running := [trial for trial in trials if not trial.is_aborted]:
                Round(self._fleet, pacing, len(rounds) - done).run(running, flows, first_look)

    def _is_usable(self, nodes: Sequence[str]) -> bool:
        return len(self._fleet.usable(nodes)) == len(nodes)

    def close(self) -> None:
        self._groups.leave_all()
