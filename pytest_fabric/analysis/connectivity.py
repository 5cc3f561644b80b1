"""Which nodes can connect to which, and which are one machine under several names."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from pytest_fabric.checks.devices import DEVICES
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory

Pair = tuple[str, str]


def ordered(a: str, b: str, evidence: Evidence) -> Pair:
    """Returns the two nodes in the order of the run's list of nodes."""
    places = evidence.places
    return (a, b) if places.get(a, -1) <= places.get(b, -1) else (b, a)


def unreachable_pairs(evidence: Evidence) -> dict[Pair, tuple[int, str]]:
    """Returns the pairs of usable nodes in which either cannot connect to the other, with the rail and the error."""

    def find() -> dict[Pair, tuple[int, str]]:
        unreachable: dict[Pair, tuple[int, str]] = {}
        for (node, rail), reached in evidence.reached.items():
            for other, problem in reached.problems.items():
                if evidence.node_faults.keys().isdisjoint((node, other)):
                    unreachable.setdefault(ordered(node, other, evidence), (rail, f"from {node} to {other}: {problem}"))
        return unreachable

    return evidence.derive("unreachable pairs", find)


def isolated_nodes(evidence: Evidence) -> dict[str, tuple[int, str]]:
    """Returns the nodes that are cut off from all others, with the rail and the error. If all are, it returns none."""
    tried = {node for node, _ in evidence.reached} - evidence.node_faults.keys()
    unreachable = unreachable_pairs(evidence)
    if len(unreachable) == len(tried) * (len(tried) - 1) // 2:
        return {}
    by_node = defaultdict(list)
    for pair, problem in unreachable.items():
        for node in pair:
            by_node[node].append(problem)
    return {node: problems[0] for node, problems in by_node.items() if len(problems) == len(tried) - 1}


def duplicates_among(inventories: Mapping[str, Inventory], device: str) -> dict[str, str]:
    """Maps each node that is the same machine as an earlier node to that node."""
    owners: dict[Hashable, str] = {}
    found = {}
    for node, inventory in inventories.items():
        first_owners = [owners.setdefault(key, node) for key in _identifiers(inventory, device)]
        if earlier := [owner for owner in first_owners if owner != node]:
            found[node] = earlier[0]
    return found


def _identifiers(inventory: Inventory, device: str) -> list[Hashable]:
    """Returns the values that would be equal for two names of one machine."""
    identifiers: list[Hashable] = [gpu.uuid for gpu in inventory.gpus] if DEVICES[device].is_gpu else []
    if inventory.boot_id:
        # Include the addresses, because virtual machines cloned from one snapshot share the rest.
        identifiers.append((inventory.boot_id, inventory.network_namespace, *sorted(inventory.addresses.values())))
    return identifiers
