"""`fsdp-v1`: FSDP2 shards every weight over the group, and gathers a block's weights each time that it runs."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from .base import Workload, gradients_of
from .dtensor import FSDP2_IS_PUBLIC, DTensor, MixedPrecisionPolicy, fully_shard, local
from .transformer import Transformer


class Fsdp(Workload):
    def build(self) -> nn.Module:
        if not (self.on_gpu or FSDP2_IS_PUBLIC):
            raise RuntimeError(f"in torch {torch.__version__}, FSDP2 runs only on CUDA; upgrade torch to use the CPU")
        model = Transformer.of(self.sizes)
        self._mesh = self.subgroups.mesh(1 if self.alone else self.ranks)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if self.on_gpu else MixedPrecisionPolicy()
        # Each moves to the device as it is sharded.
        for module in (*model.blocks, model):
            fully_shard(module, mesh=self._mesh, mp_policy=policy)
        # Alone, the rank holds whole weights, but its optimizer must still have only a shard's work.
        self._shards = [nn.Parameter(self._shard_of(each)) for each in model.parameters()] if self.alone else []
        return model

    def trained(self) -> Iterable[nn.Parameter]:
        return self._shards if self.alone else super().trained()

    def backpropagate(self, batch: torch.Tensor) -> torch.Tensor:
        loss = super().backpropagate(batch)
        if self.alone and self._shards[0].grad is None:
            for shard, gradient in zip(self._shards, gradients_of(self.model.parameters()), strict=True):
                shard.grad = self._shard_of(gradient)
        return loss

    def _shard_of(self, whole: torch.Tensor) -> torch.Tensor:
        assert isinstance(whole, DTensor)
        rows = math.ceil(len(whole) / self.ranks)
        shard = local(whole).detach()[self.rank * rows : (self.rank + 1) * rows].clone()
        return DTensor.from_local(shard, self._mesh, whole.placements, run_check=False)
