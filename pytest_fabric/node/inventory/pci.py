"""The PCI tree, as sysfs shows it."""

import re
from pathlib import Path

from . import sysfs

_NVIDIA = "0x10de"
_DISPLAY_CLASS, _NVSWITCH_CLASS = "0x03", "0x0680"
_HYPERVISORS = ("0x1b36", "0x15ad")
"""The vendors of QEMU's and VMware's root ports."""
_EMULATED_ROOT_PORT = ("0x8086", "0x3420")
"""QEMU's `ioh3420` poses as a root port of Intel's X58 chipset."""
_BUS_ID = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f])")


def normal_bus_id(text: str | None) -> str | None:
    """Convert NVML's `00000000:A8:00.0` to sysfs's `0000:a8:00.0`."""
    match = _BUS_ID.fullmatch((text or "").lower())
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None


def function_above(path: Path) -> str | None:
    """Return the PCI function that a sysfs entry belongs to."""
    return next(filter(None, map(normal_bus_id, reversed(path.resolve().parts))), None)


def card_of(bus_id: str | None) -> str | None:
    """Return the bus id without the function's number, which all functions of one card have in common."""
    return bus_id.rpartition(".")[0] if bus_id else None


def _folder(bus_id: str) -> Path:
    return sysfs.root() / "bus/pci/devices" / bus_id


def _is_nvidia(folder: Path, kind: str) -> bool:
    return sysfs.read(folder / "vendor") == _NVIDIA and (sysfs.read(folder / "class") or "").startswith(kind)


def is_gpu(bus_id: str) -> bool:
    return _is_nvidia(_folder(bus_id), _DISPLAY_CLASS)


def nvswitches(*, may_be_hidden: bool) -> int | None:
    """Count the NVSwitches. They are not on the bus from Blackwell on, nor in a virtual machine that shares them."""
    found = sum(_is_nvidia(device, _NVSWITCH_CLASS) for device in sysfs.entries(sysfs.root() / "bus/pci/devices"))
    return found or (None if may_be_hidden or not nvidia_gpus() else 0)


def nvidia_gpus() -> list[str]:
    """Return the bus ids of the NVIDIA GPUs, which are on the bus whether or not a driver works."""
    return [device.name for device in sysfs.entries(sysfs.root() / "bus/pci/devices") if is_gpu(device.name)]


def local_cpus(bus_id: str) -> list[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", sysfs.read(_folder(bus_id) / "local_cpulist") or "")
    return [cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)]


def distance(a: str, b: str | None) -> str | None:
    """Return how near two devices are, in the words of `nvidia-smi topo -m`."""
    path_a, path_b = _path(a), _path(b) if b else []
    if not b or _is_made_up(path_a) or _is_made_up(path_b):
        return None
    shared = len(set(path_a) & set(path_b))
    if shared == 0:
        return _distance_between_host_bridges(a, b)
    if shared == 1:
        return "PHB"
    # Under one switch, the two paths differ only in the downstream port and the device itself.
    return "PIX" if max(len(path_a), len(path_b)) - shared <= 2 else "PXB"


def _path(bus_id: str) -> list[str]:
    """Return the PCI path from the host bridge down to the device."""
    parts = list(_folder(bus_id).resolve().parts)
    bridges = [index for index, part in enumerate(parts) if re.fullmatch(r"pci[0-9a-f]{4,}:[0-9a-f]{2}", part)]
    return parts[bridges[0] :] if bridges else []


def _is_made_up(path: list[str]) -> bool:
    """A hypervisor that hides the tree puts each card on a host bridge, or on a root port of its own making."""
    return len(path) < 3 or (len(path) == 3 and _is_emulated(_folder(path[1])))


def _is_emulated(root_port: Path) -> bool:
    vendor, device = sysfs.read(root_port / "vendor"), sysfs.read(root_port / "device")
    return vendor in _HYPERVISORS or (vendor, device) == _EMULATED_ROOT_PORT


def _distance_between_host_bridges(a: str, b: str) -> str | None:
    numa_nodes = {sysfs.read(_folder(bus_id) / "numa_node") for bus_id in (a, b)}
    if numa_nodes.isdisjoint({None, "-1"}):
        return "NODE" if len(numa_nodes) == 1 else "SYS"
    return "NODE" if sysfs.read(sysfs.root() / "devices/system/node/online") == "0" else None
