"""The devices that probes run on: CUDA with NCCL, and the CPU with gloo.

To add a device, write a class that implements `base.Device` and add it to `DEVICES`. The factories import their
modules only when they are called, because the agent imports `nccl_logging` from this package and may have no torch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..protocol import Message, look_up

if TYPE_CHECKING:
    from .base import Device


def _open_cpu(rank: int, gpus: list[Message]) -> "Device":
    from .cpu import CpuDevice

    return CpuDevice(rank)


def _open_cuda(rank: int, gpus: list[Message]) -> "Device":
    from .cuda import CudaDevice

    return CudaDevice(rank, gpus)


DEVICES: dict[str, Callable[[int, list[Message]], "Device"]] = {"cpu": _open_cpu, "cuda": _open_cuda}
"""Each factory takes the worker's rank on its node, and the node's visible GPUs in PCI order."""


def open_device(name: str, rank: int, gpus: list[Message]) -> "Device":
    return look_up(DEVICES, name, "device")(rank, gpus)
