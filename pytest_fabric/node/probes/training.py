"""Times a training step: forward, backward, and the optimizer."""

import gc
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.distributed as dist

from ..devices.base import Device
from ..protocol import Message
from ..workloads import workload_named
from ..workloads.subgroups import Subgroups
from .base import WHOLE_GROUP

# The first step makes the optimizer's state, and the second is the first to allocate around it.
_WARMUP_ALONE = 2


class TrainingProbe:
    def __init__(self, device: Device, model: dict[str, int], warmup: int, workload: str = "ddp-v1") -> None:
        self._device, self._warmup = device, warmup
        torch_device = device.torch_device
        self._subgroups = Subgroups(torch_device)
        try:
            self.workload = workload_named(workload)(device, model, self._subgroups)
        except Exception:
            self._subgroups.close()
            raise
        # The losses are summed on the device: reading each loss would stall the host at every step.
        self._loss_sum = torch.zeros((), device=torch_device)

    def step(self) -> None:
        self._loss_sum += self.workload.step()

    def verify(self) -> dict[str, str]:
        self._device.synchronize()
        if not torch.isfinite(self._loss_sum).item():
            return {WHOLE_GROUP: f"the loss is not finite at rank {dist.get_rank()}"}
        return {}

    def warm_up(self) -> float | None:
        return self._time(self.step, self._warmup)[-1] if self._warmup else None

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        return {WHOLE_GROUP: self._time(self.step, count)}

    def profile(self, count: int) -> Message:
        """Time a step's computation alone, on a copy of this rank's part of the model that does not communicate."""
        real = self.workload
        real.model.zero_grad()  # This frees memory for the copy.
        alone = type(real)(self._device, real.sizes, self._subgroups, alone=True)
        for _ in range(_WARMUP_ALONE):
            alone.step()
        return {"compute": self._time(alone.step, count), "tokens": real.tokens}

    def close(self) -> None:
        self._device.synchronize()
        del self.workload
        gc.collect()
        self._subgroups.close()

    def _time(self, step: Callable[[], object], count: int) -> list[float]:
        """Each step ends where the next begins, so time that the device waits for the host counts too."""
        self._device.barrier()
        marks = [self._device.mark()]
        for _ in range(count):
            step()
            marks.append(self._device.mark())
        self._device.synchronize()
        return [self._device.seconds_between(start, end) for start, end in pairwise(marks)]
