"""What gets measured, described apart from any limit.

Checks that ask for the same thing share one measurement, and evidence can be judged against other thresholds.
"""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, field_validator

from pytest_fabric.checks.probes import PROBES, SHARED_OUT, ProbeType
from pytest_fabric.checks.scopes import SCOPES, Scope, ScopeType

QUIET = "quiet"


class UnknownName(ValueError):
    """A stored record names a probe or a device that only another version has."""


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

    probe: str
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

    @field_validator("probe")
    @classmethod
    def _require_known_probe(cls, name: str) -> str:
        if name not in PROBES:
            raise UnknownName(f"this version has no probe `{name}`")
        return name

    @property
    def probe_type(self) -> ProbeType:
        return PROBES[self.probe]

    @property
    def scope_type(self) -> ScopeType:
        return SCOPES[self.scope]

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
        return nodes * (1 if self.scope_type.is_per_rail else ranks_per_node)

    def moved_size(self, ranks: int) -> int:
        """nccl-tests rounds each rank's share down to 16 bytes."""
        size = self.size or 0
        return size // ranks // 16 * 16 * ranks if self.op in SHARED_OUT else size

    def is_sized_as(self, logged: int, ranks: int) -> bool:
        return max(1, self.moved_size(ranks)) <= logged <= (self.size or 0)

    def rounds(self, ranks_per_node: int) -> list[tuple[str, ...]]:
        """The flows to time, such as `0>1`. Those in one round run at once."""
        return [tuple(map(str, flows)) for flows in self.probe_type.rounds(self, ranks_per_node)]

    def obstacle(self, ranks: int) -> str | None:
        """Why this would move no data in a group of that many ranks."""
        return "`spare_gpus` leaves no device to measure" if ranks < 1 else self.probe_type.obstacle(self, ranks)
