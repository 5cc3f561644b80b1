"""Whether recorded evidence was taken under the conditions that the thresholds ask for."""

from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.results import counted
from pytest_fabric.spec.schema import Thresholds


def other_conditions(thresholds: Thresholds, evidence: Evidence, node: str) -> str | None:
    """How recorded evidence differs from the run that these thresholds ask for."""
    run = evidence.run
    if run.device != thresholds.device:
        return f"the evidence is from {run.device}, and the thresholds are for {thresholds.device}"
    inventory = evidence.inventories.get(node)
    recorded = (inventory.variables if inventory else {}) | run.env
    for name, value in thresholds.env.items():
        if recorded.get(name) != value:
            return f"the evidence was not taken with {name}={value}"
    wanted = thresholds.ranks_on(len(inventory.gpus) if inventory else 0, len(run.nodes), len(run.interfaces))
    if node in evidence.ranks and len(evidence.ranks[node]) != wanted:
        return f"the evidence is from {counted(len(evidence.ranks[node]), 'rank')}, and the thresholds ask for {wanted}"
    return None
