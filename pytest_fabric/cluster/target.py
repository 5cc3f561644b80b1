"""The nodes of a live run, whose agents are started only when something is asked of them."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from pytest_fabric.cluster.agents import Agents
from pytest_fabric.cluster.launchers import Site
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.switches import discover_switches
from pytest_fabric.evidence.records import Switches
from pytest_fabric.spec.checks import Check
from pytest_fabric.spec.rehearsal import rehearsed_thresholds, stand_in_for
from pytest_fabric.spec.schema import Thresholds


@dataclass
class Target:
    site: Site
    interfaces: list[str]
    given_switches: dict[str, tuple[str, ...]] | None
    stop: StopRequest
    while_starting: Callable[[], None] | None = None
    _agents: Agents | None = None

    def agents(self, env: Mapping[str, str]) -> Agents:
        self._agents = self._agents or Agents(self.site, env, self.stop, self.while_starting)
        return self._agents

    def conditions(self, thresholds: Thresholds) -> Thresholds:
        """The thresholds with the ranks and the `env` that these nodes run with."""
        return rehearsed_thresholds(thresholds) if self.site.is_rehearsal else thresholds

    def to_measure(self, checks: Iterable[Check], device: str) -> list[Check]:
        """The checks themselves, or in a rehearsal their stand-ins."""
        if not self.site.is_rehearsal:
            return list(checks)
        return [stand_in_for(check, device, len(self.site.nodes)).check for check in checks]

    def switches(self) -> Switches | None:
        """The map, or why Slurm gave none. None where there was nothing to ask."""
        problems: list[str] = []
        paths = self.given_switches or discover_switches(self.site, os.environ, problems.append)
        return Switches(paths=paths, problem=next(iter(problems), None)) if paths or problems else None

    def close(self) -> None:
        if self._agents:
            self._agents.close()
            self._agents = None
