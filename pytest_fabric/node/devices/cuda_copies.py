"""Copy-engine transfers between GPUs, or a GPU and pinned host memory, timed as nvbandwidth times them."""

import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .base import HOST, FlowBuffers, NoPeerAccess, ends_of

# This is at least 100 us at any GPU's clock rate: longer than Python takes to queue one call.
_CYCLES_PER_LAUNCH = 300_000
_LAUNCHES_PER_MARKED_COPY = 3
"""The three calls are the copy, its event, and the change of the current streams."""


class BufferAllocator:
    """Allocates the buffers of copies: on a GPU, or pinned in the host memory nearest to it."""

    def __init__(self, near_cpus: list[list[int]]) -> None:
        """`near_cpus` lists, for each GPU, the CPUs of its NUMA node."""
        self._near_cpus = near_cpus
        # torch keeps freed pinned memory too, but would hand it out for a GPU on another NUMA node.
        self._pinned: dict[tuple[int, int, int], torch.Tensor] = {}

    def allocate(self, flows: list[str], elements: int) -> list[FlowBuffers]:
        taken: Counter[int] = Counter()

        def buffer(end: str, flow: str) -> torch.Tensor:
            if end != HOST:
                return torch.empty(elements, dtype=torch.int32, device=torch.device("cuda", int(end)))
            [gpu] = gpus_of(flow)
            taken[gpu] += 1
            if (key := (gpu, elements, taken[gpu])) not in self._pinned:
                with _running_on(self._near_cpus[gpu]):
                    self._pinned[key] = torch.empty(elements, dtype=torch.int32, pin_memory=True)
            return self._pinned[key]

        return [FlowBuffers(flow, *(buffer(end, flow) for end in ends_of(flow))) for flow in flows]


def gpus_of(flow: str) -> list[int]:
    """Return the GPUs at the ends of a flow, with the source first."""
    return [int(end) for end in ends_of(flow) if end != HOST]


@contextmanager
def _running_on(cpus: list[int]) -> Iterator[None]:
    """Pinned pages come from the NUMA node of the CPU that asks for them."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed.intersection(cpus) or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def hold_stream(launches: int) -> None:
    torch.cuda._sleep(launches * _CYCLES_PER_LAUNCH)


class CudaCopies:
    """One flow, or the two directions of one link."""

    def __init__(self, flows: list[str], elements: int, allocator: BufferAllocator) -> None:
        _require_peer_access(flows)
        self._gpus = sorted({gpu for flow in flows for gpu in gpus_of(flow)})
        self.flow_buffers = allocator.allocate(flows, elements)
        # A peer copy runs on the source's current stream, and blocks the destination's. Flows that meet at a GPU
        # would take turns unless each had a stream of its own on both its GPUs. The first is the one that is timed.
        self._streams = [[torch.cuda.Stream(gpu) for gpu in gpus_of(flow)] for flow in flows]

    def time(self, repeats: int) -> dict[str, float]:
        if not self.flow_buffers:
            return {}
        queues = self._begin(len(self.flow_buffers) * (repeats + 3))
        # Every clock starts before any timed copy is queued. Flows that take turns then read slow, not full speed.
        starts = [_mark(streams[0]) for streams in self._streams]
        ends = []
        for buffers, streams in queues:
            _copy(buffers, streams, repeats)
            ends.append(_mark(streams[0]))
        self._synchronize()
        timed = zip(self.flow_buffers, starts, ends, strict=True)
        return {buffers.flow: start.elapsed_time(end) / 1000 / repeats for buffers, start, end in timed}

    def _begin(self, launches: int) -> list[tuple[FlowBuffers, list[torch.cuda.Stream]]]:
        """Hold every flow back while the host queues that many calls."""
        self._synchronize()  # The buffers were filled on other streams.
        queues = list(zip(self.flow_buffers, self._streams, strict=True))
        with torch.cuda.stream(self._streams[0][0]):
            hold_stream(launches)
        gate = _mark(self._streams[0][0])
        for buffers, streams in queues:
            streams[0].wait_event(gate)
            _copy(buffers, streams, 1)  # As in nvbandwidth, one untimed copy wakes the idle link.
        return queues

    def _synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


class CudaCopiesAtOnce(CudaCopies):
    """Flows on all of a node's GPUs. A flow gains nothing from what it copies after another has finished."""

    def time(self, repeats: int) -> dict[str, float]:
        if not self.flow_buffers:
            return {}
        queues = self._begin(len(self.flow_buffers) * (repeats + 3) * _LAUNCHES_PER_MARKED_COPY)
        # Events of different GPUs cannot be compared, so the clocks start together: when every link is awake.
        clocks = [streams[0] for streams in self._streams]
        for stream in clocks[1:]:
            clocks[0].wait_event(_mark(stream))
        gate = _mark(clocks[0])
        for stream in clocks[1:]:
            stream.wait_event(gate)
        marks = [[_mark(stream)] for stream in clocks]
        # The flows' copies are queued in turn. If queueing outlasts the hold, all slow down and none gets a head start.
        for _ in range(repeats):
            for (buffers, streams), own in zip(queues, marks, strict=True):
                _copy(buffers, streams, 1)
                own.append(_mark(streams[0]))
        self._synchronize()
        arrivals = [[start.elapsed_time(end) / 1000 for end in ends] for start, *ends in marks]
        overlap = min(each[-1] for each in arrivals)
        return {
            buffers.flow: _seconds_per_copy(each, overlap)
            for buffers, each in zip(self.flow_buffers, arrivals, strict=True)
        }


def _seconds_per_copy(arrivals: list[float], overlap: float) -> float:
    """Return the slower of two means: over the copies that arrived while all flows ran (at least one), and over all."""
    count = max(1, bisect_right(arrivals, overlap))
    return max(arrivals[count - 1] / count, arrivals[-1] / len(arrivals))


def _mark(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def _copy(buffers: FlowBuffers, streams: list[torch.cuda.Stream], repeats: int) -> None:
    assert buffers.source is not None
    assert buffers.destination is not None
    with ExitStack() as current:
        for stream in streams:
            current.enter_context(torch.cuda.stream(stream))
        for _ in range(repeats):
            buffers.destination.copy_(buffers.source, non_blocking=True)


def _require_peer_access(flows: list[str]) -> None:
    # Without peer access the copy still succeeds, through host memory, and would be taken for a peer path.
    def lacks_access(gpus: list[int]) -> bool:
        return len(gpus) == 2 and not all(torch.cuda.can_device_access_peer(*each) for each in (gpus, gpus[::-1]))

    if lacking := [flow for flow in flows if lacks_access(gpus_of(flow))]:
        raise NoPeerAccess(lacking)
