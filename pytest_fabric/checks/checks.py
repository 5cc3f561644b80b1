"""A check is one limit, on one node or on the whole cluster. Each becomes one test."""

import math
from dataclasses import dataclass, replace

from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.units import DURATION, Dimension, Quantity, size_label

# The implicit checks.
NODES = "nodes"
CONNECTIVITY = "connectivity"
CROSS_NODE = "cross_node"
LOGS = "logs"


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

    @property
    def dimension(self) -> Dimension:
        return self.quantity.dimension

    @property
    def is_rate(self) -> bool:
        """Whether it limits work per second. Otherwise it limits the seconds themselves."""
        return self.dimension.is_rate

    def met_by_any_figure(self) -> "Limit":
        """It keeps the dimension and the minimums, so a pass only says that there are enough sound samples."""
        return replace(
            self, quantity=Quantity(0 if self.is_floor else math.inf, "any", self.dimension), confidence=None
        )


NO_LIMIT = Limit("mean", Quantity(math.inf, "any", DURATION), is_floor=False, confidence=None)
"""Tells the sampler to take figures that no limit is set on. Any eight samples satisfy it."""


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
class OwnCheck(Check):
    """A team's own test. `test` is its id in pytest."""

    @property
    def id(self) -> str:
        return self.test


@dataclass(frozen=True, kw_only=True)
class MeasuredCheck(Check):
    measurement: Measurement
    timeout: float

    def needs(self) -> list[tuple[Measurement, Limit]]:
        """What must be measured for it, in order, and until what is decided."""
        return [(self.measurement, NO_LIMIT)]

    def _for_scaling(self) -> list[tuple[Measurement, Limit]]:
        is_spread_out = self.measurement.probe_type.is_workload and self.measurement.scope_type.is_whole_cluster
        return [(self.measurement.on_one_node(), NO_LIMIT)] if is_spread_out else []


@dataclass(frozen=True, kw_only=True)
class TimedCheck(MeasuredCheck):
    limit: Limit
    window: float = 0
    """In a soak, the length of each."""
    needs_nics: bool = False
    """Whether the limit is about the NICs, so that a figure over NVLink between nodes cannot meet it."""

    def needs(self) -> list[tuple[Measurement, Limit]]:
        quiet = [_quiet_twin(self.measurement, self.limit)] if self.measurement.load else []
        return [*self._for_scaling(), *quiet, (self.measurement, self.limit)]


def _quiet_twin(measurement: Measurement, limit: Limit) -> tuple[Measurement, Limit]:
    # A scan needs the real limit, so that it thins out for the same shared links as the one under load.
    return measurement.when_quiet(), limit if measurement.scope_type.is_pair_scan else limit.met_by_any_figure()


@dataclass(frozen=True, kw_only=True)
class SlowdownCheck(MeasuredCheck):
    of: Limit
    slowdown: Quantity

    def needs(self) -> list[tuple[Measurement, Limit]]:
        return [_quiet_twin(self.measurement, self.of), (self.measurement, self.of.met_by_any_figure())]


@dataclass(frozen=True, kw_only=True)
class FigureCheck(MeasuredCheck):
    """A limit on a training job's throughput, waiting, scaling, compute time or straggler."""

    quantity: Quantity
    sampling: Limit
    """Only for its minimums."""

    @property
    def is_floor(self) -> bool:
        return self.statistic in ("throughput", "scaling")

    @property
    def unit(self) -> str | None:
        return self.quantity.dimension.symbol

    def needs(self) -> list[tuple[Measurement, Limit]]:
        return [*self._for_scaling(), (self.measurement, self.sampling)]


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
