"""What gets measured, described apart from any limit.

Checks that ask for the same thing share one measurement, and evidence can be judged against other thresholds.
"""

from collections.abc import Sequence
from itertools import combinations, permutations
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

QUIET = "quiet"
HOST = "host"
WHOLE_GROUP = "all"
SHARED_OUT = ("all_gather", "reduce_scatter", "all_to_all")
"""The operations whose size is divided among the ranks."""

Scope = Literal["node", "cluster", "rail", "pairs", "halves"]


class RailFlow(NamedTuple):
    """A flow between two nodes, written `0>1@3`: from the first to the second on rail 3. A `+` means all at once."""

    source: int
    rail: int
    together: bool

    def __str__(self) -> str:
        return f"{self.direction}@{self.rail}{'+' * self.together}"

    @property
    def direction(self) -> str:
        return f"{self.source}>{1 - self.source}"

    @classmethod
    def parse(cls, flow: str) -> "RailFlow":
        return cls(int(flow[0]), int(flow[4:].rstrip("+")), flow.endswith("+"))


class Load(BaseModel):
    """A contention class, by what it does: evidence of a lighter load must not pass for it under the same name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    pattern: str | None = None
    size: int | None = None
    duty: float = 1
    command: str | None = None
    warmup: float | None = None
    external: bool = False
    shares_devices: bool = False


class Measurement(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    probe: Literal["copy", "message", "collective", "training", "command"]
    scope: Scope
    under: str
    first: int | None = None
    """Only this many of the cluster's nodes, from the first."""
    size: int | None = None
    between: str | None = None
    direction: str | None = None
    at_once: bool = False
    """Whether all of a node's devices copy at the same time."""
    op: str | None = None
    tool: str | None = None
    """The stock benchmark that gives the figure: its command, or in imported evidence its name."""
    in_place: bool = False
    """Which of nccl-tests' columns."""
    ranks: int | None = None
    """How many on each node an imported log must have, where the thresholds say."""
    timing: Literal["each", "batch"] = "batch"
    """One sample per operation or step, or the mean of a queued batch."""
    workload: str | None = None
    model: tuple[tuple[str, int], ...] | None = None
    warmup: int | None = None
    command: str | None = None
    pattern: str | None = None
    format: str | None = None
    steps: int | None = None
    soak: float | None = None
    load: Load | None = None
    spare_nodes: int = 0
    spare_gpus: int = 0

    @property
    def kind(self) -> tuple[object, ...]:
        """What a stock tool's figure must have in common with it, besides the size and the group."""
        return self.probe, self.op, self.between, self.direction, self.at_once, self.in_place, self.format

    def spare_among(self, nodes: Sequence[str]) -> list[str]:
        """Evenly spaced, so that their load crosses the links that the others use."""
        count = min(self.spare_nodes, len(nodes))
        return [nodes[(place + 1) * len(nodes) // count - 1] for place in range(count)]

    def nodes_among(self, nodes: Sequence[str]) -> list[str]:
        spare = set(self.spare_among(nodes))
        return [node for node in nodes if node not in spare][: self.first]

    def when_quiet(self) -> "Measurement":
        """On the same devices, with the spare ones idle."""
        return self.model_copy(update={"under": QUIET, "load": None, "soak": None})

    def on_one_node(self) -> "Measurement":
        return self.when_quiet().model_copy(update={"scope": "node", "spare_nodes": 0})

    def group_size(self, nodes: int, ranks_per_node: int) -> int:
        return nodes * (1 if self.scope == "rail" else ranks_per_node)

    def moved_size(self, ranks: int) -> int:
        """nccl-tests rounds each rank's share down to 16 bytes."""
        size = self.size or 0
        return size // ranks // 16 * 16 * ranks if self.op in SHARED_OUT else size

    def is_sized_as(self, logged: int, ranks: int) -> bool:
        return max(1, self.moved_size(ranks)) <= logged <= (self.size or 0)

    def rounds(self, ranks_per_node: int) -> list[tuple[str, ...]]:
        """The flows to time, such as `0>1`. Those in one round run at once."""
        if self.probe == "message":
            return self._rail_rounds(ranks_per_node)
        if self.probe != "copy":
            return [(WHOLE_GROUP,)]
        ends = [str(rank) for rank in range(ranks_per_node)]
        if self.at_once:
            return self._rounds_at_once(ends)
        if self.direction == "both":
            pairs = [(HOST, end) for end in ends] if self.between == HOST else list(combinations(ends, 2))
            return [(f"{a}>{b}", f"{b}>{a}") for a, b in pairs]
        if self.between == HOST:
            return [(flow,) for end in ends for flow in (f"{HOST}>{end}", f"{end}>{HOST}")]
        return [(f"{a}>{b}",) for a, b in permutations(ends, 2)]

    def _rounds_at_once(self, ends: list[str]) -> list[tuple[str, ...]]:
        if self.between == HOST:
            to_devices, to_host = tuple(f"{HOST}>{end}" for end in ends), tuple(f"{end}>{HOST}" for end in ends)
            return [to_devices + to_host] if self.direction == "both" else [to_devices, to_host]
        # Each device sends to one and receives from another, so no two flows share a device's link.
        shifted = (ends[shift:] + ends[:shift] for shift in range(1, len(ends)))
        return [tuple(f"{a}>{b}" for a, b in zip(ends, others, strict=True)) for others in shifted]

    def _rail_rounds(self, rails: int) -> list[tuple[str, ...]]:
        alone = [[rail] for rail in range(rails)] if self.scope == "pairs" and rails > 1 else []
        directions = [(0, 1)] if self.direction == "both" else [(0,), (1,)]
        return [
            tuple(str(RailFlow(source, rail, len(together) > 1)) for rail in together for source in sources)
            for together in (*alone, range(rails))
            for sources in directions
        ]

    def obstacle(self, ranks: int) -> str | None:
        """Why this would move no data in a group of that many ranks."""
        if ranks < 1:
            return "`spare_gpus` leaves no device to measure"
        if ranks < 2 and (self.probe == "collective" or self.between == "peers"):
            return "it needs at least two ranks, and there is one"
        least = 16 * ranks
        if self.op in SHARED_OUT and (self.size or 0) < least:
            return f"{self.op} on {ranks} ranks needs a size of at least {least} B, or each rank's share is empty"
        return None


def bus_factor(op: str | None, ranks: int) -> float:
    """busbw divided by algbw, as nccl-tests defines it."""
    if op == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if op in SHARED_OUT else 1
