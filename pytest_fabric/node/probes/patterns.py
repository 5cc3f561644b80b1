"""Known data to send and to expect, in buffers too large to keep a second copy of."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

POISON = -1
"""What a destination holds before data arrives. No pattern contains it."""

# A prime, so that data that lands a power of two away from its place does not match.
_PERIOD = 1_000_003


@dataclass(frozen=True)
class Pattern:
    """An endless sequence of whole numbers: a hash of the position, below `modulus`, scaled and shifted."""

    salt: int
    modulus: int
    scale: int = 1
    shift: int = 0
    start: int = 0

    def fill(self, buffer: torch.Tensor) -> None:
        for part, values in self._parts(buffer):
            part.copy_(values)

    def count_wrong(self, buffer: torch.Tensor) -> int:
        return int(sum((part != values).sum() for part, values in self._parts(buffer)))

    def _parts(self, buffer: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        positions = (torch.arange(min(buffer.numel(), _PERIOD), device=buffer.device) + self.start) % _PERIOD
        mixed = (positions * 2_654_435_761 + self.salt * 40_503) % 2_147_483_647
        hashed = (mixed * mixed) % 2_147_483_647 % self.modulus
        period = (hashed * self.scale + self.shift).to(buffer.dtype)
        for part in buffer.split(_PERIOD):
            yield part, period[: part.numel()]
