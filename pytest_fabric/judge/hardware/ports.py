"""Selects and describes the RDMA ports that a threshold file is about."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pytest_fabric.checks.topology import Nics
from pytest_fabric.evidence.inventory import Inventory, Port
from pytest_fabric.judge.hardware.observed import all_of
from pytest_fabric.text import listing


class PortKind(NamedTuple):
    rate: float
    ports: int
    link_layer: str


def fastest_ports(ports: Iterable[Port]) -> PortKind | None:
    """Returns the kind of the fastest active ports.

    Slower ports serve storage or the front end, and so does the rarer of two equally fast kinds.
    """
    kinds: dict[tuple[float, float, str], set[str]] = defaultdict(set)
    for port in ports:
        if port.state == "ACTIVE" and port.rate is not None:
            # A bond is ranked by one member, or a storage bond of 2 x 200 Gb/s would outrank eight rails of 200.
            link_rate = max((member.rate or 0 for member in port.members), default=port.rate)
            kinds[link_rate, port.rate, port.link_layer or "RDMA"].add(port.physical)
    if not kinds:
        return None
    fastest = max(kinds, key=lambda kind: (kind[0], len(kinds[kind]), kind))
    return PortKind(fastest[1], len(kinds[fastest]), fastest[2])


def is_working(port: Port) -> bool | None:
    """Whether the port and all its bond members are up. A bond stays active as long as one member is."""
    return all_of(None if port.state is None else port.state == "ACTIVE", *(member.is_up for member in port.members))


def qualifies(port: Port, expected: Nics) -> bool | None:
    """Whether the port's hardware meets the thresholds, or None if unknown. It ignores whether the job can open it."""
    tests = [is_working(port)]
    if expected.rate:
        tests.append(None if port.rate is None else port.rate >= expected.rate.value)
    if expected.link_layer:
        tests.append(None if port.link_layer is None else port.link_layer == expected.link_layer)
    return all_of(*tests)


def closed_ports(ports: Iterable[Port]) -> list[Port]:
    """Returns the ports that the job cannot open.

    A physical port counts as open if the job can open one of its virtual functions.
    """
    ports = list(ports)
    reached = {port.physical for port in ports if port.can_open is not False}
    return [port for port in ports if port.physical not in reached]


def describe(ports: Iterable[Port]) -> str:
    return listing([_describe(port) for port in ports])


def _describe(port: Port) -> str:
    rate = f"{port.rate * 8 / 1e9:g} Gb/s" if port.rate is not None else "unknown rate"
    facts = [port.state or "unknown state", rate, port.link_layer or "unknown link layer"]
    facts += [f"bond member {member.name} is down" for member in port.members if member.is_up is False]
    return f"{port.name} ({', '.join(facts)})"


def why_ports_are_unseen(inventory: Inventory) -> str | None:
    if not inventory.ports_observed:
        return "the evidence does not show all the ports"
    # A sysfs that lacks even the working GPUs belongs to a sandbox, so its lack of ports proves nothing.
    is_hidden = inventory.gpus and not inventory.pci_gpus and not inventory.ports
    return "sysfs shows no devices, not even the GPUs" if is_hidden else None
