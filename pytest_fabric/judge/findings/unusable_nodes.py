"""Findings about nodes that cannot be used: one for each node at fault, and one for each cause that blames none."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from pytest_fabric.checks.checks import NodeCountCheck, NodeWorksCheck
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.records import FaultKind, NodeFault
from pytest_fabric.judge.contrast import NO_AGENT, blameless_nodes
from pytest_fabric.judge.findings.commands import connection_command
from pytest_fabric.judge.findings.finding import Finding, Kind
from pytest_fabric.judge.findings.remedies import remedy_for
from pytest_fabric.judge.results import Result

_FINDING_KINDS: dict[FaultKind, Kind] = {
    "lost": "unmeasured",
    "isolated": "unmeasured",
    "surplus": "environment",
    "duplicate": "environment",
    "interface": "environment",
}
"""The kind of finding for a fault that is the node's own. Any fault not listed makes a `node` finding."""


def unusable_node_findings(results: Sequence[Result], evidence: Evidence) -> Iterator[Finding]:
    unmet = [result for result in results if not result.met]
    checks_by_node = defaultdict(list)
    for result in unmet:
        node = result.check.node if isinstance(result.check, NodeWorksCheck) else result.lost_node
        checks_by_node[node].append(result.check.id)
    count_check = [result.check.id for result in unmet if isinstance(result.check, NodeCountCheck)]

    def explained_by(faults: Sequence[NodeFault]) -> list[str]:
        is_absent = any(fault.kind in (*NO_AGENT, "duplicate") for fault in faults)
        own = (check for fault in faults for check in checks_by_node[fault.node])
        return list(dict.fromkeys([*(count_check if is_absent else ()), *own]))

    working = next((node for node in evidence.run.nodes if node not in evidence.node_faults), None)
    blameless, without_their_gpus = blameless_nodes(evidence), _not_given_their_gpus(evidence)
    for fault in (fault for node, fault in evidence.node_faults.items() if node not in blameless):
        hint, command = remedy_for(fault, evidence)
        if fault.kind == "isolated" and working:
            command = connection_command(working, fault.node, evidence, fault.rail)
        yield Finding(
            kind="environment" if fault.node in without_their_gpus else _FINDING_KINDS.get(fault.kind, "node"),
            nodes=[fault.node],
            rail=fault.rail,
            checks=explained_by([fault]),
            message=f"{fault.node} {_what_happened(fault, evidence)}: {fault.message.rstrip('.')}.",
            hint=hint,
            command=command,
        )
    for faults in _by_cause([evidence.node_faults[node] for node in evidence.run.nodes if node in blameless]):
        yield replace(_without_blame(faults, evidence), checks=explained_by(faults))


def _what_happened(fault: NodeFault, evidence: Evidence) -> str:
    if fault.kind != "lost":
        return "cannot be used"
    return "was lost during the run" if fault.node in evidence.inventories else "could not be reached"


def _by_cause(faults: Sequence[NodeFault]) -> list[list[NodeFault]]:
    """Groups faults by kind. Agents lost for no known reason join any group that has a known launcher failure."""
    groups: dict[FaultKind, list[NodeFault]] = defaultdict(list)
    for fault in faults:
        groups[fault.kind].append(fault)
    if known := next((kind for kind in groups if kind in NO_AGENT - {"lost"}), None):
        groups[known] += groups.pop("lost", [])
    return list(groups.values())


def _without_blame(faults: Sequence[NodeFault], evidence: Evidence) -> Finding:
    example = faults[0]
    cause = example.message.rstrip(".")
    if len(faults) == 1:
        message = f"{example.node} could not be used: {cause}. Nothing shows that the node is at fault."
    else:
        is_all = len(faults) == len(evidence.run.nodes)
        subject = f"None of the {len(faults):,} nodes could" if is_all else f"{len(faults):,} nodes could not"
        message = f"{subject} be used: on {example.node}, {cause}. Nothing shows that the nodes are at fault."
    hint, command = remedy_for(example, evidence)
    nodes = [fault.node for fault in faults]
    return Finding(kind="environment", nodes=nodes, message=message, hint=hint, command=command)


def _not_given_their_gpus(evidence: Evidence) -> set[str]:
    """Returns the nodes whose GPUs were withheld from the job, or that all fail in the same way.

    None of them is blamed.
    """
    kinds = {node: fault.kind for node, fault in evidence.node_faults.items() if fault.kind in ("gpu", "device")}
    inventories = {node: evidence.inventories.get(node) for node in kinds}
    states = {(kinds[node], _state_of_gpus(inventory)) for node, inventory in inventories.items()}
    if len(kinds) > 1 and len(states) == 1 and not evidence.ranks:
        return set(kinds)
    return {node for node, each in inventories.items() if kinds[node] == "gpu" and each and has_withheld_gpus(each)}


def _state_of_gpus(inventory: Inventory | None) -> Hashable:
    if inventory is None:
        return None
    mig_modes = tuple(gpu.mig for gpu in inventory.gpus)
    return mig_modes, len(inventory.pci_gpus), len(inventory.lost_gpus), inventory.nvml_problem is None


def has_withheld_gpus(inventory: Inventory) -> bool:
    """Whether the node's GPUs are healthy, but some are hidden from the job or denied to it."""
    is_broken = inventory.nvml_problem or inventory.lost_gpus or any(gpu.mig for gpu in inventory.gpus)
    return not is_broken and bool(inventory.visibility_problem or inventory.hidden_gpus or inventory.denied_gpus)
