"""Times flows between ranks, or between ranks and host memory."""

import zlib

from ..devices.base import Device
from .base import wrong_data
from .patterns import POISON, Pattern

_WARM_UP_COPIES = 4


class CopyProbe:
    def __init__(
        self, device: Device, flows: list[str], size: int, *, between_nodes: bool = False, at_once: bool = False
    ) -> None:
        if between_nodes:
            transfer = device.messages_at_once if at_once else device.messages
        else:
            transfer = device.transfer_at_once if at_once else device.transfer
        self._transfer = transfer(flows, size // 4)
        self._verifications = 0

    def verify(self) -> dict[str, str]:
        # Each flow gets fresh data each time, so that what an earlier copy left behind cannot pass.
        self._verifications += 1
        expected = [
            (buffers, Pattern(zlib.crc32(buffers.flow.encode(), self._verifications), modulus=2**31))
            for buffers in self._transfer.flow_buffers
        ]
        for buffers, pattern in expected:
            if buffers.source is not None:
                pattern.fill(buffers.source)
            if buffers.destination is not None:
                buffers.destination.fill_(POISON)
        self._transfer.time(1)
        return {
            buffers.flow: wrong_data(wrong, buffers.destination.numel())
            for buffers, pattern in expected
            if buffers.destination is not None and (wrong := pattern.count_wrong(buffers.destination))
        }

    def warm_up(self) -> float | None:
        return max(self._transfer.time(_WARM_UP_COPIES).values(), default=None)

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        samples: dict[str, list[float]] = {}
        for _ in range(count):
            for flow, seconds in self._transfer.time(repeats).items():
                samples.setdefault(flow, []).append(seconds)
        return samples
