"""RDMA ports: InfiniBand, RoCE and EFA."""

import re
from pathlib import Path
from typing import Any

from . import sysfs
from .pci import normal_bus_id


def ports() -> list[dict[str, Any]]:
    devices = sysfs.entries(sysfs.root() / "class/infiniband")
    return [_port(device, port) for device in devices for port in sysfs.entries(device / "ports")]


def _port(device: Path, port: Path) -> dict[str, Any]:
    bus_id = normal_bus_id(sysfs.link_name(device / "device"))
    # Virtual functions share their card's port, and must not count as several.
    card = sysfs.link_name(device / "device/physfn") or bus_id or device.name
    state = sysfs.read(port / "state")
    gigabits = re.match(r"(\d+(?:\.\d+)?) Gb/sec", sysfs.read(port / "rate") or "")
    is_efa = sysfs.link_name(device / "device/driver") == "efa"
    return {
        "name": f"{device.name}:{port.name}",
        "physical": f"{card}/{port.name}",
        "bus_id": bus_id,
        "state": state.rpartition(" ")[2] if state else None,
        "rate": float(gigabits[1]) * 1e9 / 8 if gigabits else None,
        "link_layer": "EFA" if is_efa else sysfs.read(port / "link_layer"),
    }
