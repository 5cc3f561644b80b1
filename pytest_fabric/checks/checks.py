"""A check is one limit, on one node or on the whole cluster. Each becomes one test."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.units import DURATION, Dimension, Quantity, size_label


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
        return self._label_on(self.node)

    @property
    def id(self) -> str:
        return self._id_with(self.label)

    @property
    def limit_label(self) -> str:
        """The label without the node."""
        return self._label_on(None)

    @property
    def limit_id(self) -> str:
        """The id without the node. The checks of one limit on different nodes share it."""
        return self._id_with(self.limit_label)

    def _subject(self) -> list[str | None]:
        return [self.name, self.op, size_label(self.size) if self.size else None, self.statistic]

    def _label_on(self, node: str | None) -> str:
        where = f"first{self.first}" if self.first else node
        return "-".join(part for part in (*self._subject(), self.under, where) if part)

    def _id_with(self, label: str) -> str:
        return f"suites/test_{self.family}.py::{self.test}[{label}]"


@dataclass(frozen=True, kw_only=True)
class ImplicitCheck(Check):
    """A check that runs get without an entry that asks for it. It does not count as a limit in its family."""

    family: str = "topology"


@dataclass(frozen=True, kw_only=True)
class NodeCountCheck(ImplicitCheck):
    """As many nodes answer as the thresholds say."""

    test: str = "test_node_count"
    name: str = "nodes"


@dataclass(frozen=True, kw_only=True)
class NodeWorksCheck(ImplicitCheck):
    """One node answers, and its ranks can compute."""

    test: str = "test_node_works"
    name: str = "nodes"


@dataclass(frozen=True, kw_only=True)
class ConnectivityCheck(ImplicitCheck):
    """Every working node can connect to every other."""

    test: str = "test_connectivity"
    name: str = "connectivity"


@dataclass(frozen=True, kw_only=True)
class NetworkLimitsCheck(ImplicitCheck):
    """It exists only where a profile was chosen for a cluster and limits nothing between nodes. It cannot pass."""

    test: str = "test_network_has_limits"
    name: str = "cross_node"
    obstacle: str | None = "the profile that was chosen for this hardware sets no limit between nodes"


@dataclass(frozen=True, kw_only=True)
class LogsCheck(ImplicitCheck):
    """No imported log shows wrong data or a failed start."""

    family: str = "collectives"
    test: str = "test_logs_are_sound"
    name: str = "logs"


@dataclass(frozen=True, kw_only=True)
class DataCheck(ImplicitCheck):
    """It reports wrong data that no other result shows. That is known only at the end, so pytest never runs it."""

    family: str = "collectives"
    test: str = "test_data_is_intact"
    name: str = "data"


@dataclass(frozen=True, kw_only=True)
class ExpectationCheck(Check):
    """One key of the `topology` section. `name` is the key, and `statistic` is the key inside that, if any."""

    family: str = "topology"
    test: str = "test_expectation"


@dataclass(frozen=True, kw_only=True)
class IdenticalNodesCheck(ExpectationCheck):
    """All nodes have the same hardware and software."""


@dataclass(frozen=True, kw_only=True)
class OwnCheck(Check):
    """A team's own test. `test` is its id in pytest."""

    def _id_with(self, label: str) -> str:
        return self.test


class Requirement(NamedTuple):
    """The limit that a check holds its figure against."""

    quantity: Quantity
    is_floor: bool
    keys: tuple[str, ...]
    """Where the limit is written, inside its entry."""


@dataclass(frozen=True, kw_only=True)
class MeasuredCheck(Check):
    measurement: Measurement
    timeout: float
    has_short_label: bool = False
    """Whether its entry has one size and one limit, which the label therefore leaves out."""

    def _subject(self) -> list[str | None]:
        return [self.name, self.statistic] if self.has_short_label else super()._subject()

    @property
    def requirement(self) -> Requirement | None:
        """None where the result is no figure."""
        return None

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
    keys: tuple[str, ...] = ()
    """Where the limit is written, inside its entry."""

    def _subject(self) -> list[str | None]:
        return [self.name] if self.has_short_label else super()._subject()

    @property
    def requirement(self) -> Requirement:
        return Requirement(self.limit.quantity, self.limit.is_floor, self.keys)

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

    @property
    def requirement(self) -> Requirement:
        return Requirement(self.slowdown, False, ("slowdown",))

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
    def requirement(self) -> Requirement:
        return Requirement(self.quantity, self.is_floor, (self.statistic or "",))

    def needs(self) -> list[tuple[Measurement, Limit]]:
        return [*self._for_scaling(), (self.measurement, self.sampling)]


@dataclass(frozen=True, kw_only=True)
class SpreadCheck(MeasuredCheck):
    """How far the worst flow may fall below the median of them all."""

    spread: Quantity

    @property
    def requirement(self) -> Requirement:
        return Requirement(self.spread, False, ("spread",))


@dataclass(frozen=True, kw_only=True)
class PathCheck(MeasuredCheck):
    """What NCCL must have used to leave the node."""

    transports: tuple[str, ...]
    gpudirect: bool
    nic_per_rail: bool


def needed_measurements(checks: Iterable[Check]) -> dict[Measurement, list[tuple[MeasuredCheck, Limit]]]:
    """Each measurement that the checks need, in order, with the checks and the limits that it must decide."""
    needed: dict[Measurement, list[tuple[MeasuredCheck, Limit]]] = {}
    for check in checks:
        if isinstance(check, MeasuredCheck) and not check.obstacle:
            for measurement, limit in check.needs():
                needed.setdefault(measurement, []).append((check, limit))
    return needed
