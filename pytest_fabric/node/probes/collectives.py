"""Times a collective: one operation at a time for percentiles, or in queued batches as nccl-tests does.

`build_collective` defines the seven operations: their buffers, sized as in nccl-tests, and the data they must deliver.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from ..devices.base import LAUNCHES_PER_BATCH, Device, Operation
from .base import WHOLE_GROUP, wrong_data
from .patterns import POISON, Pattern

GRAPH_LIMIT = 2**20
"""Up to this many bytes an operation can take less time than Python needs to launch it.

Such an operation is therefore captured in a graph, unless the device rules that out for the current group.
"""

# This many operations are queued at once. With their events they fit well inside CUDA's launch queue, where a plain
# call takes more entries than a graph does.
_CAPTURED_BURST, _PLAIN_BURST = 100, 32

_ROOT = 0

# The values are small enough that a sum over 10,000 ranks is exact in float32.
_POSITION_VALUES, _RANK_VALUES = 1021, 509


class CollectiveProbe:
    def __init__(self, device: Device, op: str, size: int, timing: str) -> None:
        self._device, self._timing = device, timing
        self._collective = build_collective(op, size, device.torch_device)
        self._is_captured = size <= GRAPH_LIMIT and device.group_allows_graphs
        self._token = token = torch.zeros(1, device=device.torch_device)  # A captured graph does not keep it alive.
        self._verifications = 0
        self._batches: dict[int, Operation] = {}
        self._align_ranks: Operation = lambda: dist.all_reduce(token)

    def verify(self) -> dict[str, str]:
        """Check one untimed operation on fresh data. The timed ones cannot be checked: their sums overflow."""
        collective = self._collective
        self._verifications += 1
        inputs = RankInputs(self._verifications, dist.get_world_size())
        collective.received.fill_(POISON)
        inputs.of(dist.get_rank()).fill(collective.sent)
        self._batches.get(1, collective.run)()
        self._device.synchronize()
        patterns = collective.expected(inputs)
        parts = collective.received.chunk(len(patterns)) if patterns else ()
        wrong = sum(pattern.count_wrong(part) for pattern, part in zip(patterns, parts, strict=True))
        if wrong:
            return {WHOLE_GROUP: f"{wrong_data(wrong, collective.received.numel())} at rank {dist.get_rank()}"}
        return {}

    def warm_up(self) -> float:
        self._align_ranks()
        if self._is_captured:
            self._align_ranks = self._device.capture(self._align_ranks)
        return self._time_batch(1)

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        if self._timing == "batch":
            return {WHOLE_GROUP: [self._time_batch(repeats) for _ in range(count)]}
        most = _CAPTURED_BURST if self._is_captured else _PLAIN_BURST
        bursts = (self._time_each(min(most, count - done)) for done in range(0, count, most))
        return {WHOLE_GROUP: [seconds for burst in bursts for seconds in burst]}

    def _batch(self, repeats: int) -> Operation:
        if repeats not in self._batches:
            run = self._collective.run

            def batch() -> None:
                for _ in range(repeats):
                    run()

            self._batches[repeats] = self._device.capture(batch) if self._is_captured else batch
        return self._batches[repeats]

    def _begin(self, launches: int) -> None:
        self._device.barrier()
        self._device.hold(launches + 2)
        # The holds end at different moments; this makes the ranks' devices start together.
        self._align_ranks()

    def _time_batch(self, repeats: int) -> float:
        batch = self._batch(repeats)
        self._begin(1 if self._is_captured else LAUNCHES_PER_BATCH * repeats)
        start = self._device.mark()
        batch()
        end = self._device.mark()
        self._device.synchronize()
        return self._device.seconds_between(start, end) / repeats

    def _time_each(self, count: int) -> list[float]:
        run = self._batch(1)
        # Without a graph, sendrecv is the slowest to queue: a batch of messages, the alignment, and two marks.
        self._begin(count if self._is_captured else (LAUNCHES_PER_BATCH + 2) * count)
        marks = []
        for _ in range(count):
            # A root that ran ahead would have its data waiting, and the others would see no latency at all.
            if not self._collective.waits_for_all:
                self._align_ranks()
            start = self._device.mark()
            run()
            marks.append((start, self._device.mark()))
        self._device.synchronize()
        return [self._device.seconds_between(start, end) for start, end in marks]


@dataclass(frozen=True)
class RankInputs:
    """The data that each rank contributes to one verified operation."""

    salt: int
    ranks: int

    def of(self, rank: int, start: int = 0) -> Pattern:
        return Pattern(self.salt, _POSITION_VALUES, shift=1 + rank % _RANK_VALUES, start=start)

    def summed(self, start: int = 0) -> Pattern:
        shift = sum(self.of(rank).shift for rank in range(self.ranks))
        return replace(self.of(0, start), scale=self.ranks, shift=shift)


@dataclass(frozen=True)
class CollectiveOperation:
    sent: torch.Tensor
    received: torch.Tensor
    """This is the same tensor as `sent` if torch works in place."""
    run: Operation
    expected: Callable[[RankInputs], list[Pattern]]
    """Gives the pattern for each equal part of `received` on this rank, or none if nothing arrives here."""
    waits_for_all: bool = True
    """Whether no rank can finish before every rank has started."""


def build_collective(op: str, size: int, device: torch.device) -> CollectiveOperation:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole = size // 4
    share = size // ranks // 16 * 4

    def buffer(elements: int) -> torch.Tensor:
        return torch.empty(elements, dtype=torch.float32, device=device)

    if op == "all_reduce":
        data = buffer(whole)
        return CollectiveOperation(data, data, lambda: dist.all_reduce(data), lambda inputs: [inputs.summed()])
    if op == "broadcast":
        data = buffer(whole)
        return CollectiveOperation(
            data, data, lambda: dist.broadcast(data, _ROOT), lambda inputs: [inputs.of(_ROOT)], False
        )
    if op == "reduce":
        data = buffer(whole)
        return CollectiveOperation(
            data,
            data,
            lambda: dist.reduce(data, _ROOT),
            lambda inputs: [inputs.summed()] if rank == _ROOT else [],
            False,
        )
    if op == "all_gather":
        sent, received = buffer(share), buffer(share * ranks)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return CollectiveOperation(
            sent, received, lambda: gather(received, sent), lambda inputs: [*map(inputs.of, range(ranks))]
        )
    if op == "reduce_scatter":
        sent, received = buffer(share * ranks), buffer(share)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return CollectiveOperation(
            sent, received, lambda: scatter(received, sent), lambda inputs: [inputs.summed(rank * share)]
        )
    if op == "all_to_all":
        sent, received = buffer(share * ranks), buffer(share * ranks)
        return CollectiveOperation(
            sent,
            received,
            lambda: dist.all_to_all_single(received, sent),
            lambda inputs: [inputs.of(peer, rank * share) for peer in range(ranks)],
        )
    if op == "sendrecv":
        sent, received = buffer(whole), buffer(whole)
        before, after = (rank - 1) % ranks, (rank + 1) % ranks
        ring = [dist.P2POp(dist.irecv, received, before), dist.P2POp(dist.isend, sent, after)]
        return CollectiveOperation(sent, received, lambda: exchange(ring), lambda inputs: [inputs.of(before)], False)
    raise ValueError(f"unknown operation {op}")


def exchange(messages: list[dist.P2POp]) -> None:
    # NCCL runs these on a stream of its own. Waiting makes the timed stream follow it.
    for work in dist.batch_isend_irecv(messages):
        work.wait()
