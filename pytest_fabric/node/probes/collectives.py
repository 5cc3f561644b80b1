"""Time of a collective: one operation at a time for percentiles, or in queued batches as nccl-tests does."""

import torch
import torch.distributed as dist

from ..devices.base import LAUNCHES_PER_BATCH, Device, Operation
from .base import WHOLE_GROUP, wrong_data
from .operations import Contributions, build_collective
from .patterns import POISON

GRAPH_LIMIT = 2**20
"""Up to this many bytes an operation can take less time than Python needs to launch it.

Such an operation is therefore captured in a graph, unless the device rules that out for the current group.
"""

# Operations queued at once. With their events they stay well inside CUDA's launch queue, where a plain call takes more
# entries than a graph does.
_CAPTURED_BURST, _PLAIN_BURST = 100, 32


class CollectiveProbe:
    def __init__(self, device: Device, op: str, size: int, timing: str) -> None:
        self._device, self._timing = device, timing
        self._collective = build_collective(op, size, device.torch_device)
        self._is_captured = size <= GRAPH_LIMIT and device.group_allows_graphs
        self._token = token = torch.zeros(1, device=device.torch_device)  # A captured graph does not keep it alive.
        self._verifications = 0
        self._batches: dict[int, Operation] = {}
        self._line_up: Operation = lambda: dist.all_reduce(token)

    def verify(self) -> dict[str, str]:
        """One untimed operation on fresh data. The timed ones sum in place until they overflow."""
        collective = self._collective
        self._verifications += 1
        contributions = Contributions(self._verifications, dist.get_world_size())
        collective.received.fill_(POISON)
        contributions.of(dist.get_rank()).fill(collective.sent)
        self._batches.get(1, collective.run)()
        self._device.synchronize()
        patterns = collective.expected(contributions)
        parts = collective.received.chunk(len(patterns)) if patterns else ()
        wrong = sum(pattern.count_wrong(part) for pattern, part in zip(patterns, parts, strict=True))
        if wrong:
            return {WHOLE_GROUP: f"{wrong_data(wrong, collective.received.numel())} at rank {dist.get_rank()}"}
        return {}

    def warm_up(self) -> float:
        self._line_up()
        if self._is_captured:
            self._line_up = self._device.capture(self._line_up)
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
        self._line_up()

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
        # Uncaptured, the slowest to queue is sendrecv: a batch of messages, the line-up, and the two marks.
        self._begin(count if self._is_captured else (LAUNCHES_PER_BATCH + 2) * count)
        marks = []
        for _ in range(count):
            # A root that ran ahead would have its data waiting, and the others would see no latency at all.
            if not self._collective.waits_for_all:
                self._line_up()
            start = self._device.mark()
            run()
            marks.append((start, self._device.mark()))
        self._device.synchronize()
        return [self._device.seconds_between(start, end) for start, end in marks]
