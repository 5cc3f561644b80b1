"""`moe-v1`: each rank holds some of every block's experts, and tokens travel to them and back by all-to-all."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.nn import functional

from .base import Workload, gradients_of, reduce_gradients, shares
from .transformer import Transformer

_EXPERTS_PER_TOKEN = 2

Exchange = Callable[[torch.Tensor, list[int], list[int]], torch.Tensor]
"""Takes rows, how many to receive from each rank, and how many to send to each."""


class Experts(nn.Module):
    """Each expert chooses a fixed number of tokens, so traffic is the same at every step and the host never waits."""

    def __init__(self, hidden: int, counts: list[int], place: int, exchange: Exchange) -> None:
        """`counts` gives the number of experts on each rank, and `place` is this rank's index in it."""
        super().__init__()
        self._counts, self._held, self._exchange = counts, counts[place], exchange
        self.norm = nn.LayerNorm(hidden)
        self.router = nn.Linear(hidden, sum(counts), bias=False)
        # Each expert has its own seed, so that the model is the same however the ranks divide it.
        seeds = torch.randint(2**31, (sum(counts),)).split(counts)[place].tolist()
        weights = [torch.randn(2, hidden, hidden, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        self.inward, self.outward = (
            nn.Parameter(torch.stack([pair[side] for pair in weights]) / math.sqrt(hidden)) for side in (0, 1)
        )

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(states).flatten(0, 1)
        scores = self.router(tokens)
        (count, experts), ranks, hidden = scores.shape, len(self._counts), tokens.shape[1]
        capacity = min(count, math.ceil(_EXPERTS_PER_TOKEN * count / experts))
        gates, chosen = scores.softmax(1).t().topk(capacity)
        theirs, ours = [each * capacity for each in self._counts], [self._held * capacity] * ranks
        # The scores have autocast's type, in which the tokens travel.
        arrived = self._exchange(tokens.to(scores.dtype).index_select(0, chosen.flatten()), ours, theirs)
        by_expert = arrived.view(ranks, self._held, capacity, hidden).transpose(0, 1).flatten(1, 2)
        results = torch.bmm(functional.gelu(torch.bmm(by_expert, self.inward)), self.outward)
        by_rank = results.view(self._held, ranks, capacity, hidden).transpose(0, 1).reshape(-1, hidden)
        weighted = self._exchange(by_rank.contiguous(), theirs, ours) * gates.reshape(-1, 1)
        return torch.zeros_like(tokens).index_add(0, chosen.flatten(), weighted.to(tokens.dtype)).view_as(states)


class Moe(Workload):
    def build(self) -> nn.Module:
        degree = self.degree("experts")
        exchange: Exchange = _exchange_locally
        if not self.alone:
            exchange = partial(all_to_all_single_autograd, group=self.subgroups.consecutive(degree))
            self._replicas = self.subgroups.replicas(degree)
        model, counts = Transformer.of(self.sizes), shares(self.sizes["experts"], degree)
        layers = [Experts(self.sizes["hidden"], counts, self.rank % degree, exchange) for _ in model.blocks]
        for block, experts in zip(model.blocks, layers, strict=True):
            block.feed_forward = experts
        model.to(self.torch_device)
        self._experts = [weight for experts in layers for weight in (experts.inward, experts.outward)]
        self._shared = [each for each in model.parameters() if all(each is not other for other in self._experts)]
        return model

    def backpropagate(self, batch: torch.Tensor) -> torch.Tensor:
        loss = super().backpropagate(batch)
        reduce_gradients(gradients_of(self._shared), None if self.alone else dist.group.WORLD, self.ranks)
        # An expert's gradient is already the sum over the ranks that sent it tokens.
        reduce_gradients(gradients_of(self._experts), None if self.alone else self._replicas, self.ranks)
        return loss


def _exchange_locally(rows: torch.Tensor, receive: list[int], send: list[int]) -> torch.Tensor:
    """Stand in for the all-to-all: return as many of the rank's own rows as would have arrived."""
    wanted = sum(receive)
    return rows[:wanted] if wanted <= len(rows) else rows.repeat(math.ceil(wanted / len(rows)), 1)[:wanted]
