"""NCCL messages between the two ranks of a group, one batch for each, as in nccl-tests' sendrecv."""

import math

import torch
import torch.distributed as dist

from .base import LAUNCHES_PER_BATCH, Device, FlowBuffers, ends_of

# This many messages are queued at once. With the events that torch puts around each, they fit CUDA's launch queue.
_BURST = 64

_FILLER_SECONDS = 2e-3
"""How long an untimed message should take: several times longer than it takes to queue."""
_FIRST_FILLER, _LARGEST_FILLER = 2**22, 2**26
"""These sizes are in elements, and equal 16 MiB and 256 MiB."""


class CudaMessages:
    """The receiver times a flow: a send can be over before its data has arrived.

    In duplex a rank's send and receive are one kernel, so the directions cannot be timed apart. Each figure is then
    the time to exchange one message each way, which the slower direction sets: it is a floor on the rate of both, and
    only a flow on its own shows which one is slow.
    """

    def __init__(self, device: Device, flows: list[str], elements: int) -> None:
        self._device = device
        self._token = torch.zeros(1, device=device.torch_device)
        self.flow_buffers, self._batch = _allocate(flows, elements, device.torch_device)

    def time(self, repeats: int) -> dict[str, float]:
        seconds = 0.0
        for done in range(0, repeats, _BURST):
            count = min(_BURST, repeats - done)
            self._hold(_launches_for(count))
            seconds += self._time_burst(self._batch, count)
        return {buffers.flow: seconds / repeats for buffers in self.flow_buffers if buffers.destination is not None}

    def _hold(self, launches: int) -> None:
        self._device.hold(launches)

    def _time_burst(self, batch: list[dist.P2POp], count: int) -> float:
        """Return the seconds that `count` batches take. The caller must have put a hold on the stream."""
        # The holds end at different moments. Past this, both ranks have queued everything.
        dist.all_reduce(self._token)
        start = self._device.mark()
        # This keeps the peer from filling NCCL's buffers before the clock starts. Its latency counts once per burst.
        dist.all_reduce(self._token)
        for _ in range(count):
            for work in dist.batch_isend_irecv(batch):
                work.wait()  # This makes the timed stream wait for NCCL's stream. The host does not block.
        end = self._device.mark()
        self._device.synchronize()
        return self._device.seconds_between(start, end)


class CudaMessagesAtOnce(CudaMessages):
    """Sends untimed messages, the filler, for as long as the stream is held.

    With small messages the holds take longer than the bursts. If the flows were idle in them, groups that share a link
    would take turns on it, and each would read the full rate.
    """

    def __init__(self, device: Device, flows: list[str], elements: int) -> None:
        super().__init__(device, flows, elements)
        self._time_burst(self._batch, 1)  # NCCL connects on first use, which must not count below.
        filler_elements = min(elements, _FIRST_FILLER)
        while True:
            _, self._filler = _allocate(flows, filler_elements, device.torch_device)
            seconds = self._mean_of_ranks(min(self._time_filler() for _ in range(2)))
            if seconds >= _FILLER_SECONDS or filler_elements >= _LARGEST_FILLER:
                break
            filler_elements = min(4 * filler_elements, _LARGEST_FILLER)
        held_launches = max(seconds, _FILLER_SECONDS) / self._mean_of_ranks(self._time_held_launch())
        # The hold begins only when the filler is queued, so each message must also cover its own launch.
        self._launches_per_filler = max(1.0, held_launches - LAUNCHES_PER_BATCH)

    def _hold(self, launches: int) -> None:
        # NCCL's own stream waits only for what is queued before it, so the filler runs beside the spinning kernel.
        count = math.ceil(launches / self._launches_per_filler)
        works = [work for _ in range(count) for work in dist.batch_isend_irecv(self._filler)]
        self._device.hold(launches)
        for work in works:
            work.wait()

    def _time_filler(self) -> float:
        self._device.hold(_launches_for(1))
        return self._time_burst(self._filler, 1)

    def _time_held_launch(self) -> float:
        """Return the seconds that the hold lasts for each launch, which depends on the GPU's clock rate."""
        launches = _launches_for(1)
        self._device.hold(launches)  # This first hold hides the time that the next calls take to queue.
        start = self._device.mark()
        self._device.hold(launches)
        end = self._device.mark()
        self._device.synchronize()
        return self._device.seconds_between(start, end) / launches

    def _mean_of_ranks(self, seconds: float) -> float:
        """Average a time over both ranks, so that they choose the same filler and their messages match."""
        total = torch.full((1,), seconds, device=self._device.torch_device)
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()


def _launches_for(count: int) -> int:
    """Return the launches needed for a burst of that many messages, including the calls around it."""
    return LAUNCHES_PER_BATCH * (count + 2)


def _allocate(flows: list[str], elements: int, device: torch.device) -> tuple[list[FlowBuffers], list[dist.P2POp]]:
    """Return this rank's buffer for each flow, and the batch that sends or receives them all once."""
    flow_buffers, batch = [], []
    for flow in flows:
        source, destination = ends_of(flow)
        buffer = torch.empty(elements, dtype=torch.int32, device=device)
        if source == str(dist.get_rank()):
            flow_buffers.append(FlowBuffers(flow, buffer, None))
            batch.append(dist.P2POp(dist.isend, buffer, int(destination)))
        else:
            flow_buffers.append(FlowBuffers(flow, None, buffer))
            batch.append(dist.P2POp(dist.irecv, buffer, int(source)))
    return flow_buffers, batch
