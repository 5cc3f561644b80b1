"""Choosing a profile from the hardware, when the user names no thresholds."""

from collections.abc import Sequence

from pytest_fabric.cluster.admission import refuse_unsupported
from pytest_fabric.cluster.agents import Agents
from pytest_fabric.cluster.fleet import fault_of, survey
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.records import NodeFault, Surveyed
from pytest_fabric.spec.profiles import SMOKE, require_profile


def detect_profile(agents: Agents, nodes: Sequence[str]) -> tuple[str | None, str, list[Surveyed | NodeFault]]:
    """The profile, and why it was chosen. Where there may be GPUs but none answers, what was found instead."""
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
    surveys = (Surveyed(node=node, inventory=inventory) for node, inventory in surveyed.items())
    return None, faults[0].message, [*surveys, *faults]
