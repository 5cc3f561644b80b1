"""Decides from the survey which nodes cannot take part, and through which interfaces the others meet."""

from collections import Counter
from collections.abc import Iterator, Mapping

from pytest_fabric.analysis.connectivity import duplicates_among
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.records import NodeFault, RunStart
from pytest_fabric.text import counted


def _is_one_machine(run: RunStart) -> bool:
    return len(run.nodes) == 1 or run.rehearsal


def interfaces_of(inventory: Inventory, run: RunStart) -> list[str]:
    """Returns the interfaces through which the node's ranks meet those of other nodes.

    gloo has one for each rail. NCCL has just one, for its bootstrap. A run on a single machine needs none.
    """
    if _is_one_machine(run):
        return []
    present, device = inventory.addresses, run.device_type
    if run.interfaces:
        return [name for name in run.interfaces if name in present][:1] if device.uses_nccl else run.interfaces
    setting = inventory.variables.get(device.interface_variable, "")
    words = tuple(filter(None, setting.lstrip("^=").split(",")))
    if words and not device.uses_nccl:
        return [words[0]]

    def is_allowed(name: str) -> bool:
        """Follows NCCL_SOCKET_IFNAME: a list of prefixes, where `=` means exact names and `^` excludes them."""
        is_listed = name in words if "=" in setting[:2] else name.startswith(words)
        return not words or is_listed != setting.startswith("^")

    allowed = [name for name in present if is_allowed(name)]
    return [inventory.main_interface] if inventory.main_interface in allowed else allowed[:1]


def refuse_unsupported(inventories: Mapping[str, Inventory]) -> None:
    """Raises InputError if the nodes have another maker's accelerators and none has an NVIDIA GPU.

    Among nodes with NVIDIA GPUs, such a node is a wrong delivery instead, and is named for the GPUs that it lacks.
    """
    nodes = inventories.values()
    if any(each.gpus or each.pci_gpus or each.hidden_gpus or each.lost_gpus or each.denied_gpus for each in nodes):
        return
    for node, inventory in inventories.items():
        if counts := Counter(inventory.other_accelerators):
            found = " and ".join(counted(count, name) for name, count in counts.items())
            raise InputError(
                f"{node} has {found} and no NVIDIA GPU. That hardware is not supported: pytest-fabric measures "
                "only NVIDIA GPUs. To test the CPUs and the TCP network alone, name a file with `device: cpu`, "
                "such as --fabric-thresholds=cpu-smoke."
            )


def unfit_nodes(thresholds: Thresholds, evidence: Evidence) -> Iterator[NodeFault]:
    """Yields a fault for each node that duplicates another, has the wrong GPUs, or lacks a usable interface."""
    run = evidence.run
    inventories = {node: found for node, found in evidence.inventories.items() if node not in evidence.node_faults}
    counts = Counter(len(inventory.gpus) for inventory in inventories.values() if inventory.gpus)
    usual = max(counts, key=lambda count: (counts[count], count), default=0)
    duplicates = {} if run.rehearsal else duplicates_among(inventories, run.device)
    for node, inventory in inventories.items():
        gpus = len(inventory.gpus)
        if node in duplicates:
            yield NodeFault(node=node, kind="duplicate", message=f"it is the same machine as {duplicates[node]}")
        elif run.device_type.is_gpu and (
            problem := inventory.gpu_problem(thresholds.ranks_on(gpus, len(run.nodes), 0))
        ):
            yield NodeFault(node=node, kind="gpu", message=problem)
        elif run.device_type.is_gpu and not thresholds.ranks_per_node and gpus != usual:
            problem = f"it offers {counted(gpus, 'GPU')}, where others offer {usual}"
            yield NodeFault(node=node, kind="gpu" if gpus < usual else "surplus", message=problem)
        elif not _is_one_machine(run) and (problem := _interface_problem(inventory, run)):
            yield NodeFault(node=node, kind="interface", message=problem)


def _interface_problem(inventory: Inventory, run: RunStart) -> str | None:
    names = interfaces_of(inventory, run)
    absent = [name for name in names if name not in inventory.addresses]
    if names and not absent:
        return None
    wanted = ", ".join(absent or run.interfaces) or "that could be used"
    present = ", ".join(inventory.addresses) or "none"
    return f"it has no interface {wanted} that is up and has an address (it has: {present})"
