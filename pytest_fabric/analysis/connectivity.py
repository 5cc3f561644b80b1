"""Which nodes can connect to which, and which are one machine under several names."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from pytest_fabric.checks.devices import DEVICES
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory

Pair = tuple[str, str]


def ordered(a: str, b: str, evidence: Evidence) -> Pair:
    """In the order of the run's list of nodes."""
    places = evidence.places
    return (a, b) if places.get(a, -1) <= places.get(b, -1) else (b, a)


def unreachable_pairs(evidence: Evidence) -> dict[Pair, tuple[int, str]]:
    """Pairs of working nodes where either cannot connect to the other, with the rail and what happened."""

    def find() -> dict[Pair, tuple[int, str]]:
        cut: dict[Pair, tuple[int, str]] = {}
        for (node, rail), reached in evidence.reached.items():
            for other, problem in reached.problems.items():
                if evidence.node_faults.keys().isdisjoint((node, other)):
                    cut.setdefault(ordered(node, other, evidence), (rail, f"from {node} to {other}: {problem}"))
        return cut

    return evidence.derive("cut pairs", find)


def isolated_nodes(evidence: Evidence) -> dict[str, tuple[int, str]]:
    """Nodes that are cut off from all others, where some others can connect."""
    tried = {node for node, _ in evidence.reached} - evidence.node_faults.keys()
    cut = unreachable_pairs(evidence)
    if len(cut) == len(tried) * (len(tried) - 1) // 2:
        return {}
    by_node = defaultdict(list)
    for pair, problem in cut.items():
        for node in pair:
            by_node[node].append(problem)
    return {node: problems[0] for node, problems in by_node.items() if len(problems) == len(tried) - 1}


def duplicates_among(inventories: Mapping[str, Inventory], device: str) -> dict[str, str]:
    """For each node that is the same machine as an earlier one, that one's name."""
    owners: dict[Hashable, str] = {}
    found = {}
    for node, inventory in inventories.items():
        if twins := [owners[mark] for mark in _marks(inventory, device) if owners.setdefault(mark, node) != node]:
            found[node] = twins[0]
    return found


def _marks(inventory: Inventory, device: str) -> list[Hashable]:
    """What two names for one machine would share."""
    marks: list[Hashable] = [gpu.uuid for gpu in inventory.gpus] if DEVICES[device].is_gpu else []
    if inventory.boot_id:
        # With the addresses, because virtual machines cloned from one snapshot share the rest.
        marks.append((inventory.boot_id, inventory.network_namespace, *sorted(inventory.addresses.values())))
    return marks
