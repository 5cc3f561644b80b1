"""The nodes of a live run, and the profile that their hardware calls for when the user names no thresholds."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.profiles import SMOKE, require_profile
from pytest_fabric.checks.rehearsal import rehearsed_thresholds, stand_in_for
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.cluster.admission import refuse_unsupported
from pytest_fabric.cluster.fleet import fault_of, survey
from pytest_fabric.cluster.launchers import Site
from pytest_fabric.cluster.launchers.switches import discover_switches
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.agents import Agents
from pytest_fabric.cluster.transport.rendezvous import Rendezvous
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.records import Joining, NodeFault, Survey, Switches


@dataclass
class Target:
    """The nodes that a live run measures. Their agents start on first use."""

    site: Site
    interfaces: list[str]
    given_switches: dict[str, tuple[str, ...]] | None
    stop: StopRequest
    while_starting: Callable[[], None] | None = None
    rendezvous: Rendezvous | None = None
    """In join mode, the connections to the other nodes."""
    _agents: Agents | None = None

    def agents(self, env: Mapping[str, str]) -> Agents:
        self._agents = self._agents or Agents(self.site, env, self.stop, self.while_starting, self.rendezvous)
        return self._agents

    def conditions(self, thresholds: Thresholds) -> Thresholds:
        """The thresholds with the ranks and the `env` that these nodes run with."""
        return rehearsed_thresholds(thresholds) if self.site.is_rehearsal else thresholds

    def to_measure(self, checks: Iterable[Check], device: str) -> list[Check]:
        """The checks themselves, or in a rehearsal their stand-ins."""
        if not self.site.is_rehearsal:
            return list(checks)
        return [stand_in_for(check, device, len(self.site.nodes)).check for check in checks]

    def joining(self) -> Joining | None:
        if self.rendezvous is None:
            return None
        return Joining(
            authenticated=self.rendezvous.is_authenticated, kubernetes_nodes=self.rendezvous.kubernetes_nodes
        )

    def switches(self) -> Switches | None:
        """Returns the switch map, or why Slurm gave none. Returns None with no map file and no Slurm to ask."""
        problems: list[str] = []
        paths = self.given_switches or discover_switches(self.site, os.environ, problems.append)
        return Switches(paths=paths, problem=next(iter(problems), None)) if paths or problems else None

    def close(self) -> None:
        if self._agents:
            self._agents.close()
            self._agents = None


def detect_profile(agents: Agents, nodes: Sequence[str]) -> tuple[str | None, str, list[Survey | NodeFault]]:
    """Returns the profile for the nodes' hardware, and the reason for the choice.

    Where there may be GPUs but none answers, the profile is None, and the third item has the records that show why.
    """
    answers = survey(agents, nodes)
    surveyed = {node: answer for node, answer in answers.items() if isinstance(answer, Inventory)}
    refuse_unsupported(surveyed)
    inventories = list(surveyed.values())
    names = [name for each in inventories for name in (*(gpu.name for gpu in each.gpus), *each.hidden_gpus)]
    if known := [name for name in names if name]:
        return require_profile(known), f"chosen for {known[0]}", []
    if inventories and not any(each.pci_gpus or each.lost_gpus or each.driver_installed for each in inventories):
        return SMOKE, "chosen because there is no GPU", []
    faults = [
        NodeFault(node=node, kind="gpu", message=answer.gpu_problem(1) or "")
        if isinstance(answer, Inventory)
        else fault_of(node, "survey", answer)
        for node, answer in answers.items()
    ]
    surveys = (Survey(node=node, inventory=inventory) for node, inventory in surveyed.items())
    return None, faults[0].message, [*surveys, *faults]
