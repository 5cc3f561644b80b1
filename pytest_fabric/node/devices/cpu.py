"""The CPU with gloo. Its calls finish before they return, so the host's clock times them."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import torch
import torch.distributed as dist

from .base import HOST, Lane, Operation, Transfer, check_arithmetic, ends_of
from .nccl_logging import NetworkPath

SIGNAL_TAG = 1
"""For messages that carry no data."""


class CpuDevice:
    backend = "gloo"
    torch_device = torch.device("cpu")
    is_gpu = False
    group_allows_graphs = True

    def __init__(self, rank: int) -> None:
        self._rank = rank
        check_arithmetic(self.torch_device)

    def describe(self) -> dict[str, str | None]:
        return {}

    def require_backend(self) -> None:
        """gloo starts with each group."""

    def use_in_this_thread(self) -> None:
        """A thread has no current CPU device to set."""

    def before_group(self) -> None:
        """This device keeps no state about a group."""

    def group_joined(self) -> None:
        """This device keeps no state about a group."""

    def group_left(self) -> None:
        """This device keeps no state about a group."""

    def network_paths(self) -> list[NetworkPath]:
        return []  # gloo does not log its connections.

    def mark(self) -> float:
        return time.perf_counter()

    def seconds_between(self, start: float, end: float) -> float:
        return end - start

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def barrier(self) -> None:
        dist.barrier()

    def hold(self, launches: int) -> None:
        """Nothing is ever queued."""

    def capture(self, operation: Operation) -> Operation:
        return operation

    def transfer(self, flows: list[str], elements: int) -> Transfer:
        if HOST in ends_of(flows[0]):
            return MemoryCopies([flow for flow in flows if str(self._rank) in ends_of(flow)], elements)
        return self.messages(flows, elements)

    def transfer_at_once(self, flows: list[str], elements: int) -> Transfer:
        if HOST in ends_of(flows[0]):
            return MemoryCopiesAtOnce(flows if self._rank == 0 else [], elements)
        return GlooMessagesAtOnce(flows, elements)

    def messages(self, flows: list[str], elements: int) -> Transfer:
        return GlooMessages(flows, elements)

    def messages_at_once(self, flows: list[str], elements: int) -> Transfer:
        return self.messages(flows, elements)  # There is no hold, so they never pause.

    def release_memory(self) -> None:
        """Freed tensors are not cached."""


class MemoryCopies:
    """A CPU rank's memory is host memory, so its host copy is a memcpy. Each flow gets a thread."""

    def __init__(self, flows: list[str], elements: int) -> None:
        self.lanes = [Lane(flow, buffer_of(elements), buffer_of(elements)) for flow in flows]

    def time(self, repeats: int) -> dict[str, float]:
        if not self.lanes:
            return {}
        together = Barrier(len(self.lanes))

        def copy(lane: Lane) -> tuple[str, float]:
            assert lane.source is not None
            assert lane.destination is not None
            together.wait()
            start = time.perf_counter()
            for _ in range(repeats):
                lane.destination.copy_(lane.source)
            return lane.flow, (time.perf_counter() - start) / repeats

        with ThreadPoolExecutor(len(self.lanes)) as threads:
            return dict(threads.map(copy, self.lanes))


class GlooMessages:
    """Flows between two ranks of the group. The receiver times them: a send returns before its data arrives."""

    def __init__(self, flows: list[str], elements: int) -> None:
        me = str(dist.get_rank())
        self.lanes: list[Lane] = []
        for flow in flows:
            source, destination = ends_of(flow)
            if me in (source, destination):
                sends = me == source
                self._peer = int(destination if sends else source)
                buffer = buffer_of(elements)
                self.lanes.append(Lane(flow, buffer, None) if sends else Lane(flow, None, buffer))

    def time(self, repeats: int) -> dict[str, float]:
        if not self.lanes:
            return {}
        # Posted first: gloo tells the sender of each receive, and that notice must not queue behind data.
        arrivals = {
            lane.flow: [dist.irecv(lane.destination, self._peer) for _ in range(repeats)]
            for lane in self.lanes
            if lane.destination is not None
        }
        self._meet()
        start = time.perf_counter()
        # Again, so that the peer cannot have begun to send before this clock started.
        self._meet()
        sources = [lane.source for lane in self.lanes if lane.source is not None]
        departures = [dist.isend(source, self._peer) for source in sources for _ in range(repeats)]
        seconds = {}
        for flow, messages in arrivals.items():
            wait_for(messages)
            seconds[flow] = (time.perf_counter() - start) / repeats
        wait_for(departures)
        return seconds

    def _meet(self) -> None:
        heard = dist.irecv(torch.empty(1), self._peer, tag=SIGNAL_TAG)
        wait_for([dist.isend(torch.zeros(1), self._peer, tag=SIGNAL_TAG), heard])


class MemoryCopiesAtOnce:
    """A thread for each flow, in one process: host copies have no group in which ranks could meet."""

    def __init__(self, flows: list[str], elements: int) -> None:
        self.lanes = [Lane(flow, buffer_of(elements), buffer_of(elements)) for flow in flows]

    def time(self, repeats: int) -> dict[str, float]:
        if not self.lanes:
            return {}
        starts: list[float] = []
        together = Barrier(len(self.lanes), lambda: starts.append(time.perf_counter()))
        untimed = {lane.flow for lane in self.lanes}

        def copy(lane: Lane) -> tuple[str, float]:
            assert lane.source is not None
            assert lane.destination is not None
            together.wait()
            try:
                for _ in range(repeats):
                    lane.destination.copy_(lane.source)
                seconds = time.perf_counter() - starts[0]
            finally:
                untimed.remove(lane.flow)
            while untimed:
                lane.destination.copy_(lane.source)
            return lane.flow, seconds / repeats

        with ThreadPoolExecutor(len(self.lanes)) as threads:
            return dict(threads.map(copy, self.lanes))


class GlooMessagesAtOnce:
    """Every rank of the group sends one flow, and receives and times another."""

    def __init__(self, flows: list[str], elements: int) -> None:
        me = str(dist.get_rank())
        [outgoing], [incoming] = ([flow for flow in flows if ends_of(flow)[end] == me] for end in (0, 1))
        self._receiver, self._sender = int(ends_of(outgoing)[1]), int(ends_of(incoming)[0])
        self._source, self._destination, self._timed = buffer_of(elements), buffer_of(elements), incoming
        self.lanes = [Lane(outgoing, self._source, None), Lane(incoming, None, self._destination)]

    def time(self, repeats: int) -> dict[str, float]:
        arrivals = [dist.irecv(self._destination, self._sender) for _ in range(repeats)]
        all_timed = Event()
        dist.barrier()
        start = time.perf_counter()
        # Again, so that no rank can have begun to send before every clock started.
        dist.barrier()
        with ThreadPoolExecutor(2) as threads:
            try:
                sending = threads.submit(self._send, repeats, all_timed)
                wait_for(arrivals)
                seconds = time.perf_counter() - start
                receiving = threads.submit(self._receive_the_rest)
                dist.barrier()
            finally:
                all_timed.set()
            sending.result()
            receiving.result()
        return {self._timed: seconds / repeats}

    def _send(self, repeats: int, all_timed: Event) -> None:
        wait_for([dist.isend(self._source, self._receiver) for _ in range(repeats)])
        while not all_timed.is_set():
            more = dist.isend(torch.ones(1), self._receiver, tag=SIGNAL_TAG)
            wait_for([more, dist.isend(self._source, self._receiver)])
        wait_for([dist.isend(torch.zeros(1), self._receiver, tag=SIGNAL_TAG)])

    def _receive_the_rest(self) -> None:
        more = torch.empty(1)
        while True:
            wait_for([dist.irecv(more, self._sender, tag=SIGNAL_TAG)])
            if not more.item():
                return
            wait_for([dist.irecv(self._destination, self._sender)])


def buffer_of(elements: int) -> torch.Tensor:
    return torch.empty(elements, dtype=torch.int32)


def wait_for(works: list[dist.Work | None]) -> None:
    for work in works:
        assert work is not None
        work.wait()
