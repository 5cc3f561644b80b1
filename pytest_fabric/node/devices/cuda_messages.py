"""NCCL messages between the two ranks of a group, one batch for each, as in nccl-tests' sendrecv."""

import torch
import torch.distributed as dist

from .base import Device, Lane, ends_of

# Messages queued at once. With the events that torch puts around each, they stay inside CUDA's launch queue.
_BURST = 64
# Python needs longer for a batch than for a plain call.
_LAUNCHES_PER_BATCH = 3


class CudaMessages:
    """The receiver times a flow: a send can be over before its data has arrived.

    In duplex a rank's send and receive are one kernel, so the directions cannot be timed apart. Each figure is then
    the time to exchange one message each way, which the slower direction sets: it is a floor on the rate of both, and
    only a flow on its own shows which one is slow.
    """

    def __init__(self, device: Device, flows: list[str], elements: int) -> None:
        self._device = device
        self._token = torch.zeros(1, device=device.torch_device)
        self._batch: list[dist.P2POp] = []
        self.lanes: list[Lane] = []
        me = str(dist.get_rank())
        for flow in flows:
            source, destination = ends_of(flow)
            buffer = torch.empty(elements, dtype=torch.int32, device=device.torch_device)
            if me == source:
                self.lanes.append(Lane(flow, buffer, None))
                self._batch.append(dist.P2POp(dist.isend, buffer, int(destination)))
            else:
                self.lanes.append(Lane(flow, None, buffer))
                self._batch.append(dist.P2POp(dist.irecv, buffer, int(source)))

    def time(self, repeats: int) -> dict[str, float]:
        seconds = sum(self._time_burst(min(_BURST, repeats - done)) for done in range(0, repeats, _BURST))
        return {lane.flow: seconds / repeats for lane in self.lanes if lane.destination is not None}

    def _time_burst(self, count: int) -> float:
        self._device.hold(_LAUNCHES_PER_BATCH * (count + 2))
        # The holds end at different moments. Past this, both ranks have queued everything.
        dist.all_reduce(self._token)
        start = self._device.mark()
        # Again, or the peer could fill NCCL's buffers before this clock started. Its latency is timed, once a burst.
        dist.all_reduce(self._token)
        for _ in range(count):
            for work in dist.batch_isend_irecv(self._batch):
                work.wait()  # Makes the timed stream follow NCCL's own. The host goes on.
        end = self._device.mark()
        self._device.synchronize()
        return self._device.seconds_between(start, end)
