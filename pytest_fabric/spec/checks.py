"""Thresholds, expanded into one check for each limit on each node or on the whole cluster."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from pytest_fabric.errors import InputError
from pytest_fabric.spec.entries import QUIET, Bandwidth, Collective, MeasuredEntry, StepTime
from pytest_fabric.spec.measurements import Measurement
from pytest_fabric.spec.schema import Thresholds
from pytest_fabric.spec.units import Quantity, size_label

NODES = "nodes"
"""The name of the implicit check that every node is there and works."""

_NEEDS_NODES = "it needs at least two nodes, and this version measures one"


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
    op: str | None = None
    size: int | None = None
    statistic: str | None = None
    under: str | None = None
    clause: str | None = None
    required: bool = True
    obstacle: str | None = None
    """Why it cannot be measured, where the thresholds alone show that."""

    @property
    def label(self) -> str:
        parts = [self.name, self.op, size_label(self.size) if self.size else None, self.statistic]
        if self.family == "bandwidth":
            parts = [self.name]
        return "-".join(part for part in (*parts, self.under, self.node) if part)

    @property
    def id(self) -> str:
        return f"suites/test_{self.family}.py::{self.test}[{self.label}]"


@dataclass(frozen=True, kw_only=True)
class TimedCheck(Check):
    limit: Limit
    measurement: Measurement
    timeout: float


def expand_checks(thresholds: Thresholds, nodes: Sequence[str]) -> list[Check]:
    checks = list(_topology_checks(thresholds, nodes))
    for family, name, entry in thresholds.measured_entries():
        for test, limit, measurement, node in _limits(thresholds, entry, tuple(nodes)):
            checks.append(
                TimedCheck(
                    family=family,
                    test=test,
                    name=name,
                    node=node,
                    op=measurement.op,
                    size=measurement.size,
                    statistic=limit.statistic,
                    under=measurement.under,
                    clause=entry.clause,
                    required=entry.required,
                    obstacle=_obstacle(entry, measurement.under),
                    limit=limit,
                    measurement=measurement,
                    timeout=entry.timeout.value,
                )
            )
    for check_id, count in Counter(check.id for check in checks).items():
        if count > 1:
            raise InputError(f"two checks would both be called {check_id}. Rename one of their entries.")
    return checks


def _topology_checks(thresholds: Thresholds, nodes: Sequence[str]) -> Iterator[Check]:
    if thresholds.nodes:
        yield Check(family="topology", test="test_node_count", name=NODES)
    for node in nodes:
        yield Check(family="topology", test="test_node_works", name=NODES, node=node)
    if topology := thresholds.topology:
        for name, aspect in topology.expectations():
            compares_nodes = name == "identical_nodes"
            for where in [None] if compares_nodes else list(nodes):
                yield Check(
                    family="topology",
                    test="test_expectation",
                    name=name,
                    statistic=aspect,
                    node=where,
                    required=topology.requires(name, aspect),
                    obstacle=_NEEDS_NODES if compares_nodes else None,
                )


def _limits(
    thresholds: Thresholds, entry: MeasuredEntry, nodes: tuple[str, ...]
) -> Iterator[tuple[str, Limit, Measurement, str | None]]:
    """Each limit of an entry, with its test function, what it needs measured, and the node it is about."""

    def limit(statistic: str, quantity: Quantity, *, is_floor: bool = False) -> Limit:
        confidence = thresholds.confidence.value if thresholds.confidence else None
        min_duration = entry.min_duration.value if entry.min_duration else None
        return Limit(statistic, quantity, is_floor, confidence, entry.min_samples, min_duration)

    def groups(*, per_node: bool) -> list[tuple[str | None, tuple[str, ...]]]:
        return [(node, (node,)) for node in nodes] if per_node else [(None, nodes)]

    if isinstance(entry, Bandwidth):
        size = int(entry.size_on(thresholds.device).value)
        for under, (node, group) in product(entry.under, groups(per_node=entry.between != "halves")):
            copies = Measurement(
                probe="copy",
                nodes=group,
                under=under,
                size=size,
                between=entry.between,
                direction=entry.direction,
            )
            yield "test_floor", limit("p50", entry.floor, is_floor=True), copies, node
    elif isinstance(entry, Collective):
        limits = [limit(statistic, ceiling) for statistic, ceiling in (entry.ceiling or {}).items()]
        limits += [limit(statistic, floor, is_floor=True) for statistic, floor in entry.floor or () if floor]
        places = groups(per_node=entry.scope in ("node", "pairs"))
        for op, message, each, under, (node, group) in product(entry.op, entry.size, limits, entry.under, places):
            batched = each.is_floor or each.statistic == "mean"
            operations = Measurement(
                probe="collective",
                nodes=group,
                under=under,
                size=int(message.value),
                op=op,
                timing="batch" if batched else "each",
            )
            yield "test_floor" if each.is_floor else "test_ceiling", each, operations, node
    elif isinstance(entry, StepTime):
        for (statistic, budget), under in product(entry.budget.items(), entry.under):
            steps = Measurement(
                probe="training",
                nodes=nodes,
                under=under,
                timing="each",
                workload=entry.workload,
                model=tuple(sorted(entry.sizes_on(thresholds.device).items())),
                warmup=entry.warmup,
            )
            yield "test_budget", limit(statistic, budget), steps, None


def _obstacle(entry: MeasuredEntry, under: str) -> str | None:
    """A key that this version reads but cannot act on must never be passed over in silence."""
    if getattr(entry, "between", None) in ("nodes", "halves") or getattr(entry, "scope", None) in (
        "rail",
        "pairs",
    ):
        return _NEEDS_NODES
    if under != QUIET:
        return "this version cannot measure under contention"
    for key in ("command", "tool", "soak", "spread"):
        if getattr(entry, key, None):
            return f"this version cannot measure with `{key}`"
    return None
