"""RDMA ports: InfiniBand, RoCE and EFA."""

import re
from pathlib import Path
from typing import Any

from . import pci, sysfs
from .port_counters import counters
from .verbs import active_mtus, openable_devices


def ports() -> list[dict[str, Any]]:
    devices = [device for device in sysfs.entries(sysfs.root() / "class/infiniband") if not _is_software(device)]
    folders = {device: [port for port in sysfs.entries(device / "ports") if port.name.isdigit()] for device in devices}
    numbers = {device.name: [int(port.name) for port in folders[device]] for device in devices}
    mtus = active_mtus(numbers) if devices else {}
    can_open = openable_devices()
    return [
        _port(device, port) | {"mtu": mtus.get((device.name, int(port.name))), "can_open": can_open.get(device.name)}
        for device in devices
        for port in folders[device]
    ]


def _is_software(device: Path) -> bool:
    """Soft-RoCE and its like look active and fast, but there is no RDMA hardware behind them."""
    return device.resolve().match("devices/virtual/infiniband/*")


def _port(device: Path, port: Path) -> dict[str, Any]:
    bus_id = pci.function_above(device / "device")
    # Virtual functions and subfunctions share their card's port, and must not count as several.
    card = sysfs.link_name(device / "device/physfn") or bus_id or device.name
    state = sysfs.read(port / "state")
    gigabits = re.match(r"(\d+(?:\.\d+)?) Gb/sec", sysfs.read(port / "rate") or "")
    link_layer = "EFA" if sysfs.link_name(device / "device/driver") == "efa" else sysfs.read(port / "link_layer")
    return {
        "name": f"{device.name}:{port.name}",
        "physical": f"{card}/{port.name}",
        "bus_id": bus_id,
        "guid": _guid(port),
        "state": state.rpartition(" ")[2] if state else None,
        "rate": float(gigabits[1]) * 1e9 / 8 if gigabits else None,
        "link_layer": None if link_layer == "Unknown" else link_layer,
        **counters(port, link_layer),
    }


def _guid(port: Path) -> str | None:
    """The lower half of the port's first GID."""
    digits = (sysfs.read(port / "gids/0") or "").replace(":", "")
    return f"0x{digits[16:]}" if re.fullmatch(r"[0-9a-f]{32}", digits) and int(digits[16:], 16) else None
