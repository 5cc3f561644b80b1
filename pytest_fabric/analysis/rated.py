"""Turns a floor that is a share, such as `75%`, into a rate.

The rated speed is that of the best node, so a node with a degraded link cannot lower its own floor.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, TypeVar

from pytest_fabric.analysis.layout import designed_links, nvlinks_in
from pytest_fabric.analysis.readings import flows_of
from pytest_fabric.checks.checks import Check, Limit, SlowdownCheck, TimedCheck
from pytest_fabric.checks.flows import HOST, Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.units import Quantity
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Gpu, Inventory

C = TypeVar("C", bound=Check)

_LANE_RATES = {1: 250e6, 2: 500e6, 3: 1e9 * 128 / 130, 4: 2e9 * 128 / 130, 5: 4e9 * 128 / 130, 6: 8e9 * 242 / 256}
"""Bytes per second of one PCIe lane in one direction, after line coding, by generation."""


class Ports(NamedTuple):
    """The RDMA ports that carry the traffic between a node's GPUs and other nodes."""

    rate: float
    number: int
    gpus: int
    """The machine's GPUs, including those that the job was not given."""

    @property
    def per_gpu(self) -> float:
        """The ports for each GPU. Spare ones serve storage, and a few too few are taken to be down."""
        return self.number / self.gpus if 2 * self.number <= self.gpus else max(1, self.number // self.gpus)

    @property
    def rate_per_gpu(self) -> float:
        return self.rate * self.per_gpu


def compute_ports(inventory: Inventory) -> Ports | None:
    """Returns the kind of active port with the most bandwidth in all. Other kinds serve storage or the front end."""
    kinds: dict[tuple[float, str | None], set[str]] = defaultdict(set)
    for port in inventory.ports:
        if port.state == "ACTIVE" and port.rate:
            kinds[port.rate, port.link_layer].add(port.physical)
    gpus = max(len(inventory.gpus) + len(inventory.hidden_gpus) + inventory.denied_gpus, len(inventory.pci_gpus))
    if not (kinds and gpus and inventory.gpus_observed and inventory.ports_observed):
        return None
    candidates = (Ports(rate, len(ports), gpus) for (rate, _), ports in kinds.items())
    return max(candidates, key=lambda ports: (ports.rate * ports.number, ports.rate))


def pcie_rate(gpu: Gpu) -> float | None:
    """Returns the rated speed between the GPU and its host. It is unknown for a GPU on NVLink-C2C."""
    lane = _LANE_RATES.get(gpu.pcie_max_generation or 0)
    return lane * gpu.pcie_max_width if lane and gpu.pcie_max_width and not gpu.c2c_links else None


def with_rated_floor(check: C, evidence: Evidence) -> C:
    """Returns the check with its share turned into a rate, or with an obstacle if the rated speed is not known."""
    if isinstance(check, TimedCheck) and check.limit.share:
        if limit := rated_limit(check.limit, check.measurement, evidence):
            return replace(check, limit=limit)
        check = replace(check, limit=replace(check.limit, confidence=None))  # No bound can be compared with it.
        missing = f"the floor is {check.limit.quantity.text}, and no node shows {_source(check.measurement, evidence)}"
        return replace(check, obstacle=check.obstacle or f"{missing}. Write the floor as a rate")
    if isinstance(check, SlowdownCheck):
        return replace(check, of=rated_limit(check.of, check.measurement, evidence) or check.of)
    return check


def rated_limit(limit: Limit, measurement: Measurement, evidence: Evidence) -> Limit | None:
    """Returns the limit with any share turned into a rate for each flow. Returns None if a rated speed is unknown."""
    if not (share := limit.share):
        return limit
    speeds = evidence.derive(("rated speeds", measurement), lambda: _rated_speeds(measurement, evidence))
    if not speeds:
        return limit  # There is no flow, which the judge reports.
    if not all(speeds.values()):
        return None
    dimension = limit.dimension

    def floor(speed: float) -> Quantity:
        text = f"{dimension.format(share.value * speed)} ({share.text} of the rated {dimension.format(speed)})"
        return Quantity(share.value * speed, text, dimension)

    return replace(limit, share=None).with_floors({flow: floor(speed) for flow, speed in speeds.items()})


def _source(measurement: Measurement, evidence: Evidence) -> str:
    if measurement.scope_type.is_local:
        return "the speed of its PCIe link" if measurement.between == HOST else "the speed of its links between GPUs"
    return "the rate of an active RDMA port" if evidence.run.device_type.is_gpu else "the speed of its interface"


def _rated_speeds(measurement: Measurement, evidence: Evidence) -> dict[str, float]:
    """Returns each flow's rated speed on the node where that is highest, or 0 if it is unknown."""
    counts = [len(ranks) - measurement.spare_gpus for ranks in evidence.ranks.values()]
    ranks = max(counts or [trial.start.ranks for trial in evidence.trials_of(measurement)], default=0)
    speeds = dict.fromkeys(flows_of(measurement, ranks) if ranks > 0 else (), 0.0)
    for node, inventory in evidence.inventories.items():
        if not evidence.run.device_type.is_gpu:
            interfaces = [rank.interface for rank in evidence.ranks.get(node, ())][:ranks]
            found = {flow: _of_interface(Flow.parse(flow), interfaces, inventory) for flow in speeds}
        elif measurement.scope_type.is_local:
            found = _inside(list(speeds), inventory)
        else:
            ports = compute_ports(inventory)
            found = {flow: _of_ports(Flow.parse(flow), ports, ranks) for flow in speeds} if ports else {}
        speeds = {flow: max(speed, found.get(flow, 0)) for flow, speed in speeds.items()}
    return speeds


def _of_interface(flow: Flow, interfaces: list[str | None], inventory: Inventory) -> float:
    if flow.rail is None or flow.rail >= len(interfaces):
        return 0
    interface = interfaces[flow.rail]
    return inventory.interface_rates.get(interface or "", 0) / (interfaces.count(interface) if flow.together else 1)


def _of_ports(flow: Flow, ports: Ports, ranks: int) -> float:
    """Returns a rail's rated speed. GPUs that share a port divide it only when they all send at once."""
    alone = max(ports.rate, ports.rate_per_gpu)
    return min(alone, ports.rate_per_gpu * ports.gpus / ranks) if flow.together else alone


def _inside(flows: list[str], inventory: Inventory) -> dict[str, float]:
    """Returns the rated speeds of copies inside the node. Every GPU is held to the speed of the node's best."""
    pcie = max((pcie_rate(gpu) or 0 for gpu in inventory.gpus), default=0)
    nvlink = max((gpu.nvlink_speed or 0 for gpu in inventory.gpus), default=0)
    links = designed_links(inventory)
    most = max((nvlinks_in(link) for row in inventory.gpu_links for link in row), default=0)

    def speed(flow: Flow) -> float:
        if flow.source is None or flow.destination is None:
            return pcie
        if not links or max(flow.ranks) >= len(links):
            return most * nvlink
        link = links[flow.source][flow.destination]
        return nvlinks_in(link) * nvlink if nvlinks_in(link) or link is None else pcie

    return {flow: speed(Flow.parse(flow)) for flow in flows}
