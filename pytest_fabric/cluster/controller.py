"""Gathers the evidence that a check needs, when the check comes up, and only once."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from pytest_fabric.cluster.agents import Agents
from pytest_fabric.cluster.fleet import Fleet
from pytest_fabric.cluster.groups import Group
from pytest_fabric.cluster.measuring import measure
from pytest_fabric.cluster.stopping import Stopped
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import Failure
from pytest_fabric.spec.checks import NODES, Check, TimedCheck
from pytest_fabric.spec.measurements import Measurement
from pytest_fabric.spec.schema import Thresholds


class Controller:
    def __init__(self, agents: Agents, thresholds: Thresholds, selected: Sequence[Check], recorder: Recorder) -> None:
        self._agents, self._recorder = agents, recorder
        self._fleet = Fleet(agents, thresholds, recorder)
        self._group: Group | None = None
        self._pending: dict[Measurement, list[TimedCheck]] = defaultdict(list)
        for check in selected:
            if isinstance(check, TimedCheck) and not check.obstacle:
                self._pending[check.measurement].append(check)

    def gather(self, check: Check) -> None:
        """Raises Stopped if the run is asked to stop meanwhile."""
        self._fleet.survey()
        if check.name == NODES and check.family == "topology" and check.node:
            self._fleet.start_workers([check.node])
        if not isinstance(check, TimedCheck) or check.obstacle:
            return
        sharing = self._pending.pop(check.measurement, None)
        if sharing and self._fleet.start_workers(check.measurement.nodes):
            group = self._group or Group(self._fleet, self._fleet.members(check.measurement.nodes))
            self._group = None
            if measure(group, sharing, self._recorder, number=len(self._recorder.evidence.measured) + 1):
                self._group = group
            else:
                self._fleet.retire_workers(check.measurement.nodes)

    def close(self) -> None:
        try:
            # Everything has been measured by now, so trouble in leaving changes no result.
            with suppress(Failure, Stopped):
                if self._group:
                    self._group.leave()
        finally:
            self._agents.close()
