"""The findings about nodes that cannot be used: one for each node at fault, and one for each cause that they share."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from pytest_fabric.checks.checks import NodeCountCheck, NodeWorksCheck
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.records import FaultKind, NodeFault
from pytest_fabric.judge.contrast import NO_AGENT, excused_nodes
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
"""For the faults that count against a node. Any other makes a `node` finding."""


def unusable_node_findings(results: Sequence[Result], evidence: Evidence) -> Iterator[Finding]:
    unmet = [result for result in results if not result.met]
    following = defaultdict(list)
    for result in unmet:
        following[result.check.node if isinstance(result.check, NodeWorksCheck) else result.lost_node].append(
            result.check.id
        )
    count_check = [result.check.id for result in unmet if isinstance(result.check, NodeCountCheck)]

    def explained_by(faults: Sequence[NodeFault]) -> list[str]:
        is_absent = any(fault.kind in (*NO_AGENT, "duplicate") for fault in faults)
        own = (check for fault in faults for check in following[fault.node])
        return list(dict.fromkeys([*(count_check if is_absent else ()), *own]))

    working = next((node for node in evidence.run.nodes if node not in evidence.node_faults), None)
    excused, without_their_gpus = excused_nodes(evidence), _not_given_their_gpus(evidence)
    for fault in (fault for node, fault in evidence.node_faults.items() if node not in excused):
        hint, command = remedy_for(fault, evidence)
        if fault.kind == "isolated" and working:
            command = connection_command(working, fault.node, evidence, fault.rail)
        yield Finding(
            kind="environment" if fault.node in without_their_gpus else _FINDING_KINDS.get(fault.kind, "node"),
            nodes=[fault.node],
            rail=fault.rail,
            checks=explained_by([fault]),
            message=f"{fault.node} cannot be used: {fault.message}.",
            hint=hint,
            command=command,
        )
    for faults in _by_cause([evidence.node_faults[node] for node in evidence.run.nodes if node in excused]):
        yield replace(_without_blame(faults, evidence), checks=explained_by(faults))


def _by_cause(faults: Sequence[NodeFault]) -> list[list[NodeFault]]:
    """Agents that were lost for no known reason share the cause of any others that did not answer."""
    groups: dict[FaultKind, list[NodeFault]] = defaultdict(list)
    for fault in faults:
        groups[fault.kind].append(fault)
    if known := next((kind for kind in groups if kind in NO_AGENT - {"lost"}), None):
        groups[known] += groups.pop("lost", [])
    return list(groups.values())


def _without_blame(faults: Sequence[NodeFault], evidence: Evidence) -> Finding:
    example = faults[0]
    if len(faults) == 1:
        message = f"{example.node} could not be used, and nothing shows that it is at fault: {example.message}"
    else:
        is_all = len(faults) == len(evidence.run.nodes)
        subject = f"None of the {len(faults):,} nodes could" if is_all else f"{len(faults):,} nodes could not"
        message = f"{subject} be used, and nothing shows that they are at fault. On {example.node}, {example.message}"
    hint, command = remedy_for(example, evidence)
    nodes = [fault.node for fault in faults]
    return Finding(kind="environment", nodes=nodes, message=f"{message.rstrip('.')}.", hint=hint, command=command)


def _not_given_their_gpus(evidence: Evidence) -> set[str]:
    """The nodes whose GPUs were withheld from the job, or fail on every node alike. That singles out no node."""
    kinds = {node: fault.kind for node, fault in evidence.node_faults.items() if fault.kind in ("gpu", "device")}
    inventories = {node: evidence.inventories.get(node) for node in kinds}
    states = {(kinds[node], _state_of_gpus(inventory)) for node, inventory in inventories.items()}
    if len(kinds) > 1 and len(states) == 1 and not evidence.ranks:
        return set(kinds)
    return {node for node, each in inventories.items() if kinds[node] == "gpu" and each and has_withheld_gpus(each)}


def _state_of_gpus(inventory: Inventory | None) -> Hashable:
    if inventory is None:
        return None
    in_slices = tuple(gpu.mig for gpu in inventory.gpus)
    return in_slices, len(inventory.pci_gpus), len(inventory.lost_gpus), inventory.nvml_problem is None


def has_withheld_gpus(inventory: Inventory) -> bool:
    is_broken = inventory.nvml_problem or inventory.lost_gpus or any(gpu.mig for gpu in inventory.gpus)
    return not is_broken and bool(inventory.visibility_problem or inventory.hidden_gpus or inventory.denied_gpus)
