"""Which of a run's nodes are one machine under several names. Traffic between them never touches a network."""

from collections.abc import Hashable, Mapping

from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.judge.results import Result, listing
from pytest_fabric.spec.checks import Check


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
    marks: list[Hashable] = [gpu.uuid for gpu in inventory.gpus] if device == "cuda" else []
    if inventory.boot_id:
        # With the addresses, because virtual machines cloned from one snapshot share the rest.
        marks.append((inventory.boot_id, inventory.network_namespace, *sorted(inventory.addresses.values())))
    return marks


def judge_separate_machines(check: Check, evidence: Evidence) -> Result | None:
    """None unless duplicates ran workers. Only a rehearsal lets them, so the run's first line must have been edited."""
    started = {node: inventory for node, inventory in evidence.inventories.items() if node in evidence.ranks}
    if evidence.run.rehearsal or not (found := duplicates_among(started, evidence.run.device)):
        return None
    twins = listing([f"{node} is the same machine as {first}" for node, first in found.items()])
    return Result(check, "error", f"not measured: {twins}, as in a rehearsal", "run these thresholds on the cluster.")
