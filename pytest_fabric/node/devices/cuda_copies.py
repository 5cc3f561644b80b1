"""Copy-engine transfers between two GPUs, or a GPU and pinned host memory, timed as nvbandwidth times them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .base import HOST, Lane, Unusable, ends_of

# At least 100 us at any GPU's clock rate: longer than Python takes to queue one call.
_CYCLES_PER_LAUNCH = 300_000


def hold_stream(launches: int) -> None:
    torch.cuda._sleep(launches * _CYCLES_PER_LAUNCH)


class CudaCopies:
    def __init__(self, flows: list[str], elements: int, rank: int, near_cpus: list[int]) -> None:
        ends = ends_of(flows[0])
        self._gpus = [int(end) for end in ends if end != HOST]
        # A peer copy needs both GPUs in one process. Rank 0 does them all, so only it opens extra contexts.
        if rank != (self._gpus[0] if HOST in ends else 0):
            flows = []
        if flows and HOST not in ends:
            _require_peer_access(flows, *self._gpus)
        self.lanes = [Lane(flow, *(_buffer(end, elements, near_cpus) for end in ends_of(flow))) for flow in flows]
        # A peer copy runs on the source's current stream, and blocks the destination's. Opposite copies would
        # take turns unless each had a stream of its own on both GPUs. The first is the one that is timed.
        self._streams = [[torch.cuda.Stream(int(end)) for end in ends_of(flow) if end != HOST] for flow in flows]

    def time(self, repeats: int) -> dict[str, float]:
        if not self.lanes:
            return {}
        self._synchronize()  # The buffers were filled on other streams.
        lanes = list(zip(self.lanes, self._streams, strict=True))
        with torch.cuda.stream(self._streams[0][0]):
            hold_stream(len(lanes) * (repeats + 3))
        gate = _mark(self._streams[0][0])
        for lane, streams in lanes:
            streams[0].wait_event(gate)
            _copy(lane, streams, 1)  # Untimed, as in nvbandwidth: the link has been idle.
        # Every clock starts before any timed copy is queued. Flows that take turns then read slow, not full speed.
        starts = [_mark(streams[0]) for streams in self._streams]
        ends = []
        for lane, streams in lanes:
            _copy(lane, streams, repeats)
            ends.append(_mark(streams[0]))
        self._synchronize()
        timed = zip(self.lanes, starts, ends, strict=True)
        return {lane.flow: start.elapsed_time(end) / 1000 / repeats for lane, start, end in timed}

    def _synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


def _mark(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def _copy(lane: Lane, streams: list[torch.cuda.Stream], repeats: int) -> None:
    assert lane.source is not None
    assert lane.destination is not None
    with ExitStack() as current:
        for stream in streams:
            current.enter_context(torch.cuda.stream(stream))
        for _ in range(repeats):
            lane.destination.copy_(lane.source, non_blocking=True)


def _require_peer_access(flows: list[str], a: int, b: int) -> None:
    # Without it the copy still succeeds, through host memory, and would be taken for a peer path.
    if not (torch.cuda.can_device_access_peer(a, b) and torch.cuda.can_device_access_peer(b, a)):
        raise Unusable(dict.fromkeys(flows, "no peer access"))


def _buffer(end: str, elements: int, near_cpus: list[int]) -> torch.Tensor:
    if end != HOST:
        return torch.empty(elements, dtype=torch.int32, device=torch.device("cuda", int(end)))
    with _running_on(near_cpus):
        return torch.empty(elements, dtype=torch.int32, pin_memory=True)


@contextmanager
def _running_on(cpus: list[int]) -> Iterator[None]:
    """Pinned pages come from the NUMA node of the CPU that asks for them."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed.intersection(cpus) or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
