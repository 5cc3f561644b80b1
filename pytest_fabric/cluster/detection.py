"""Choosing a profile from the hardware, when the user names no thresholds."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pytest_fabric.cluster.agents import Agents
from pytest_fabric.cluster.fleet import fault_of, survey
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.records import NodeFault
from pytest_fabric.judge.results import counted
from pytest_fabric.spec.profiles import SMOKE, require_profile


def detect_profile(agents: Agents, nodes: Sequence[str]) -> tuple[str | None, str, list[NodeFault]]:
    """The profile, and why it was chosen. Where there may be GPUs but none answers, each node's fault instead."""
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
    return None, faults[0].message, faults


def refuse_unsupported(inventories: Mapping[str, Inventory]) -> None:
    """Raises InputError for a node that has another maker's accelerators and no NVIDIA GPU. Not for `device: cpu`."""
    for node, each in inventories.items():
        has_nvidia = each.gpus or each.pci_gpus or each.hidden_gpus or each.lost_gpus or each.denied_gpus
        if each.other_accelerators and not has_nvidia:
            found = " and ".join(counted(count, name) for name, count in Counter(each.other_accelerators).items())
            raise InputError(
                f"{node} has {found} and no NVIDIA GPU. That hardware is not supported: pytest-fabric measures "
                "only NVIDIA GPUs. To test the CPUs and the TCP network alone, name a file with `device: cpu`, "
                "such as --fabric-thresholds=cpu-smoke."
            )
