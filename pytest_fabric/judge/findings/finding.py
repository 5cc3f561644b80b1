"""A finding is one cause, with the results that it explains."""

from dataclasses import dataclass, field, replace
from typing import Literal

Kind = Literal["node", "pair", "shared_link", "unmeasured", "environment"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: Kind
    nodes: list[str]
    rail: int | None = None
    gpu: int | None = None
    direction: str | None = None
    checks: list[str] = field(default_factory=list)
    message: str
    evidence: list[int] = field(default_factory=list)
    """The ids of the `measurement` records behind it."""
    hint: str
    command: str | None = None

    @property
    def is_bad_node(self) -> bool:
        return self.kind in ("node", "unmeasured") and len(self.nodes) == 1

    def joined_with(self, other: "Finding") -> "Finding":
        """The same cause, seen again. What the two say differently of its place is left open."""

        joined = replace(
            self,
            nodes=list(dict.fromkeys(self.nodes + other.nodes)),
            checks=list(dict.fromkeys(self.checks + other.checks)),
            evidence=sorted({*self.evidence, *other.evidence}),
            command=self.command or other.command,
        )
        rail, gpu = _agreed(self.rail, other.rail), _agreed(self.gpu, other.gpu)
        return replace(joined, rail=rail, gpu=gpu, direction=self.direction or other.direction)


def _agreed(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b in (None, a) else None
