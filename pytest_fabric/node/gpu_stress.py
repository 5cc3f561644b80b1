"""A short stress test of one GPU. Its clocks and PCIe link are read while it is busy, and nothing is timed."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Event

import torch

from .devices.base import HOST, Device
from .inventory.nvidia.watching import watch
from .protocol import Message

_MATRIX_SIDES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)
_PRODUCTS_PER_BATCH = 16
_BATCH_SECONDS = 0.02
"""A batch must last this long, so that the gaps between batches hardly lower the GPU's utilization."""
_COPY_ELEMENTS = 2**20


@dataclass(frozen=True)
class ReadingSchedule:
    """When the GPU is read. Time counts from when NVML is ready, since it can be slow to start."""

    seconds: float
    """The test lasts at least this long."""
    interval: float = 0.1
    min_readings: int = 15
    """Up to ten readings fall in the second that NVML takes to report a GPU as busy."""
    max_seconds: float = 30
    """The test stops waiting for `min_readings` after this long."""

    def is_over(self, stop: Event) -> Iterator[bool]:
        """Wait one interval before each reading, and yield whether the test is over."""
        start, taken = time.monotonic(), 0
        while not stop.wait(self.interval):
            if time.monotonic() - start >= (self.seconds if taken >= self.min_readings else self.max_seconds):
                break
            yield False
            taken += 1
        yield True


def stress_gpu(device: Device, rank: int, uuid: str, seconds: float) -> list[Message]:
    """Keep the GPU busy with matrix products and host copies, and return the states that NVML reported meanwhile."""
    matrix = _matrix_for(device)
    copies = device.transfer([f"{HOST}>{rank}", f"{rank}>{HOST}"], _COPY_ELEMENTS)
    copies.time(1)

    def work() -> None:
        _multiply(device, matrix)
        copies.time(1)

    return read_while_busy(work, partial(watch, uuid), ReadingSchedule(seconds))


def read_while_busy(
    work: Callable[[], object], read: Callable[[Callable[[], bool]], list[Message]], schedule: ReadingSchedule
) -> list[Message]:
    """Repeat `work` while `read` runs in another thread. `read` must ask its argument when to stop."""
    stop = Event()
    with ThreadPoolExecutor(1) as thread:
        readings = thread.submit(read, schedule.is_over(stop).__next__)
        try:
            while not readings.done():
                work()
        finally:
            stop.set()
    return readings.result()


def _matrix_for(device: Device) -> torch.Tensor:
    """Return the smallest matrix for which a batch of products takes long enough on this device."""
    for side in _MATRIX_SIDES:
        matrix = torch.randn(side, side, dtype=torch.float16, device=device.torch_device)
        # One slow batch proves nothing, because the first of each size also loads its kernel.
        if all(_multiply(device, matrix) >= _BATCH_SECONDS for _ in range(3)):
            break
    return matrix


def _multiply(device: Device, matrix: torch.Tensor) -> float:
    start = time.monotonic()
    for _ in range(_PRODUCTS_PER_BATCH):
        torch.mm(matrix, matrix)
    device.synchronize()
    return time.monotonic() - start
