"""Times flows between ranks, or between ranks and host memory."""

import zlib

from ..devices.base import Device, Transfer
from .base import wrong_data
from .patterns import POISON, Pattern

_WARM_UP_COPIES = 4


def copy_probe(device: Device, flows: list[str], size: int, *, at_once: bool = False) -> "CopyProbe":
    return CopyProbe((device.transfer_at_once if at_once else device.transfer)(flows, size // 4))


class CopyProbe:
    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._verifications = 0
        self._patterns: dict[str, Pattern] = {}
        """What each flow's source holds."""
        self._verified_seconds = 0.0
        """How long the latest verified copy took, if this rank timed it."""

    def verify(self) -> dict[str, str]:
        # Each flow gets fresh data each time, so that what an earlier copy left behind cannot pass.
        self._verifications += 1
        for buffers in self._transfer.flow_buffers:
            pattern = self._patterns[buffers.flow] = self._new_pattern(buffers.flow)
            if buffers.source is not None:
                pattern.fill(buffers.source)
            if buffers.destination is not None:
                buffers.destination.fill_(POISON)
        self._verified_seconds = max(self._transfer.time(1).values(), default=0)
        return self._faults()

    def _new_pattern(self, flow: str) -> Pattern:
        return Pattern(zlib.crc32(flow.encode(), self._verifications), modulus=2**31)

    def _faults(self) -> dict[str, str]:
        return {
            buffers.flow: wrong_data(wrong, buffers.destination.numel())
            for buffers in self._transfer.flow_buffers
            if buffers.destination is not None
            and (wrong := self._patterns[buffers.flow].count_wrong(buffers.destination))
        }

    def warm_up(self) -> float | None:
        return max(self._transfer.time(_WARM_UP_COPIES).values(), default=None)

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        samples: dict[str, list[float]] = {}
        for _ in range(count):
            for flow, seconds in self._transfer.time(repeats).items():
                samples.setdefault(flow, []).append(seconds)
        return samples
