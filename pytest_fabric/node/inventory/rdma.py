"""RDMA ports: InfiniBand, RoCE and EFA."""

import re
from pathlib import Path
from typing import Any

from . import pci, sysfs


def ports() -> list[dict[str, Any]]:
    devices = [device for device in sysfs.entries(sysfs.root() / "class/infiniband") if not _is_software(device)]
    return [_port(device, port) for device in devices for port in sysfs.entries(device / "ports")]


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
        "state": state.rpartition(" ")[2] if state else None,
        "rate": float(gigabits[1]) * 1e9 / 8 if gigabits else None,
        "link_layer": None if link_layer == "Unknown" else link_layer,
    }
