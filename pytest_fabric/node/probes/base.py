"""The interface that every probe implements. Every rank of the group makes each call, with the same arguments."""

from typing import Protocol

WHOLE_GROUP = "all"
"""The name of the one flow of a probe that involves every rank."""


class Probe(Protocol):
    def verify(self) -> dict[str, str]:
        """Return what is wrong with the data, by flow. This runs before and after the timed part."""

    def warm_up(self) -> float | None:
        """Return the seconds that one operation took, or None if this rank times nothing. It is not a sample."""

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        """Return `count` samples for each flow that this rank times. Each is the mean of `repeats` operations."""


def wrong_data(wrong: int, elements: int) -> str:
    return f"wrong data in {wrong:,} of {elements:,} elements"
