"""Bandwidth of flows between ranks, or between ranks and host memory."""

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
        # Fresh data each time and for each flow, so that what an earlier copy left behind cannot pass.
        self._verifications += 1
        lanes = [
            (lane, Pattern(zlib.crc32(lane.flow.encode(), self._verifications), modulus=2**31))
            for lane in self._transfer.lanes
        ]
        for lane, pattern in lanes:
            if lane.source is not None:
                pattern.fill(lane.source)
            if lane.destination is not None:
                lane.destination.fill_(POISON)
        self._transfer.time(1)
        return {
            lane.flow: wrong_data(wrong, lane.destination.numel())
            for lane, pattern in lanes
            if lane.destination is not None and (wrong := pattern.count_wrong(lane.destination))
        }

    def warm_up(self) -> float | None:
        return max(self._transfer.time(_WARM_UP_COPIES).values(), default=None)

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        samples: dict[str, list[float]] = {}
        for _ in range(count):
            for flow, seconds in self._transfer.time(repeats).items():
                samples.setdefault(flow, []).append(seconds)
        return samples
