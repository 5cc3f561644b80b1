"""What a probe may ask of a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..protocol import Failure
from .nccl_logging import NetworkPath

Operation = Callable[[], object]

HOST = "host"

LAUNCHES_PER_BATCH = 3
"""For `Device.hold`. Python needs longer to queue a batch of messages than a plain call."""


@dataclass
class Lane:
    """One flow, such as `0>1`, with those of its two buffers that this worker holds."""

    flow: str
    source: torch.Tensor | None
    destination: torch.Tensor | None


class Transfer(Protocol):
    """Flows that move at the same time."""

    lanes: list[Lane]

    def time(self, repeats: int) -> dict[str, float]:
        """Seconds per copy, for the flows that this worker times. Returns once all have arrived."""


class NoPeerAccess(Exception):
    """The GPUs of these flows cannot reach each other's memory. That is a result, not a failure to measure."""

    def __init__(self, flows: list[str]) -> None:
        super().__init__(flows)
        self.flows = flows


class Device(Protocol):
    backend: str
    torch_device: torch.device
    is_gpu: bool
    group_allows_graphs: bool
    """False where `capture` would distort the time of the current group's collectives."""

    def describe(self) -> dict[str, str | None]: ...

    def require_backend(self) -> None:
        """Raises the error, if any, that kept the backend from starting when the device was opened."""

    def use_in_this_thread(self) -> None:
        """Make this the calling thread's current device."""

    def before_group(self) -> None:
        """The worker calls this before it joins a process group."""

    def group_joined(self) -> None:
        """Every rank calls this once the process group works, so it may run a collective."""

    def group_left(self) -> None:
        """The worker calls this when it leaves the process group."""

    def network_paths(self) -> list[NetworkPath]:
        """Return the paths by which this rank has reached other nodes in the current group, if the backend says."""

    def mark(self) -> Any:
        """The moment at which the work queued so far is done."""

    def seconds_between(self, start: Any, end: Any) -> float:
        """Valid only after `synchronize`."""

    def synchronize(self) -> None: ...

    def barrier(self) -> None:
        """Returns once every rank of the group has called it."""

    def hold(self, launches: int) -> None:
        """Keep the device busy while the host queues that many calls, so that launching them is not timed."""

    def capture(self, operation: Operation) -> Operation:
        """The same work, as cheap to launch as the device allows. It must have run once already, and may run again."""

    def transfer(self, flows: list[str], elements: int) -> Transfer:
        """Buffers of int32 for flows between the node's ranks, or between a rank and `host`."""

    def transfer_at_once(self, flows: list[str], elements: int) -> Transfer:
        """The same for flows on all of the node's ranks. Each is timed while all the others run."""

    def messages(self, flows: list[str], elements: int) -> Transfer:
        """Buffers for flows between the two ranks of a group, which may be on different nodes."""

    def messages_at_once(self, flows: list[str], elements: int) -> Transfer:
        """The same while other groups are timed too. The flows do not pause, or the groups could take turns."""

    def release_memory(self) -> None: ...


def check_arithmetic(device: torch.device) -> None:
    if (total := torch.ones(1024, device=device).sum().item()) != 1024:
        raise Failure("gpu", f"the device adds up 1,024 ones wrongly, to {total:g}")


def ends_of(flow: str) -> tuple[str, str]:
    source, destination = flow.split(">")
    return source, destination
