"""A short load on one GPU, during which its clocks and PCIe link are read. Nothing is timed meanwhile."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import torch

from .devices.base import HOST, Device
from .inventory.watching import watch

_SIDES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)
_PRODUCTS = 16
_ROUND_SECONDS = 0.02
"""Long enough that the gaps between rounds hardly count."""
_COPY_ELEMENTS = 2**20
_READING_SECONDS = 0.1
_LEAST_READINGS = 15
"""Up to ten fall in the second that NVML takes to call a GPU busy."""
_LONGEST_SECONDS = 30


def strain(device: Device, rank: int, uuid: str, seconds: float) -> list[dict[str, Any]]:
    matrix = _matrix_for(device)
    copies = device.transfer([f"{HOST}>{rank}", f"{rank}>{HOST}"], _COPY_ELEMENTS)
    copies.time(1)
    stop = Event()
    with ThreadPoolExecutor(1) as thread:
        readings = thread.submit(watch, uuid, _pace(seconds, stop).__next__)
        try:
            while not readings.done():
                _multiply(device, matrix)
                copies.time(1)
        finally:
            stop.set()
    return readings.result()


def _pace(seconds: float, stop: Event) -> Iterator[bool]:
    """Whether the watch is over. Its time runs from the first reading: NVML can be slow to start and to answer."""
    start, taken = time.monotonic(), 0
    while not stop.wait(_READING_SECONDS):
        if time.monotonic() - start >= (seconds if taken >= _LEAST_READINGS else _LONGEST_SECONDS):
            break
        yield False
        taken += 1
    yield True


def _matrix_for(device: Device) -> torch.Tensor:
    """The smallest that keeps this device busy for a round."""
    for side in _SIDES:
        matrix = torch.randn(side, side, dtype=torch.float16, device=device.torch_device)
        # The first round of each size also loads its kernel.
        if all(_multiply(device, matrix) >= _ROUND_SECONDS for _ in range(3)):
            break
    return matrix


def _multiply(device: Device, matrix: torch.Tensor) -> float:
    start = time.monotonic()
    for _ in range(_PRODUCTS):
        torch.mm(matrix, matrix)
    device.synchronize()
    return time.monotonic() - start
