"""Time of a training step under DistributedDataParallel: forward, backward, and the optimizer."""

from itertools import cycle, pairwise

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..devices.base import Device
from .base import WHOLE_GROUP
from .transformer import Transformer

_BATCHES = 16


class TrainingProbe:
    def __init__(self, device: Device, model: dict[str, int], warmup: int) -> None:
        self._device, self._warmup = device, warmup
        where = device.torch_device
        self._on_gpu = where.type == "cuda"
        sizes = dict(model)
        shape = (_BATCHES, sizes.pop("batch"), sizes["sequence"] + 1)
        torch.manual_seed(0)
        self.model = DistributedDataParallel(
            Transformer(**sizes).to(where),
            device_ids=[where.index] if self._on_gpu else None,
            gradient_as_bucket_view=True,
        )
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=self._on_gpu or None)
        seed = torch.Generator().manual_seed(dist.get_rank())
        self.batches = torch.randint(sizes["vocabulary"], shape, generator=seed).to(where)
        self._next_batch = cycle(self.batches)
        # Summed on the device: reading each loss would stall the host at every step.
        self._loss_sum = torch.zeros((), device=where)

    def step(self) -> None:
        self._optimizer.zero_grad()
        with torch.autocast(self._device.torch_device.type, torch.bfloat16, enabled=self._on_gpu):
            loss = self.model(next(self._next_batch))
        loss.backward()
        self._optimizer.step()
        self._loss_sum += loss.detach()

    def verify(self) -> dict[str, str]:
        self._device.synchronize()
        if not torch.isfinite(self._loss_sum).item():
            return {WHOLE_GROUP: f"the loss is not finite at rank {dist.get_rank()}"}
        return {}

    def warm_up(self) -> float | None:
        return self._time_steps(self._warmup)[-1] if self._warmup else None

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        return {WHOLE_GROUP: self._time_steps(count)}

    def _time_steps(self, count: int) -> list[float]:
        """Each step ends where the next begins, so time that the device waits for the host counts too."""
        self._device.barrier()
        marks = [self._device.mark()]
        for _ in range(count):
            self.step()
            marks.append(self._device.mark())
        self._device.synchronize()
        return [self._device.seconds_between(start, end) for start, end in pairwise(marks)]
