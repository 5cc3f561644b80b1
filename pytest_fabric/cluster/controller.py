"""Gathers the evidence that a check needs, when the check comes up, and only once."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from pytest_fabric.cluster.agents import Agents
from pytest_fabric.cluster.fleet import Fleet
from pytest_fabric.cluster.reaching import try_connections
from pytest_fabric.cluster.scanning import Scan
from pytest_fabric.cluster.stopping import Stopped
from pytest_fabric.cluster.waves import NO_LIMIT, Task, Waves
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.judge.connectivity import cut_pairs
from pytest_fabric.judge.spread import floor_of
from pytest_fabric.judge.timed import nodes_of
from pytest_fabric.spec.checks import CONNECTIVITY, Check, Limit, MeasuredCheck, SpreadCheck, TimedCheck
from pytest_fabric.spec.measurements import Measurement
from pytest_fabric.spec.schema import Thresholds


class Controller:
    def __init__(self, agents: Agents, thresholds: Thresholds, selected: Sequence[Check], recorder: Recorder) -> None:
        self._recorder, self._evidence = recorder, recorder.evidence
        self._fleet = Fleet(agents, thresholds, recorder)
        self._waves = Waves(self._fleet, recorder)
        self._is_surveyed = self._is_started = False
        self._pending: dict[Measurement, list[MeasuredCheck]] = defaultdict(list)
        for check in selected:
            if isinstance(check, MeasuredCheck) and not check.obstacle:
                self._pending[check.measurement].append(check)

    def gather(self, check: Check) -> None:
        """Raises Stopped if the run is asked to stop meanwhile."""
        if check.obstacle:
            return
        if not self._is_surveyed:
            self._fleet.survey()
            self._is_surveyed = True
        is_about_workers = check.test.startswith("test_node_") or check.name in (CONNECTIVITY, "identical_nodes")
        if (is_about_workers or isinstance(check, MeasuredCheck)) and not self._is_started:
            self._is_started = True
            self._fleet.start_workers(self._evidence.run.nodes)
            try_connections(self._fleet, self._recorder)
        if isinstance(check, MeasuredCheck) and (sharing := self._pending.pop(check.measurement, None)):
            self._measure(sharing)

    def _measure(self, checks: Sequence[MeasuredCheck]) -> None:
        evidence, measurement = self._evidence, checks[0].measurement
        limits = list(dict.fromkeys(check.limit for check in checks if isinstance(check, TimedCheck)))
        task = Task(measurement, limits or [NO_LIMIT], max(check.timeout for check in checks))

        def spreads() -> list[Limit]:
            return [floor for each in checks if isinstance(each, SpreadCheck) and (floor := floor_of(each, evidence))]

        nodes = list(dict.fromkeys(node for check in checks for node in nodes_of(check, evidence)))
        if measurement.scope == "node":
            self._waves.run(task, [[node] for node in nodes])
        elif measurement.scope == "pairs":
            Scan(self._waves, task, self._recorder, spreads).scan_pairs()
        elif measurement.scope == "halves":
            Scan(self._waves, task, self._recorder, spreads).scan_cuts()
        elif self._fleet.usable(nodes) == nodes and not any(
            set(nodes).issuperset(pair) for pair in cut_pairs(evidence)
        ):
            for rail in range(len(evidence.ranks[nodes[0]])) if measurement.scope == "rail" else [None]:
                self._waves.run(task, [nodes], rail=rail)

    def close(self) -> None:
        with suppress(Stopped):
            self._waves.close()
