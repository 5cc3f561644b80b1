"""Known data to send and to expect, in buffers too large to keep a second copy of."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch

POISON = -1
"""What a destination holds before data arrives. No pattern contains it."""

# The period is a prime, so that data that lands a power of two away from its place does not match.
_PERIOD = 1_000_003
_PRIME = 2_147_483_647


@dataclass(frozen=True)
class Pattern:
    """An endless sequence of whole numbers: a hash of the position, below `modulus`, scaled and shifted."""

    salt: int
    modulus: int
    scale: int = 1
    shift: int = 0
    start: int = 0
    keeps_hashes: bool = False
    """Whether to keep the hashes for the next pattern with the same salt."""

    def fill(self, buffer: torch.Tensor) -> None:
        for part, values in self._parts(buffer):
            part.copy_(values)

    def count_wrong(self, buffer: torch.Tensor) -> int:
        return int(sum((part != values).count_nonzero() for part, values in self._parts(buffer)))

    def _parts(self, buffer: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        hashes = _kept_hashes if self.keeps_hashes else _hashes
        values = hashes(self.salt, self.modulus, self.start, min(buffer.numel(), _PERIOD), buffer.device)
        period = (values * self.scale).add_(self.shift).to(buffer.dtype)
        for part in buffer.split(_PERIOD):
            yield part, period[: part.numel()]


def _hashes(salt: int, modulus: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    # This works in place and avoids divisions. Otherwise, on a CPU, it would outlast the copies that it checks.
    values = torch.arange(start, start + count, device=device)
    if start:
        values.remainder_(_PERIOD)
    values.mul_(2_654_435_761).add_(salt * 40_503).remainder_(_PRIME)
    values.mul_(values).remainder_(_PRIME)
    return values.remainder_(modulus) if modulus < _PRIME else values


_kept_hashes = lru_cache(maxsize=2)(_hashes)
