"""The network interfaces that carry a RoCE port's traffic: a plain one, or the members of a bond."""

from pathlib import Path
from typing import Any

from . import pci, sysfs


def carrying(name: str, device: Path) -> list[Path]:
    """`name` is the interface that a GID of the RDMA device names. VLANs and macvlans are followed down to the wire."""
    interface = sysfs.root() / "class/net" / name
    bond = _bond_at(interface) or _bond_at(interface / "master")
    if bond:
        members = [sysfs.root() / "class/net" / each for each in (sysfs.read(bond / "bonding/slaves") or "").split()]
        return [member for member in members if _belongs_to(member, device)]
    lower = next(interface.glob("lower_*"), None)
    return carrying(lower.name.removeprefix("lower_"), device) if lower else [interface]


def _bond_at(interface: Path) -> Path | None:
    return interface if (interface / "bonding").is_dir() else None


def _belongs_to(member: Path, device: Path) -> bool:
    """A card that offloads a bond shows one RDMA device for all its members. Otherwise each member keeps its own."""
    owners = [owner.name for owner in sysfs.entries(member / "device/infiniband")]
    if owners:
        return device.name in owners
    card = pci.card_of(pci.function_above(member / "device"))
    return card is None or card == pci.card_of(pci.function_above(device / "device"))


def is_stacked(interface: Path) -> bool:
    """Whether it lies on another interface, as a pod's macvlan does on one that only the host can see."""
    return sysfs.read(interface / "iflink") != sysfs.read(interface / "ifindex")


def bond_member(interface: Path) -> dict[str, Any]:
    # Without link monitoring the bond's own `mii_status` stays up, so the interface's state is read too.
    states = {sysfs.read(interface / "operstate"), sysfs.read(interface / "bonding_slave/mii_status")} - {None}
    is_backup = sysfs.read(interface / "bonding_slave/state") == "backup"
    has_standby = (sysfs.read(interface / "master/bonding/mode") or "").startswith("active-backup")
    # In the other modes, a backup is a member that LACP has left out of the aggregate.
    is_up = states == {"up"} and (has_standby or not is_backup)
    megabits = sysfs.number(interface / "speed")
    return {
        "name": interface.name,
        "is_up": is_up if states else None,
        "is_standby": is_backup and has_standby,
        "rate": megabits * 1e6 / 8 if megabits else None,
    }


def bond_rate(members: list[dict[str, Any]]) -> float | None:
    """The port's own `rate` is that of one member, whichever of them are up."""
    rates = [member["rate"] for member in members if member["is_up"] is not False and not member["is_standby"]]
    return None if None in rates else sum(rates)
