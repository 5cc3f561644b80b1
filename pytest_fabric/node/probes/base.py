"""What a worker may ask of a probe. Every rank of the group makes each call, with the same arguments."""

from typing import Protocol

WHOLE_GROUP = "all"
"""The name of the one flow of a probe that involves every rank."""


class Probe(Protocol):
    def verify(self) -> dict[str, str]:
        """What is wrong with the data, by flow. It runs before and after the timed part."""

    def warm_up(self) -> float | None:
        """Seconds that one operation took, where this rank timed it. It is not a sample."""

    def sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        """`count` samples for each flow that this rank times. Each is the mean of `repeats` operations."""


def wrong_data(wrong: int, elements: int) -> str:
    return f"wrong data in {wrong:,} of {elements:,} elements"
