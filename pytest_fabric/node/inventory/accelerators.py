"""Accelerators that are not NVIDIA's. The ids are those of pci.ids, and for TPUs those that JAX looks for."""

from collections import Counter
from pathlib import Path

from . import sysfs

_AMD, _HABANA, _AMAZON, _GOOGLE, _INTEL = "0x1002", "0x1da3", "0x1d0f", "0x1ae0", "0x8086"
_DISPLAY_CLASS, _ACCELERATOR_CLASS = "0x03", "0x1200"
_AMD_GPU = "AMD GPU"
_KNOWN_DEVICES = {
    # Instinct up to MI250, and the Radeon Pro V cards of clouds. Later Instincts have the accelerator class.
    (_AMD, _AMD_GPU): "66a0 66a1 6860 6864 686c 7362 738c 738e 73a1 73ae 7408 740c 740f 7460 7461",
    (_AMAZON, "AWS Neuron device"): "7064 7065 7066 7067 7164 7264 7364 7564 7565",
    (_GOOGLE, "Google TPU"): "0027 0056 005e 0062 0063 006f 0076",
    (_INTEL, "Intel Data Center GPU"): "0b69 0b6e 0bd0 0bd4 0bd5 0bd6 0bd7 0bd8 0bd9 0bda 0bdb 56c0 56c1 56c2",
}
_NAMES = {(vendor, f"0x{each}"): name for (vendor, name), ids in _KNOWN_DEVICES.items() for each in ids.split()}
_RADEON_SWITCH = (_AMD, "0x1479")
"""A Radeon card has a PCIe switch of its own above the GPU. Graphics inside a CPU have none."""


def other_accelerators() -> list[str]:
    """Return each one's name. Integrated graphics, a management controller's display and an NPU are not counted."""
    devices = {folder: _identity(folder) for folder in sysfs.entries(sysfs.root() / "bus/pci/devices")}
    copies = Counter(devices.values())
    names = (_name(folder, identity, copies[identity]) for folder, identity in devices.items())
    return [name for name in names if name]


def _identity(folder: Path) -> tuple[str, str]:
    return sysfs.read(folder / "vendor") or "", sysfs.read(folder / "device") or ""


def _name(folder: Path, identity: tuple[str, str], copies: int) -> str | None:
    vendor, kind = identity[0], sysfs.read(folder / "class") or ""
    if vendor == _HABANA:
        return "Intel Gaudi accelerator"
    if vendor == _AMD and kind.startswith(_ACCELERATOR_CLASS):
        return _AMD_GPU
    # A machine has only one integrated or management display, so several alike are cards.
    is_card = copies > 1 or _identity(folder.resolve().parent) == _RADEON_SWITCH
    if vendor == _AMD and kind.startswith(_DISPLAY_CLASS) and is_card:
        return _AMD_GPU
    return _NAMES.get(identity)
