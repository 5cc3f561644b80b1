"""A check is one limit, on one node or on the whole cluster. Each becomes one test."""

from dataclasses import dataclass

from pytest_fabric.spec.measurements import Measurement
from pytest_fabric.spec.units import Quantity, size_label

# The implicit checks.
NODES = "nodes"
CONNECTIVITY = "connectivity"
CROSS_NODE = "cross_node"


@dataclass(frozen=True)
class Limit:
    """A limit on timed samples."""

    statistic: str
    """A percentile, `mean` or `max` of the times; or `busbw` or `algbw`."""
    quantity: Quantity
    is_floor: bool
    confidence: float | None
    min_samples: int | None = None
    min_duration: float | None = None


@dataclass(frozen=True, kw_only=True)
class Check:
    family: str
    test: str
    """The function in the family's suite that runs it."""
    name: str
    node: str | None = None
    first: int | None = None
    """On a scaling curve, how many nodes it is about."""
    op: str | None = None
    size: int | None = None
    statistic: str | None = None
    under: str | None = None
    clause: str | None = None
    required: bool = True
    obstacle: str | None = None
    """Why it cannot be measured, where the thresholds and the list of nodes show that."""

    @property
    def label(self) -> str:
        parts = [self.name, self.op, size_label(self.size) if self.size else None, self.statistic]
        if self.family == "bandwidth":
            parts = [self.name] if self.test == "test_floor" else [self.name, self.statistic]
        where = f"first{self.first}" if self.first else self.node
        return "-".join(part for part in (*parts, self.under, where) if part)

    @property
    def id(self) -> str:
        return f"suites/test_{self.family}.py::{self.test}[{self.label}]"


@dataclass(frozen=True, kw_only=True)
class MeasuredCheck(Check):
    measurement: Measurement
    timeout: float


@dataclass(frozen=True, kw_only=True)
class TimedCheck(MeasuredCheck):
    limit: Limit


@dataclass(frozen=True, kw_only=True)
class SpreadCheck(MeasuredCheck):
    """How far the worst flow may fall below the median of them all."""

    spread: Quantity


@dataclass(frozen=True, kw_only=True)
class PathCheck(MeasuredCheck):
    """What NCCL must have used to leave the node."""

    transports: tuple[str, ...]
    gpudirect: bool
    nic_per_rail: bool
