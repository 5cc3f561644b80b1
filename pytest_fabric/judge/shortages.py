"""What the job was not given: enough CPUs, or its RDMA devices. A miss that follows from that blames no node."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory, Port
from pytest_fabric.judge.identical import nccl_settings
from pytest_fabric.judge.nics import GIVE_RDMA_DEVICES
from pytest_fabric.judge.observed import gpus_listed
from pytest_fabric.judge.ports import is_working
from pytest_fabric.judge.rails import find_rails
from pytest_fabric.judge.results import Result, counted, listing
from pytest_fabric.spec.checks import MeasuredCheck, PathCheck
from pytest_fabric.spec.measurements import HOST, Measurement

_CPUS_PER_RANK = {"cuda": 2, "cpu": 1}
"""On `cuda`, the rank spins on one while it waits for its GPU, and NCCL's proxy thread needs another."""
_LATENCY_BOUND = 2**20
"""Up to this size, a collective's time is mostly that of launching it."""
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
    """By node, for those that have any."""

    def find() -> dict[str, list[Shortage]]:
        found = {node: list(_shortages_on(node, evidence)) for node in evidence.inventories}
        return {node: each for node, each in found.items() if each}

    return evidence.derive("shortages", find) if evidence.run.source == "live" else {}


def affected_nodes(measurement: Measurement, evidence: Evidence) -> dict[str, Shortage]:
    """The nodes on which a shortage can slow that measurement, each with the shortage."""

    def find() -> dict[str, Shortage]:
        nodes = measurement.nodes_among(evidence.run.nodes)
        leaves_the_node = measurement.scope != "node" and len(nodes) > 1
        slows = {"rdma": leaves_the_node, "cpus": leaves_the_node or _needs_cpus(measurement, evidence.run.device)}
        found = shortages(evidence)
        return {node: each for node in nodes for each in found.get(node, ()) if slows[each.kind]}

    return evidence.derive(("affected nodes", measurement), find)


def shortages_behind(result: Result, evidence: Evidence) -> list[Shortage]:
    """Those that could have caused the result's misses. Empty if even one miss happened on nodes that lack nothing."""
    check = result.check
    own = [each for each in shortages(evidence).get(check.node or "", ()) if each.kind == "rdma"]
    # The choice of a path depends on the node's own devices, and not on its speed.
    if isinstance(check, PathCheck) or (check.family, check.name) == ("topology", "nics"):
        return own
    if not isinstance(check, MeasuredCheck) or not (affected := affected_nodes(check.measurement, evidence)):
        return []
    places = [evidence.trials[number].begun.nodes for number in result.trials]
    places = places or [(check.node,) if check.node else tuple(affected)]
    if not all(any(node in affected for node in place) for place in places):
        return []
    return list(dict.fromkeys(affected[node] for place in places for node in place if node in affected))


def excused(result: Result, evidence: Evidence) -> Result:
    """Turns a miss that a shortage could have caused into an error that names the shortage."""
    if result.outcome != "fail" or result.has_wrong_data or not isinstance(result.check, MeasuredCheck):
        return result
    if not (causes := shortages_behind(result, evidence)):
        return result
    first = causes[0]
    statement = f"not judged, because on {first.node} {first.statement}. With that set-up, {result.statement}"
    return replace(result, outcome="error", statement=statement, advice=first.hint, gpu=None, is_own_setup=True)


def ports_for_nccl(inventory: Inventory, evidence: Evidence) -> list[Port]:
    """The active ports that NCCL's settings let it use."""
    settings = nccl_settings(inventory) | evidence.run.env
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
    """NCCL_IB_HCA lists `name[:port]`. A `^` before the list excludes them, and a `=` makes the names exact."""
    device, _, number = port.name.rpartition(":")
    listed = selection.removeprefix("^")
    entries = [entry.split(":") for entry in listed.removeprefix("=").split(",") if entry]
    is_listed = any(
        (device == name if listed.startswith("=") else device.startswith(name)) and rest[:1] in ([], [""], [number])
        for name, *rest in entries
    )
    return (is_listed or not entries) != selection.startswith("^")


def _needs_cpus(measurement: Measurement, device: str) -> bool:
    """Inside a node. Peer copies and large collectives are queued ahead, and run on the GPUs alone."""
    if device == "cpu" or measurement.probe in ("training", "command"):
        return True
    if measurement.probe == "copy":
        return measurement.between == HOST
    return measurement.timing == "each" or (measurement.size or 0) <= _LATENCY_BOUND


def _shortages_on(node: str, evidence: Evidence) -> Iterator[Shortage]:
    inventory, device = evidence.inventories[node], evidence.run.device
    ranks = len(evidence.ranks.get(node, inventory.gpus if device == "cuda" else ()))
    if statement := _lack_of_cpus(inventory, ranks, device):
        yield Shortage("cpus", node, statement, _GIVE_CPUS)
    if device == "cuda" and len(evidence.run.nodes) > 1 and any(port.can_open is False for port in inventory.ports):
        rails = find_rails(ports_for_nccl(inventory, evidence), len(inventory.gpus), is_working)
        if rails and rails.lack_closed_ports():
            names = listing([port.name for port in rails.closed])
            statement = f"the job cannot open {names}, so NCCL has to use other ports or TCP"
            yield Shortage("rdma", node, statement, GIVE_RDMA_DEVICES)


def _lack_of_cpus(inventory: Inventory, ranks: int, device: str) -> str | None:
    """A machine that has few CPUs of its own is no shortage of the job's making."""
    if inventory.cpu_count is None:
        return None
    allowed, quota = len(inventory.cpus_allowed) or inventory.cpu_count, inventory.cpu_quota
    usable, cause = (quota, "cgroup's quota") if quota and quota < allowed else (allowed, "CPU affinity")
    needed = _CPUS_PER_RANK[device] * ranks
    if usable < min(inventory.cpu_count, needed):
        given = f"the job's {cause} gives it {usable:g} of {inventory.cpu_count} CPUs"
        return f"{given}, and it needs {needed} for {counted(ranks, 'rank')}"
    if device == "cuda" and allowed < inventory.cpu_count:
        cpus = set(inventory.cpus_allowed)
        if far := [index for index, gpu in enumerate(inventory.gpus[:ranks]) if gpu.cpus and cpus.isdisjoint(gpu.cpus)]:
            return f"the job's CPU affinity gives it no CPU near {gpus_listed(far)}"
    return None
