"""`tensor_parallel-v1`: ranks share each block's heads and feed-forward units, and add up their activations."""

import math
import warnings

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

from .base import Workload, gradients_of, reduce_gradients
from .dtensor import local
from .transformer import Block, Transformer


class TensorParallel(Workload):
    def ranks_per_batch(self) -> int:
        return self.degree("heads")

    def build(self) -> nn.Module:
        degree = self.ranks_per_batch()
        meshed = 1 if self.alone else degree
        mesh = self.subgroups.mesh(meshed)
        self._replicas = None if self.alone else self.subgroups.replicas(degree)
        # DTensor needs equal shards.
        heads = math.ceil(self.sizes["heads"] / degree) * meshed
        model = Transformer.of(self.sizes)
        for index, block in enumerate(list(model.blocks)):
            assert isinstance(block, Block)
            model.blocks[index] = DivisibleBlock(block, heads).to(self.torch_device)
            if meshed == 1 and torch.__version__ < "2.8":
                continue  # Older DTensor cannot multiply matrices on a mesh of one.
            plan = {
                "query_key_value": ColwiseParallel(),
                "attention_out": RowwiseParallel(),
                "widen": ColwiseParallel(),
                "narrow": RowwiseParallel(),
            }
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "DTensor random operators")  # The model uses none.
                parallelize_module(model.blocks[index], mesh, plan)
        return model.to(self.torch_device)

    def backpropagate(self, batch: torch.Tensor) -> torch.Tensor:
        loss = super().backpropagate(batch)
        if self._replicas is not None:
            gradients = [local(gradient) for gradient in gradients_of(self.model.parameters())]
            reduce_gradients(gradients, self._replicas, self._replicas.size())
        return loss


class DivisibleBlock(nn.Module):
    """A block's weights, ordered by head and cut or padded to that many heads.

    Padding is zero on the way in and on the way out, so it gets no gradient and the block's function is unchanged.
    """

    def __init__(self, block: Block, heads: int) -> None:
        super().__init__()
        norm, widen, _, narrow = block.feed_forward
        assert isinstance(widen, nn.Linear)
        assert isinstance(narrow, nn.Linear)
        self._head_size = widen.in_features // block.heads
        width = heads * self._head_size
        fused = block.query_key_value
        by_head = torch.arange(fused.out_features).view(3, block.heads, -1).transpose(0, 1).flatten()
        self.attention_norm, self.feed_forward_norm = block.attention_norm, norm
        self.query_key_value = _linear(fused.weight[by_head], fused.bias[by_head], outputs=3 * width)
        self.attention_out = _linear(block.attention_out.weight, block.attention_out.bias, inputs=width)
        self.widen = _linear(widen.weight, widen.bias, outputs=4 * width)
        self.narrow = _linear(narrow.weight, narrow.bias, inputs=4 * width)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        batch, sequence, _ = states.shape
        projected = self.query_key_value(self.attention_norm(states))
        query, key, value = projected.view(batch, sequence, -1, 3, self._head_size).permute(3, 0, 2, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(states, self.narrow(functional.gelu(self.widen(self.feed_forward_norm(states)))))


def _linear(weight: torch.Tensor, bias: torch.Tensor, inputs: int = 0, outputs: int = 0) -> nn.Linear:
    linear = nn.Linear(inputs or weight.shape[1], outputs or weight.shape[0], device="meta")
    rows, columns = linear.out_features - weight.shape[0], linear.in_features - weight.shape[1]
    linear.weight = nn.Parameter(functional.pad(weight.detach(), (0, columns, 0, rows)))
    linear.bias = nn.Parameter(functional.pad(bias.detach(), (0, rows)))
    return linear
