"""What gets measured, described apart from any limit.

Checks that ask for the same thing share one measurement, and evidence can be judged against other thresholds.
"""

from itertools import combinations, permutations
from typing import Literal

from pydantic import BaseModel, ConfigDict

HOST = "host"
WHOLE_GROUP = "all"


class Measurement(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    probe: Literal["copy", "collective", "training"]
    nodes: tuple[str, ...]
    under: str
    size: int | None = None
    between: str | None = None
    direction: str | None = None
    op: str | None = None
    timing: Literal["each", "batch"] = "batch"
    """One sample per operation or step, or the mean of a queued batch."""
    workload: str | None = None
    model: tuple[tuple[str, int], ...] | None = None
    warmup: int | None = None

    def rounds(self, ranks: int) -> list[tuple[str, ...]]:
        """The flows to time, such as `0>1`. Those in one round run at once."""
        if self.probe != "copy":
            return [(WHOLE_GROUP,)]
        ends = [str(rank) for rank in range(ranks)]
        if self.direction == "both":
            pairs = [(HOST, end) for end in ends] if self.between == HOST else list(combinations(ends, 2))
            return [(f"{a}>{b}", f"{b}>{a}") for a, b in pairs]
        if self.between == HOST:
            return [(flow,) for end in ends for flow in (f"{HOST}>{end}", f"{end}>{HOST}")]
        return [(f"{a}>{b}",) for a, b in permutations(ends, 2)]

    def obstacle(self, ranks: int) -> str | None:
        """Why this would move no data between that many ranks."""
        if ranks < 2 and (self.probe == "collective" or self.between == "peers"):
            return "it needs at least two ranks, and there is one"
        least = 16 * ranks
        if self.op in ("all_gather", "reduce_scatter", "all_to_all") and (self.size or 0) < least:
            return f"{self.op} on {ranks} ranks needs a size of at least {least} B, or each rank's share is empty"
        return None
