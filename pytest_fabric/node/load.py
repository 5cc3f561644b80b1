"""A worker that keeps the fabric busy while other processes are measured."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import median

import torch
import torch.distributed as dist

from .devices.base import Operation
from .probes.collectives import exchange
from .protocol import Message, describe_exception
from .worker import Worker

_WARM_UP_CYCLES = 3
# A cycle this much longer than is usual, and longer than this many seconds, is a pause in the load.
_PAUSE_FACTOR, _PAUSE_SECONDS = 10, 1.0


@dataclass
class _Totals:
    cycles: int = 0
    busy: float = 0
    seconds: float = 0
    longest: float = 0

    def add(self, busy: float, whole: float) -> None:
        self.cycles += 1
        self.busy += busy
        self.seconds += whole
        self.longest = max(self.longest, whole)


class LoadWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._progress = threading.Condition()
        self._recent: deque[float] = deque(maxlen=1000)
        """The lengths of the latest cycles."""
        self._totals = _Totals()
        self._bytes_per_cycle = 0
        self._problem: str | None = None

    def handle(self, call: Message) -> object:
        methods: dict[str, Callable[..., object]] = {"start_load": self._start_load, "report_load": self._report_load}
        return methods[call["method"]](**call["arguments"]) if call["method"] in methods else super().handle(call)

    def _start_load(self, pattern: str, size: int, duty: float) -> float:
        """Gives a cycle's length, once a few have run."""
        operation, self._bytes_per_cycle = _traffic(pattern, size, self._device.torch_device)
        threading.Thread(target=self._run, args=(operation, duty), daemon=True).start()
        return self._wait_for(_WARM_UP_CYCLES)[1]

    def _run(self, operation: Operation, duty: float) -> None:
        try:
            self._device.use_in_this_thread()
            cycle_began = time.monotonic()
            while True:
                # Or a rank would count a peer's rest as work, rest longer for it, and so on without end.
                if duty < 1:
                    self._device.barrier()
                began = time.monotonic()
                operation()
                self._device.synchronize()
                busy = time.monotonic() - began
                time.sleep(busy * (1 - duty) / duty)
                with self._progress:
                    now = time.monotonic()
                    self._totals.add(busy, now - cycle_began)
                    self._recent.append(now - cycle_began)
                    cycle_began = now
                    self._progress.notify()
        except Exception as error:  # noqa: BLE001 - reported as the reason that the load stopped
            with self._progress:
                self._problem = describe_exception(error)
                self._progress.notify()

    def _wait_for(self, more_cycles: int) -> tuple[_Totals, float]:
        """The totals since the last call, and a cycle's usual length. The agent keeps the deadline."""
        with self._progress:
            cycles = self._totals.cycles + more_cycles
            self._progress.wait_for(lambda: self._problem or self._totals.cycles >= cycles)
            if self._problem:
                raise RuntimeError(self._problem)
            totals, self._totals = self._totals, _Totals()
            return totals, median(self._recent)

    def _report_load(self) -> Message:
        """It waits for the cycle under way, so that a pause at the very end is seen too."""
        totals, usual = self._wait_for(1)
        has_paused = totals.longest > max(_PAUSE_SECONDS, _PAUSE_FACTOR * usual)
        sent = self._bytes_per_cycle * totals.cycles
        return asdict(totals) | {"bytes": sent, "pause": totals.longest if has_paused else None}


def _traffic(pattern: str, size: int, device: torch.device) -> tuple[Operation, int]:
    """One cycle, and the bytes that this rank sends to others in it."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def buffer(elements: int) -> torch.Tensor:
        return torch.ones(elements, dtype=torch.float32, device=device)

    whole, share = size // 4, max(1, size // 4 // ranks)
    if pattern == "all_to_all":
        sent, received = buffer(share * ranks), buffer(share * ranks)
        return lambda: dist.all_to_all_single(received, sent), 4 * share * (ranks - 1)
    if pattern == "incast":
        senders = [dist.P2POp(dist.irecv, buffer(share), peer) for peer in range(1, ranks) if rank == 0]
        messages = senders or [dist.P2POp(dist.isend, buffer(share), 0)]
        return lambda: exchange(messages), 4 * share * (rank != 0)
    # Half way round the group, which is as far as a partner can be.
    before, after = (rank - ranks // 2) % ranks, (rank + ranks // 2) % ranks
    messages = [dist.P2POp(dist.irecv, buffer(whole), before), dist.P2POp(dist.isend, buffer(whole), after)]
    return lambda: exchange(messages), 4 * whole
