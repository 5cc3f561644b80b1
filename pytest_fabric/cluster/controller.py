"""Gathers the evidence that a check needs, when the check comes up, and only once."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pytest_fabric.analysis.connectivity import unreachable_pairs
from pytest_fabric.analysis.readings import nodes_of
from pytest_fabric.analysis.spread import floor_of
from pytest_fabric.checks.checks import (
    NO_LIMIT,
    Check,
    ConnectivityCheck,
    Limit,
    MeasuredCheck,
    NodeCountCheck,
    NodeWorksCheck,
    SpreadCheck,
    TimedCheck,
    needed_measurements,
)
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.checks.topology import OF_WORKERS, OVER_THE_RUN, UNDER_LOAD, key_of
from pytest_fabric.cluster.fleet import Fleet
from pytest_fabric.cluster.measure.connectivity import try_connections
from pytest_fabric.cluster.measure.contention import under_load
from pytest_fabric.cluster.measure.health import stress_gpus, survey_again
from pytest_fabric.cluster.measure.rounds import Soak
from pytest_fabric.cluster.measure.waves import Task, Waves
from pytest_fabric.cluster.scan.scan import Scan
from pytest_fabric.cluster.stopping import Stopped
from pytest_fabric.cluster.transport.agents import Agents
from pytest_fabric.evidence.storage import Recorder


class Controller:
    def __init__(self, agents: Agents, thresholds: Thresholds, selected: Sequence[Check], recorder: Recorder) -> None:
        self._agents, self._recorder, self._evidence = agents, recorder, recorder.evidence
        self._fleet = Fleet(agents, thresholds, recorder)
        self._waves = Waves(self._fleet, recorder)
        self._surveyed_at: float | None = None
        self._is_started = self._is_surveyed_again = False
        self._owes_strain = self._evidence.run.device_type.is_gpu and not UNDER_LOAD.isdisjoint(map(key_of, selected))
        self._pending: dict[Measurement, list[tuple[MeasuredCheck, Limit]]] = defaultdict(list)
        self.expect(selected)

    def expect(self, checks: Sequence[Check]) -> None:
        """Checks that `gather` will be asked for."""
        for measurement, wanting in needed_measurements(checks).items():
            self._pending[measurement] += wanting

    def gather(self, check: Check) -> None:
        """Raises Stopped if the run is asked to stop meanwhile."""
        if check.obstacle:
            return
        if self._surveyed_at is None:
            self._fleet.survey()
            self._surveyed_at = time.monotonic()
        key = key_of(check)
        if isinstance(check, NodeCountCheck | NodeWorksCheck | ConnectivityCheck) or key in OF_WORKERS:
            self._start()
        elif isinstance(check, MeasuredCheck):
            self._start()
            self._measure_pending([measurement for measurement, _ in check.needs()])
        elif key in UNDER_LOAD:
            self._strain()
        elif key in OVER_THE_RUN and not self._is_surveyed_again:
            # These tests come last, unless another plugin has shuffled them.
            self._measure_pending(list(self._pending))
            self._strain()
            self._is_surveyed_again = True
            survey_again(self._agents, self._recorder, self._surveyed_at)

    def _start(self) -> None:
        if not self._is_started:
            self._fleet.start_workers(self._evidence.run.nodes)
            try_connections(self._fleet, self._recorder)
            # Only now: another plugin's exception, such as pytest-timeout's, can end a test at any point.
            self._is_started = True

    def _strain(self) -> None:
        if self._owes_strain:
            self._start()
            self._owes_strain = False
            self._fleet.tidy_up()
            self._waves.close()
            stress_gpus(self._fleet, self._recorder)

    def _measure_pending(self, measurements: Sequence[Measurement]) -> None:
        for measurement in measurements:
            if wanting := self._pending.pop(measurement, None):
                self._start()
                self._fleet.tidy_up()
                under_load(self._fleet, self._recorder, measurement, partial(self._measure, measurement, wanting))

    def _measure(
        self, measurement: Measurement, wanting: Sequence[tuple[MeasuredCheck, Limit]], least_seconds: float
    ) -> None:
        evidence, checks = self._evidence, [check for check, _ in wanting]
        limits = list(dict.fromkeys(limit for _, limit in wanting if limit != NO_LIMIT)) or [NO_LIMIT]
        windows = [check.window for check in checks if isinstance(check, TimedCheck)]
        soak = Soak(measurement.soak, min(windows, default=measurement.soak)) if measurement.soak else Soak()
        task = Task(measurement, limits, max(check.timeout for check in checks), soak, least_seconds)

        def spreads() -> list[Limit]:
            own = [each for each in checks if isinstance(each, SpreadCheck) and each.measurement == measurement]
            return [floor for each in own if (floor := floor_of(each, evidence))]

        if measurement.scope_type.is_pair_scan:
            Scan(self._waves, task, self._recorder, spreads).scan_pairs()
        elif measurement.scope_type.is_cut:
            Scan(self._waves, task, self._recorder, spreads).scan_cuts()
        else:
            nodes = list(dict.fromkeys(node for check in checks for node in nodes_of(check, evidence)))
            for _ in self._waves.passes(task):
                self._measure_once(task, nodes)

    def _measure_once(self, task: Task, nodes: list[str]) -> None:
        evidence, measurement = self._evidence, task.measurement
        is_cut = any(set(nodes).issuperset(pair) for pair in unreachable_pairs(evidence))
        if measurement.scope_type.is_local:
            self._waves.run(task, [[node] for node in nodes])
        elif self._fleet.usable(nodes) == nodes and not is_cut:
            rails = range(len(evidence.ranks[nodes[0]]) - measurement.spare_gpus)
            for rail in rails if measurement.scope_type.is_per_rail else [None]:
                self._waves.run(task, [nodes], rail=rail)

    def close(self) -> None:
        with suppress(Stopped):
            self._waves.close()
