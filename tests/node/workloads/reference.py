"""The same training in one process, with no parallelism and none of the workloads' code for it."""

import math

import torch
from torch import nn
from torch.nn import functional

from pytest_fabric.node.workloads.moe import Experts
from pytest_fabric.node.workloads.transformer import Transformer


class PlainExperts(nn.Module):
    """The same weights, one expert at a time."""

    def __init__(self, hidden, experts):
        super().__init__()
        self.weights = Experts(hidden, [experts], 0, exchange=None)

    def forward(self, states):
        weights = self.weights
        tokens = weights.norm(states).flatten(0, 1)
        scores = weights.router(tokens).softmax(1)
        result = torch.zeros_like(tokens)
        for score, inward, outward in zip(scores.t(), weights.inward, weights.outward, strict=True):
            chosen = score.argsort(descending=True)[: math.ceil(2 * len(tokens) / scores.shape[1])]
            result[chosen] += score[chosen, None] * (functional.gelu(tokens[chosen] @ inward) @ outward)
        return result.view_as(states)


def losses(sizes, batches_by_replica, steps, optimizer_for):
    """By step, then by replica."""
    torch.manual_seed(0)
    model = Transformer.of(sizes)
    if "experts" in sizes:
        for block in model.blocks:
            block.feed_forward = PlainExperts(sizes["hidden"], sizes["experts"])
    optimizer, found = optimizer_for(model.parameters()), []
    for step in range(steps):
        optimizer.zero_grad()
        each = torch.stack([model(batches[step]) for batches in batches_by_replica])
        each.mean().backward()
        optimizer.step()
        found.append(each.tolist())
    return found
