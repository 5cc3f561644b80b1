"""The seven collectives: their buffers as nccl-tests sizes them, and the data that each must deliver."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from ..devices.base import Operation
from .patterns import Pattern

_ROOT = 0

# Small enough that a sum over 10,000 ranks is exact in float32.
_POSITION_VALUES, _RANK_VALUES = 1021, 509


@dataclass(frozen=True)
class Contributions:
    """What the ranks put in."""

    salt: int
    ranks: int

    def of(self, rank: int, start: int = 0) -> Pattern:
        return Pattern(self.salt, _POSITION_VALUES, shift=1 + rank % _RANK_VALUES, start=start)

    def summed(self, start: int = 0) -> Pattern:
        shift = sum(self.of(rank).shift for rank in range(self.ranks))
        return replace(self.of(0, start), scale=self.ranks, shift=shift)


@dataclass(frozen=True)
class Collective:
    sent: torch.Tensor
    received: torch.Tensor
    """The same tensor as `sent`, where torch works in place."""
    run: Operation
    expected: Callable[[Contributions], list[Pattern]]
    """What `received` must hold on this rank, in equal parts. Empty where nothing arrives."""
    waits_for_all: bool = True
    """Whether no rank can finish before every rank has started."""


def build_collective(op: str, size: int, device: torch.device) -> Collective:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole = size // 4
    share = size // ranks // 16 * 4

    def buffer(elements: int) -> torch.Tensor:
        return torch.empty(elements, dtype=torch.float32, device=device)

    if op == "all_reduce":
        data = buffer(whole)
        return Collective(data, data, lambda: dist.all_reduce(data), lambda put: [put.summed()])
    if op == "broadcast":
        data = buffer(whole)
        return Collective(data, data, lambda: dist.broadcast(data, _ROOT), lambda put: [put.of(_ROOT)], False)
    if op == "reduce":
        data = buffer(whole)
        return Collective(
            data, data, lambda: dist.reduce(data, _ROOT), lambda put: [put.summed()] * (rank == _ROOT), False
        )
    if op == "all_gather":
        sent, received = buffer(share), buffer(share * ranks)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return Collective(sent, received, lambda: gather(received, sent), lambda put: [*map(put.of, range(ranks))])
    if op == "reduce_scatter":
        sent, received = buffer(share * ranks), buffer(share)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return Collective(sent, received, lambda: scatter(received, sent), lambda put: [put.summed(rank * share)])
    if op == "all_to_all":
        sent, received = buffer(share * ranks), buffer(share * ranks)
        return Collective(
            sent,
            received,
            lambda: dist.all_to_all_single(received, sent),
            lambda put: [put.of(peer, rank * share) for peer in range(ranks)],
        )
    if op == "sendrecv":
        sent, received = buffer(whole), buffer(whole)
        before, after = (rank - 1) % ranks, (rank + 1) % ranks
        ring = [dist.P2POp(dist.irecv, received, before), dist.P2POp(dist.isend, sent, after)]
        return Collective(sent, received, lambda: exchange(ring), lambda put: [put.of(before)], False)
    raise ValueError(f"unknown operation {op}")


def exchange(messages: list[dist.P2POp]) -> None:
    # NCCL runs these on a stream of its own. Waiting makes the timed stream follow it.
    for work in dist.batch_isend_irecv(messages):
        work.wait()
