"""What the workloads share: data, precision, the optimizer and the shape of a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import cycle

import torch
import torch.distributed as dist
from torch import nn

from ..devices.base import Device
from .subgroups import Subgroups

_BATCHES = 16


class Workload(ABC):
    """One rank's part of a training job. Every rank of the group must build it at the same time.

    With `alone`, it does the same computation on tensors of the same shapes, and never waits for another rank.
    Its loss then means nothing.
    """

    def __init__(self, device: Device, sizes: dict[str, int], subgroups: Subgroups, alone: bool = False) -> None:
        self.device, self.torch_device = device, device.torch_device
        self.sizes, self.subgroups, self.alone = sizes, subgroups, alone
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        sharing = self.ranks_per_batch()
        self.tokens = self.ranks // sharing * sizes["batch"] * sizes["sequence"]
        shape = (_BATCHES, sizes["batch"], sizes["sequence"] + 1)
        seed = torch.Generator().manual_seed(self.rank // sharing)
        self.batches = torch.randint(sizes["vocabulary"], shape, generator=seed).to(self.torch_device)
        self._next_batch = cycle(self.batches)
        torch.manual_seed(0)
        self.model = self.build()
        # One fused kernel cannot take both plain and distributed tensors.
        kinds: dict[type, list[nn.Parameter]] = {}
        for parameter in self.trained():
            kinds.setdefault(type(parameter), []).append(parameter)
        self._optimizer = torch.optim.AdamW(
            [{"params": parameters} for parameters in kinds.values()], lr=3e-4, fused=self.on_gpu or None
        )

    @property
    def on_gpu(self) -> bool:
        return self.device.is_gpu

    def ranks_per_batch(self) -> int:
        """Return how many consecutive ranks work on the same tokens."""
        return 1

    @abstractmethod
    def build(self) -> nn.Module:
        """Return this rank's part of the model, on its device."""

    def trained(self) -> Iterable[nn.Parameter]:
        return self.model.parameters()

    def backpropagate(self, batch: torch.Tensor) -> torch.Tensor:
        """Leave the gradients ready for the optimizer, and return the loss."""
        with self.precision():
            loss: torch.Tensor = self.model(batch)
        loss.backward()
        return loss.detach()

    def step(self) -> torch.Tensor:
        """Train for one step. Return the loss, which is zero on a rank that does not compute it."""
        self.model.zero_grad()
        loss = self.backpropagate(next(self._next_batch))
        self._optimizer.step()
        return loss

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.torch_device.type, torch.bfloat16, enabled=self.on_gpu)

    def degree(self, size: str) -> int:
        """Return the parallel degree: the largest divisor of the rank count that is at most the model's `size`."""
        available = self.sizes[size]
        degree = max(each for each in range(1, min(available, self.ranks) + 1) if self.ranks % each == 0)
        if degree == 1 < self.ranks:
            raise ValueError(
                f"{self.ranks} ranks cannot share a model with `{size}: {available}`; raise `{size}` to {self.ranks}"
            )
        return degree


def shares(total: int, parts: int) -> list[int]:
    """Split `total` into parts that are as equal as possible, with the larger ones first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def reduce_gradients(gradients: list[torch.Tensor], group: dist.ProcessGroup | None, divisor: int) -> None:
    """Replace each gradient by its sum over the group, divided. Without a group, it is only divided."""
    if group is None:
        for gradient in gradients:
            gradient.div_(divisor)
        return
    flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(divisor)
    dist.all_reduce(flat, group=group)
    for gradient, part in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))


def gradients_of(parameters: Iterable[nn.Parameter]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
