"""The nodes of a live run, and the limits that their hardware calls for when the user names no thresholds."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.devices import CUDA
from pytest_fabric.checks.profiles import SMOKE
from pytest_fabric.checks.rehearsal import rehearsed_thresholds, stand_in_for
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.cluster.admission import refuse_unsupported
from pytest_fabric.cluster.fleet import fault_of, survey
from pytest_fabric.cluster.launchers import Site
from pytest_fabric.cluster.launchers.switches import Paths, SwitchMap, discover_switches
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.agents import Agents
from pytest_fabric.cluster.transport.rendezvous import Rendezvous
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.records import Joining, NodeFault, Survey, Switches
from pytest_fabric.judge.findings.pods import kubernetes_nodes
from pytest_fabric.judge.judged_run import NO_PROFILE, SelectedThresholds
from pytest_fabric.run.automatic.selection import WITHOUT_GPUS, for_cpu_nodes, for_gpu_nodes, gpu_names
from pytest_fabric.run.stored import choose_profile


@dataclass
class Target:
    """The nodes that a live run measures. Their agents start on first use."""

    site: Site
    interfaces: list[str]
    given_switches: Paths | None
    stop: StopRequest
    while_starting: Callable[[], None] | None = None
    rendezvous: Rendezvous | None = None
    """In join mode, the connections to the other nodes."""
    is_quick: bool = False
    """Whether the run is a pre-flight."""
    _map_of_kubernetes_nodes: SwitchMap | None = None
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

    def use_switch_map(self, switch_map: SwitchMap) -> None:
        """Raises InputError if the map names none of the nodes."""
        if self.rendezvous:
            self.given_switches = switch_map.paths(self.site.nodes, self.rendezvous.kubernetes_nodes)
        elif switch_map.is_of_kubernetes_nodes:
            self._map_of_kubernetes_nodes = switch_map  # Only the survey tells where each pod runs.
        else:
            self.given_switches = switch_map.paths(self.site.nodes)

    def switches(self, evidence: Evidence) -> Switches | None:
        """Returns the surveyed nodes' switches, or why Slurm gave none. Returns None if there is no source to ask."""
        if self._map_of_kubernetes_nodes and evidence.inventories:
            return Switches(paths=self._map_of_kubernetes_nodes.paths(self.site.nodes, kubernetes_nodes(evidence)))
        problems: list[str] = []
        paths = self.given_switches or discover_switches(self.site, os.environ, problems.append)
        if not paths and (reported := _reported_switches(evidence.inventories)):
            return Switches(paths=reported)
        return Switches(paths=paths, problem=next(iter(problems), None)) if paths or problems else None

    def close(self) -> None:
        if self._agents:
            self._agents.close()
            self._agents = None


def _reported_switches(inventories: Mapping[str, Inventory]) -> Paths:
    """Returns the switches in the nodes' own Slurm variables.

    Some starters copy one node's variables to all, which would put them all on one leaf. The result is then empty.
    """
    placed = {node: each for node, each in inventories.items() if each.slurm_switches}
    are_their_own = len({each.slurm_node for each in placed.values()}) == len(placed)
    return {node: tuple(each.slurm_switches) for node, each in placed.items()} if are_their_own else {}


def choose_by_hardware(target: Target) -> tuple[SelectedThresholds, list[Survey | NodeFault]]:
    """Surveys the nodes, and returns the limits that their hardware calls for.

    Where there may be GPUs but none answers, there are no limits, and the second item has the records that show why.
    """
    agents, nodes = target.agents({}), target.site.nodes
    answers = survey(agents, nodes)
    surveyed = {node: answer for node, answer in answers.items() if isinstance(answer, Inventory)}
    refuse_unsupported(surveyed)
    inventories = list(surveyed.values())
    if gpu_names(inventories):
        chosen = for_gpu_nodes(inventories, len(nodes))
        if target.site.is_rehearsal:
            return replace(chosen, notes=()), []  # Pretend nodes say nothing of what an acceptance needs.
        # The agents have started without these variables, and set them before they start any worker.
        agents.start_hints["env"] = chosen.thresholds.env
        return chosen, []
    if inventories and not any(each.pci_gpus or each.lost_gpus or each.driver_installed for each in inventories):
        if len(nodes) == 1 or target.site.is_rehearsal:
            return choose_profile(SMOKE, WITHOUT_GPUS), []
        return for_cpu_nodes(len(nodes), len(target.interfaces)), []
    faults = [
        NodeFault(node=node, kind="gpu", message=answer.gpu_problem(1) or "")
        if isinstance(answer, Inventory)
        else fault_of(node, "survey", answer)
        for node, answer in answers.items()
    ]
    surveys = (Survey(node=node, inventory=inventory) for node, inventory in surveyed.items())
    thresholds = Thresholds.model_validate({"device": CUDA.name})
    chosen = SelectedThresholds(thresholds, NO_PROFILE, thresholds.to_yaml().encode(), reason=faults[0].message)
    return chosen, [*surveys, *faults]
