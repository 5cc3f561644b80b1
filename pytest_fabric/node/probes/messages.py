"""Times messages between two nodes. A scan does this for every pair, so few messages are sent that are not timed."""

from dataclasses import replace

import torch
import torch.distributed as dist

from ..devices.base import Device
from .copies import CopyProbe
from .patterns import POISON, Pattern

_WARM_SECONDS = 0.1
"""A message that takes this long has warmed up its TCP connection. It is also a whole sample by itself."""


class MessageProbe(CopyProbe):
    """The first verification sends a message of its own. The second reads what the last sample delivered."""

    def __init__(self, device: Device, flows: list[str], size: int, *, at_once: bool = False) -> None:
        super().__init__((device.messages_at_once if at_once else device.messages)(flows, size // 4))
        self._device = device
        self._has_sampled = False

    def verify(self) -> dict[str, str]:
        return self._faults() if self._has_sampled else super().verify()

    def warm_up(self) -> float | None:
        # NCCL connects during the first message, so on a GPU that message's time says nothing about the link.
        if not self._device.is_gpu:
            seconds = torch.tensor(self._verified_seconds, dtype=torch.float64)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)  # Only a receiver has a time, and both must decide alike.
            if seconds.item() >= _WARM_SECONDS:
                return self._verified_seconds or None
        return super().warm_up()

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        samples = super().sample(count - 1, repeats)
        self._renew_data()
        for flow, last in super().sample(1, repeats).items():
            samples[flow] = samples.get(flow, []) + last
        self._has_sampled = True
        return samples

    def _new_pattern(self, flow: str) -> Pattern:
        # A CPU takes longer to hash than to check, and every pair of a scan has the same two flows.
        return replace(super()._new_pattern(flow), keeps_hashes=not self._device.is_gpu)

    def _renew_data(self) -> None:
        """Changes every element to be sent, so that what an earlier message left behind cannot pass.

        This is much quicker than a new pattern, which would make flows that must start together start apart.
        """
        for buffers in self._transfer.flow_buffers:
            pattern = self._patterns[buffers.flow]
            self._patterns[buffers.flow] = replace(pattern, shift=pattern.shift - 1)
            if buffers.source is not None:
                buffers.source.sub_(1)
            if buffers.destination is not None:
                buffers.destination.fill_(POISON)
