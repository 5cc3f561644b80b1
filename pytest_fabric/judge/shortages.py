"""Finds shortages: CPUs or RDMA devices that a node has, but that the job was not given."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pytest_fabric.checks.devices import DeviceType
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory, Port
from pytest_fabric.judge.hardware.nics import GIVE_RDMA_DEVICES
from pytest_fabric.judge.hardware.observed import gpus_listed
from pytest_fabric.judge.hardware.ports import is_working
from pytest_fabric.judge.hardware.rails import find_rails
from pytest_fabric.text import counted, listing

_GIVE_CPUS = (
    "give the job the whole node. Under Slurm, allocate with `--exclusive`; on Kubernetes, raise or remove "
    "`resources.limits.cpu`; for Docker, drop `--cpus` and `--cpuset-cpus`. `taskset -cp $$` shows the affinity."
)


@dataclass(frozen=True)
class Shortage:
    kind: Literal["cpus", "rdma"]
    node: str
    statement: str
    hint: str


def shortages(evidence: Evidence) -> Mapping[str, list[Shortage]]:
    """Returns the shortages by node, for the nodes that have any."""

    def find() -> dict[str, list[Shortage]]:
        found = {node: list(_shortages_on(node, evidence)) for node in evidence.inventories}
        return {node: each for node, each in found.items() if each}

    return evidence.derive("shortages", find) if evidence.run.source == "live" else {}


def closed_rdma_devices(node: str, evidence: Evidence) -> Shortage | None:
    """Returns the node's shortage of RDMA devices, if the job cannot open some that NCCL needs."""
    return next((each for each in shortages(evidence).get(node, ()) if each.kind == "rdma"), None)


def ports_for_nccl(inventory: Inventory, evidence: Evidence) -> list[Port]:
    """Returns the active ports that NCCL's settings let it use."""
    settings = inventory.nccl_settings | evidence.run.env
    if settings.get("NCCL_NET", "").lower() == "socket":
        return []
    is_disabled, selection = settings.get("NCCL_IB_DISABLE") == "1", settings.get("NCCL_IB_HCA", "")
    return [
        port
        for port in inventory.ports
        # EFA is driven by a plugin, which the NCCL_IB settings do not reach.
        if port.state == "ACTIVE" and (port.link_layer == "EFA" or (not is_disabled and _is_selected(port, selection)))
    ]


def _is_selected(port: Port, selection: str) -> bool:
    """Whether NCCL_IB_HCA selects the port.

    It lists `name[:port]`. A leading `^` excludes the list, and `=` makes the names exact.
    """
    device, _, number = port.name.rpartition(":")
    listed = selection.removeprefix("^")
    entries = [entry.split(":") for entry in listed.removeprefix("=").split(",") if entry]
    is_listed = any(
        (device == name if listed.startswith("=") else device.startswith(name)) and rest[:1] in ([], [""], [number])
        for name, *rest in entries
    )
    return (is_listed or not entries) != selection.startswith("^")


def _shortages_on(node: str, evidence: Evidence) -> Iterator[Shortage]:
    inventory, device = evidence.inventories[node], evidence.run.device_type
    ranks = len(evidence.ranks.get(node, inventory.gpus if device.is_gpu else ()))
    if statement := _lack_of_cpus(inventory, ranks, device):
        yield Shortage("cpus", node, statement, _GIVE_CPUS)
    if device.is_gpu and len(evidence.run.nodes) > 1 and any(port.can_open is False for port in inventory.ports):
        rails = find_rails(ports_for_nccl(inventory, evidence), len(inventory.gpus), is_working)
        if rails and rails.lack_closed_ports():
            names = listing([port.name for port in rails.closed])
            statement = f"the job cannot open {names}, so NCCL has to use other ports or TCP"
            yield Shortage("rdma", node, statement, GIVE_RDMA_DEVICES)


def _lack_of_cpus(inventory: Inventory, ranks: int, device: DeviceType) -> str | None:
    """Describes how the job is short of CPUs, if it is. A machine that itself has few CPUs does not count."""
    if inventory.cpu_count is None:
        return None
    allowed, quota = len(inventory.cpus_allowed) or inventory.cpu_count, inventory.cpu_quota
    usable, cause = (quota, "CPU quota") if quota and quota < allowed else (allowed, "CPU affinity")
    needed = device.cpus_per_rank * ranks
    if usable < min(inventory.cpu_count, needed):
        given = f"the job's {cause} gives it {usable:g} of {inventory.cpu_count} CPUs"
        return f"{given}, and it needs {needed} for {counted(ranks, 'rank')}"
    if device.is_gpu and allowed < inventory.cpu_count:
        cpus = set(inventory.cpus_allowed)
        if far := [index for index, gpu in enumerate(inventory.gpus[:ranks]) if gpu.cpus and cpus.isdisjoint(gpu.cpus)]:
            return f"the job's CPU affinity gives it no CPU near {gpus_listed(far)}"
    return None
