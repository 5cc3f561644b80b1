"""RDMA ports: InfiniBand, RoCE and EFA."""

import re
from pathlib import Path
from typing import Any

from . import netdevs, pci, sysfs
from .port_counters import counters
from .verbs import active_mtus, openable_devices

_SUBNET_MANAGEMENT_DEVICE = re.compile(r"smi\d+")
"""It shows the planes of a ConnectX-8's port to the subnet manager, and carries no data."""


def ports() -> list[dict[str, Any]]:
    devices = _devices_for_data()
    folders = {device: [port for port in sysfs.entries(device / "ports") if port.name.isdigit()] for device in devices}
    numbers = {device.name: [int(port.name) for port in folders[device]] for device in devices}
    mtus = active_mtus(numbers) if devices else {}
    can_open = openable_devices()
    return [
        _port(device, port) | {"mtu": mtus.get((device.name, int(port.name))), "can_open": can_open.get(device.name)}
        for device in devices
        for port in folders[device]
    ]


def _devices_for_data() -> list[Path]:
    cards = {
        device: pci.card_of(pci.function_above(device / "device")) or device.name
        for device in sysfs.entries(sysfs.root() / "class/infiniband")
        if not _is_software(device) and not _SUBNET_MANAGEMENT_DEVICE.fullmatch(device.name)
    }
    managing = {card for device, card in cards.items() if _manages_nvswitches(device)}
    return [device for device, card in cards.items() if card not in managing]


def _is_software(device: Path) -> bool:
    """Soft-RoCE and its like look active and fast, but there is no RDMA hardware behind them."""
    # Older kernels put Soft-RoCE under its NIC's PCI device. Only it has a `parent` file.
    return device.resolve().match("devices/virtual/infiniband/*") or (device / "parent").is_file()


def _manages_nvswitches(device: Path) -> bool:
    """An HGX B200 or B300 reaches its NVSwitches through a ConnectX-7 with this mark. Only root can read it."""
    return "SW_MNG" in (sysfs.read(device / "device/vpd") or "")


def _port(device: Path, port: Path) -> dict[str, Any]:
    bus_id = pci.function_above(device / "device")
    # Virtual functions and subfunctions share their card's port, and must not count as several.
    card = sysfs.link_name(device / "device/physfn") or bus_id or device.name
    state = sysfs.read(port / "state")
    link_layer = "EFA" if sysfs.link_name(device / "device/driver") == "efa" else sysfs.read(port / "link_layer")
    index, guid = _first_gid(port)
    interface = sysfs.read(port / "gid_attrs/ndevs" / index) if link_layer == "Ethernet" else None
    interfaces = netdevs.carrying(interface, device) if interface else []
    members = [netdevs.bond_member(each) for each in interfaces] if len(interfaces) > 1 else []
    return {
        "name": f"{device.name}:{port.name}",
        "physical": f"{card}/{port.name}",
        "bus_id": bus_id,
        "model": sysfs.read(device / "board_id") or sysfs.read(device / "hca_type"),
        "guid": guid,
        "state": state.rpartition(" ")[2] if state else None,
        "rate": netdevs.bond_rate(members) if members else _rate(port),
        "link_layer": None if link_layer == "Unknown" else link_layer,
        "members": members,
        **counters(port, link_layer, interfaces),
    }


def _rate(port: Path) -> float | None:
    gigabits = re.match(r"(\d+(?:\.\d+)?) Gb/sec", sysfs.read(port / "rate") or "")
    return float(gigabits[1]) * 1e9 / 8 if gigabits else None


def _first_gid(port: Path) -> tuple[str, str | None]:
    """Its index, and its lower half as a GUID. In a pod, the host's and other pods' entries read as zero."""
    indices = [file.name for file in sysfs.entries(port / "gids") if file.name.isdigit()]
    for index in sorted(indices, key=int):
        digits = (sysfs.read(port / "gids" / index) or "").replace(":", "")
        if re.fullmatch(r"[0-9a-f]{32}", digits) and int(digits[16:], 16):
            return index, f"0x{digits[16:]}"
    return "0", None
