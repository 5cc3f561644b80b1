"""Thresholds and a list of nodes, expanded into checks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from pytest_fabric.errors import InputError
from pytest_fabric.spec.checks import (
    CONNECTIVITY,
    CROSS_NODE,
    NODES,
    Check,
    Limit,
    MeasuredCheck,
    PathCheck,
    SpreadCheck,
    TimedCheck,
)
from pytest_fabric.spec.entries import QUIET, Bandwidth, Collective, MeasuredEntry, StepTime
from pytest_fabric.spec.measurements import Measurement, Scope
from pytest_fabric.spec.schema import Thresholds
from pytest_fabric.spec.units import Quantity

NEEDS_NODES = "it needs at least two nodes, and there is one"
_BANDWIDTH_SCOPES: dict[str, Scope] = {"peers": "node", "host": "node", "nodes": "pairs", "halves": "halves"}
_TESTS = {"bandwidth": "test_floor", "collectives": "test_ceiling", "step_time": "test_budget"}


def expand_checks(thresholds: Thresholds, nodes: Sequence[str], *, automatic: bool = False) -> list[Check]:
    """`automatic` says that the thresholds were chosen from the hardware, and not by the user."""
    checks = [*_implicit_checks(thresholds, nodes), *_topology_checks(thresholds, nodes)]
    for family, name, entry in thresholds.measured_entries():
        checks += _EntryChecks(thresholds, nodes, family, name, entry)
    crosses = any(isinstance(check, MeasuredCheck) and check.measurement.scope != "node" for check in checks)
    if automatic and len(nodes) > 1 and not crosses:
        obstacle = "the profile that was chosen for this hardware sets no limit between nodes"
        checks.append(Check(family="topology", test="test_network_has_limits", name=CROSS_NODE, obstacle=obstacle))
    for check_id, count in Counter(check.id for check in checks).items():
        if count > 1:
            raise InputError(f"two checks would both be called {check_id}. Rename one of their entries.")
    return checks


def _implicit_checks(thresholds: Thresholds, nodes: Sequence[str]) -> Iterator[Check]:
    if thresholds.nodes:
        yield Check(family="topology", test="test_node_count", name=NODES)
    for node in nodes:
        yield Check(family="topology", test="test_node_works", name=NODES, node=node)
    if len(nodes) > 1:
        yield Check(family="topology", test="test_connectivity", name=CONNECTIVITY)


def _topology_checks(thresholds: Thresholds, nodes: Sequence[str]) -> Iterator[Check]:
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
                    obstacle=NEEDS_NODES if compares_nodes and len(nodes) < 2 else None,
                )


class _EntryChecks:
    def __init__(
        self, thresholds: Thresholds, nodes: Sequence[str], family: str, name: str, entry: MeasuredEntry
    ) -> None:
        self._thresholds, self._nodes = thresholds, nodes
        self._family, self._name, self._entry = family, name, entry

    def __iter__(self) -> Iterator[Check]:
        entry = self._entry
        for subject, first in self._subjects():
            limits = list(self._limits(subject))
            for limit, measurement in limits:
                test = "test_floor" if limit.is_floor else _TESTS[self._family]
                for node in self._covered(measurement):
                    yield TimedCheck(**self._common(test, limit.statistic, measurement, node, first), limit=limit)
            if spread := getattr(entry, "spread", None):
                yield SpreadCheck(**self._common("test_spread", "spread", subject, None, first), spread=spread)
            nic_per_rail = subject.probe == "message" and subject.scope == "pairs" and self._promises_nic_per_gpu()
            if (entry.transport or entry.gpudirect or nic_per_rail) and not subject.first:
                for node in self._nodes:
                    yield PathCheck(
                        **self._common("test_path", "path", limits[0][1], node, None),
                        transports=tuple(entry.transport or ()),
                        gpudirect=entry.gpudirect,
                        nic_per_rail=nic_per_rail,
                    )

    def _subjects(self) -> Iterator[tuple[Measurement, int | None]]:
        """Each thing that the entry is about, with its place on a scaling curve."""
        entry, device, count = self._entry, self._thresholds.device, len(self._nodes)
        whole: Scope = "cluster" if count > 1 else "node"
        for under in entry.under:
            if isinstance(entry, Bandwidth):
                scope = _BANDWIDTH_SCOPES[entry.between]
                yield (
                    Measurement(
                        probe="copy" if scope == "node" else "message",
                        scope=scope,
                        under=under,
                        size=int(entry.size_on(device).value),
                        between=entry.between,
                        direction=entry.direction,
                    ),
                    None,
                )
            elif isinstance(entry, Collective):
                curve: list[int | None] = [None]
                if entry.scope == "scaling":
                    curve = [*(2**power for power in range(1, (count - 1).bit_length())), count]
                for op, size, first in product(entry.op, entry.size, curve):
                    fields = {"probe": "collective", "under": under, "op": op, "size": int(size.value)}
                    fields["scope"] = whole if entry.scope in ("cluster", "scaling") else entry.scope
                    yield Measurement.model_validate(fields | {"first": None if first == count else first}), first
            elif isinstance(entry, StepTime):
                sizes = tuple(sorted(entry.sizes_on(device).items()))
                job = {"workload": entry.workload, "model": sizes, "warmup": entry.warmup}
                yield Measurement.model_validate({"probe": "training", "scope": whole, "under": under, **job}), None

    def _limits(self, subject: Measurement) -> Iterator[tuple[Limit, Measurement]]:
        entry, confidence = self._entry, self._thresholds.confidence

        def limit(statistic: str, quantity: Quantity, *, is_floor: bool) -> Limit:
            min_duration = entry.min_duration.value if entry.min_duration else None
            level = confidence.value if confidence else None
            return Limit(statistic, quantity, is_floor, level, entry.min_samples, min_duration)

        one_by_one = subject.model_copy(update={"timing": "each"})
        if isinstance(entry, Bandwidth):
            yield limit("p50", entry.floor, is_floor=True), subject
        elif isinstance(entry, Collective):
            for statistic, ceiling in (entry.ceiling or {}).items():
                yield limit(statistic, ceiling, is_floor=False), subject if statistic == "mean" else one_by_one
            for statistic, floor in entry.floor or ():
                if floor:
                    yield limit(statistic, floor, is_floor=True), subject
        elif isinstance(entry, StepTime):
            for statistic, budget in entry.budget.items():
                yield limit(statistic, budget, is_floor=False), one_by_one

    def _covered(self, measurement: Measurement) -> list[str | None]:
        """The nodes that get a test of their own. None is the test for the cluster, or the fabric."""
        if measurement.scope == "pairs":
            return [*self._nodes, None] if len(self._nodes) > 1 else [None]
        is_local = measurement.probe == "copy" or getattr(self._entry, "scope", None) == "node"
        return list(self._nodes) if is_local else [None]

    def _promises_nic_per_gpu(self) -> bool:
        topology = self._thresholds.topology
        if self._thresholds.device != "cuda" or not (topology and topology.nics):
            return False
        rails = self._thresholds.ranks_per_node or (topology.gpus and topology.gpus.count)
        by_count = rails and (topology.nics.count or 0) >= rails and topology.requires("nics", "count")
        return bool(by_count or (topology.nics.distance and topology.requires("nics", "distance")))

    def _common(
        self, test: str, statistic: str, measurement: Measurement, node: str | None, first: int | None
    ) -> dict[str, Any]:
        return {
            "family": self._family,
            "test": test,
            "name": self._name,
            "node": node,
            "first": first,
            "op": measurement.op,
            "size": measurement.size,
            "statistic": statistic,
            "under": measurement.under,
            "clause": self._entry.clause,
            "required": self._entry.required,
            "obstacle": self._obstacle(measurement, needs_nodes=test == "test_path" or first is not None),
            "measurement": measurement,
            "timeout": self._entry.timeout.value,
        }

    def _obstacle(self, measurement: Measurement, *, needs_nodes: bool) -> str | None:
        if len(self._nodes) < 2 and (needs_nodes or measurement.scope != "node"):
            return NEEDS_NODES
        # A key that this version reads but cannot act on must never be passed over in silence.
        if measurement.under != QUIET:
            return "this version cannot measure under contention"
        for key in ("command", "tool", "soak"):
            if getattr(self._entry, key, None):
                return f"this version cannot measure with `{key}`"
        return None
