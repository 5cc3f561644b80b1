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
# A cycle counts as a pause in the load if it exceeds both this multiple of the median and this many seconds.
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
        """Start the traffic in a thread. Return the median length of a cycle, once a few have run."""
        operation, self._bytes_per_cycle = _traffic(pattern, size, self._device.torch_device)
        threading.Thread(target=self._run, args=(operation, duty), daemon=True).start()
        return self._wait_for(_WARM_UP_CYCLES)[1]

    def _run(self, operation: Operation, duty: float) -> None:
        try:
            self._device.use_in_this_thread()
            cycle_began = time.monotonic()
            while True:
                # Without the barrier, a rank would count a peer's sleep as work, and the sleeps would keep growing.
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
        """Return the totals since the last call, and the median length of a cycle. The agent keeps the deadline."""
        with self._progress:
            cycles = self._totals.cycles + more_cycles
            self._progress.wait_for(lambda: self._problem or self._totals.cycles >= cycles)
            if self._problem:
                raise RuntimeError(self._problem)
            totals, self._totals = self._totals, _Totals()
            return totals, median(self._recent)

    def _report_load(self) -> Message:
        """Report the traffic since the last report. This waits for the current cycle, so a last pause is seen too."""
        totals, usual = self._wait_for(1)
        has_paused = totals.longest > max(_PAUSE_SECONDS, _PAUSE_FACTOR * usual)
        sent = self._bytes_per_cycle * totals.cycles
        return asdict(totals) | {"bytes": sent, "pause": totals.longest if has_paused else None}


def _traffic(pattern: str, size: int, device: torch.device) -> tuple[Operation, int]:
    """Return the operation for one cycle, and the bytes that this rank sends to others in it."""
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
        return lambda: exchange(messages), 0 if rank == 0 else 4 * share
    # Each rank's partner is half the group away, which is as far as it can be.
    before, after = (rank - ranks // 2) % ranks, (rank + ranks // 2) % ranks
    messages = [dist.P2POp(dist.irecv, buffer(whole), before), dist.P2POp(dist.isend, buffer(whole), after)]
    return lambda: exchange(messages), 4 * whole
