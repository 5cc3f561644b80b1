"""Selects the checks of `--fabric-quick`: topology, a short scan of the pairs, and one all_reduce over all nodes."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_fabric.checks.checks import Check, ExpectationCheck, ImplicitCheck, MeasuredCheck, NetworkLimitsCheck
from pytest_fabric.checks.entries import Bandwidth, Collective
from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.judge.judged_run import SelectedThresholds
from pytest_fabric.run.automatic.choice import SPREAD

_ENTRY = "fabric_quick"
"""The name of the entries that are added."""
_PAIRS = {"between": "nodes", "spread": SPREAD}
# The file sets no limit on this operation, so it only has to finish, with the right sums.
_ALL_REDUCE = {"op": "all_reduce", "size": "1 MiB", "ceiling": {"mean": "10 s"}, "min_duration": "0 s"}


def with_quick_entries(chosen: SelectedThresholds, nodes: Sequence[str]) -> SelectedThresholds:
    """Adds a pair scan and an all_reduce where the thresholds require none, so that a pre-flight always has both."""
    if len(nodes) < 2:
        return chosen
    thresholds = chosen.thresholds.model_copy(deep=True)
    scan, all_reduce = _quick_measurements(expand_checks(thresholds, nodes), len(nodes))
    if not scan:
        entry = thresholds.bandwidth[_ENTRY] = Bandwidth.model_validate(_PAIRS)
        entry.size = entry.size_on(thresholds.device_type)
    if not all_reduce:
        thresholds.collectives[_ENTRY] = Collective.model_validate(_ALL_REDUCE)
    return replace(chosen, thresholds=thresholds, resolved=thresholds.to_yaml().encode())


def left_out_when_quick(checks: Sequence[Check], nodes: int) -> set[str]:
    """Returns the ids of the checks that a pre-flight does not run."""
    measurements = _quick_measurements(checks, nodes)

    def is_run(check: Check) -> bool:
        if isinstance(check, MeasuredCheck):
            return check.measurement in measurements and not check.obstacle
        return isinstance(check, ImplicitCheck | ExpectationCheck) and not isinstance(check, NetworkLimitsCheck)

    return {check.id for check in checks if not is_run(check)}


def _quick_measurements(checks: Sequence[Check], nodes: int) -> tuple[Measurement | None, Measurement | None]:
    """Returns the first required scan of the rails and the first required all_reduce over all nodes."""
    plain = [
        check.measurement
        for check in checks
        if isinstance(check, MeasuredCheck) and check.required and not check.obstacle and _is_short(check.measurement)
    ]
    scans = (each for each in plain if each.scope_type.is_pair_scan and each.probe_type.has_rail_flows)
    all_reduces = (
        each for each in plain if each.op == "all_reduce" and (nodes == 1 or each.scope_type.is_whole_cluster)
    )
    return next(scans, None), next(all_reduces, None)


def _is_short(measurement: Measurement) -> bool:
    return measurement.under == QUIET and not (measurement.soak or measurement.tool or measurement.first)
