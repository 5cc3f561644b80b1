"""A flow is one timed stream of data in a trial. The evidence stores it by name."""

from functools import cache
from typing import NamedTuple

HOST = "host"
WHOLE_GROUP = "all"


class Flow(NamedTuple):
    """The two ends of a flow. Without a rail, they are ranks of one node, and None is host memory.

    With a rail, they are positions among the trial's two nodes. The names are:

    ============  ===========================================================
    `all`         an operation of the whole group
    `2`           the work of rank 2 by itself
    `0>1`         a copy from rank 0 to rank 1
    `host>0`      a copy from host memory to rank 0
    `0>1@3`       messages from the first node to the second, on rail 3
    `0>1@3+`      the same, while all the other rails are busy too
    ============  ===========================================================
    """

    source: int | None = None
    destination: int | None = None
    rail: int | None = None
    together: bool = False

    @classmethod
    def between_nodes(cls, source: int, rail: int, together: bool) -> "Flow":
        return cls(source, 1 - source, rail, together)

    @classmethod
    def on_rank(cls, rank: int) -> "Flow":
        return cls(rank, rank)

    @staticmethod
    @cache
    def parse(name: str) -> "Flow":
        if name == WHOLE_GROUP:
            return Flow()
        direction, _, rail = name.removesuffix("+").partition("@")
        ends = [None if end == HOST else int(end) for end in direction.split(">")]
        return Flow(ends[0], ends[-1], int(rail) if rail else None, name.endswith("+"))

    def __str__(self) -> str:
        if self.rail is None:
            return self.direction
        return f"{self.direction}@{self.rail}{'+' if self.together else ''}"

    @property
    def direction(self) -> str:
        """The name without the rail, which is what a worker calls the flow."""
        if self.source == self.destination:
            return WHOLE_GROUP if self.source is None else str(self.source)
        return ">".join(HOST if end is None else str(end) for end in (self.source, self.destination))

    @property
    def singly(self) -> "Flow":
        """The same flow while the other rails are idle."""
        return self._replace(together=False)

    @property
    def sender(self) -> int:
        """The sender's position among the trial's nodes, for a flow between nodes."""
        assert self.source is not None
        return self.source

    @property
    def ranks(self) -> set[int]:
        """The ranks that take part, for a flow inside a node."""
        return {end for end in (self.source, self.destination) if end is not None}

    @property
    def is_on_one_rank(self) -> bool:
        return self.source is not None and self.source == self.destination
