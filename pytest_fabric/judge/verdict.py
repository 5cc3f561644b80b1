"""From checks and evidence to results, findings and the run's verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_fabric.analysis.readings import nodes_of
from pytest_fabric.checks.checks import (
    CONNECTIVITY,
    CROSS_NODE,
    LOGS,
    NODES,
    Check,
    FigureCheck,
    MeasuredCheck,
    OwnCheck,
    PathCheck,
    SlowdownCheck,
    SpreadCheck,
    TimedCheck,
)
from pytest_fabric.checks.schema import FAMILIES, Thresholds
from pytest_fabric.checks.units import Quantity
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.conditions import other_conditions
from pytest_fabric.judge.findings.causes import find_causes
from pytest_fabric.judge.findings.finding import Finding
from pytest_fabric.judge.hardware.topology import judge_expectation, judge_identical
from pytest_fabric.judge.logs import judge_logs, why_not_logged
from pytest_fabric.judge.measured.contention import (
    baseline_fault,
    describe_load,
    judge_slowdown,
    load_problem,
    slowdown_of,
)
from pytest_fabric.judge.measured.jobs import describe, job_figures, judge_figure
from pytest_fabric.judge.measured.paths import judge_path, requirement
from pytest_fabric.judge.measured.scans import judge_halves, judge_pairs
from pytest_fabric.judge.measured.soak import with_windows
from pytest_fabric.judge.measured.spread import judge_spread
from pytest_fabric.judge.measured.timed import judge_timed
from pytest_fabric.judge.nodes import (
    MEASURE_AGAIN,
    judge_connectivity,
    judge_node_count,
    judge_node_works,
    judge_separate_machines,
)
from pytest_fabric.judge.own_tests import judge_own_test, own_checks
from pytest_fabric.judge.rehearsal import (
    NotJudged,
    as_rehearsed_own_test,
    judge_rehearsed,
    load_only_paused,
    rehearsal_findings,
)
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.shortage_effects import excused
from pytest_fabric.judge.wrong_data import DATA, unreported_wrong_data

Verdict = Literal["reject", "inconclusive", "partial", "smoke", "accept"]
_IMPLICIT_TESTS = {
    "test_node_count",
    "test_node_works",
    "test_connectivity",
    "test_network_has_limits",
    "test_logs_are_sound",
    DATA.test,
}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    results: list[Result]
    not_selected: list[Check]
    findings: list[Finding]

    @property
    def uncovered(self) -> list[str]:
        """The families in which no check of the thresholds is required."""
        checks = (*(result.check for result in self.results), *self.not_selected)
        stated = [check for check in checks if check.required and check.test not in _IMPLICIT_TESTS]
        covered = {check.family for check in stated}
        return [family for family in FAMILIES if family not in covered]

    @property
    def is_green(self) -> bool:
        return self.verdict not in ("reject", "inconclusive")


def judge_check(check: Check, thresholds: Thresholds, evidence: Evidence) -> Result:
    if isinstance(check, OwnCheck):
        result = judge_own_test(check, evidence)
        return as_rehearsed_own_test(result, evidence) if evidence.run.rehearsal else result
    if evidence.run.rehearsal:
        result = judge_rehearsed(check, thresholds, evidence, _judge)
    else:
        result = excused(_judge(check, thresholds, evidence), evidence)
    # A skipped or broken test never counts as met, even if another test had the same thing measured.
    if (test := evidence.tests.get(check.id)) and result.outcome != "fail":
        statement = f"pytest reported the test as {test.outcome}: {test.message}"
        result = Result(check, "error", statement, "look at the project's conftest.py, plugins and options.")
    if isinstance(check, TimedCheck):
        is_floor = check.limit.is_floor
        return _against(result, check.limit.quantity, check.limit.dimension.symbol, is_floor=is_floor)
    if isinstance(check, SpreadCheck):
        return _against(result, check.spread, None, is_floor=False)
    if isinstance(check, SlowdownCheck):
        return _against(result, check.slowdown, None, is_floor=False)
    if isinstance(check, FigureCheck):
        return _against(result, check.quantity, check.unit, is_floor=check.is_floor)
    if isinstance(check, PathCheck):
        return replace(result, limit=requirement(check), required=requirement(check))
    return result


def _against(result: Result, limit: Quantity, unit: str | None, *, is_floor: bool) -> Result:
    required = f"{'>=' if is_floor else '<='} {limit.text}"
    return replace(result, limit=limit.value, is_ceiling=not is_floor, unit=unit, required=required)


def _judge(check: Check, thresholds: Thresholds, evidence: Evidence) -> Result:
    if check.obstacle:
        is_implicit = check.name == CROSS_NODE and check.family == "topology"
        hint = "extend the profile with a `between: nodes` floor." if is_implicit else "change or remove the entry."
        return Result(check, "error", f"not measured: {check.obstacle}", hint)
    if isinstance(check, MeasuredCheck):
        return _judge_measured(check, thresholds, evidence)
    if check.name == LOGS:
        return judge_logs(check, evidence)
    if check.name == NODES:
        return (judge_node_works if check.node else judge_node_count)(check, thresholds, evidence)
    if check.name == CONNECTIVITY:
        return judge_separate_machines(check, evidence) or judge_connectivity(check, evidence)
    if check.name == "identical_nodes":
        return judge_identical(check, evidence)
    assert thresholds.topology
    return judge_expectation(check, thresholds.topology, evidence)


def _judge_measured(check: MeasuredCheck, thresholds: Thresholds, evidence: Evidence) -> Result:
    for node in [check.node] if check.node else nodes_of(check, evidence):
        if mismatch := other_conditions(thresholds, evidence, node):
            return Result(check, "error", f"not measured: {mismatch}", MEASURE_AGAIN)
    if problem := why_not_logged(check, evidence) or baseline_fault(check, evidence):
        return problem
    if not load_only_paused(check, evidence) and (problem := load_problem(check, evidence)):
        return problem
    result = _judge_by_kind(check, evidence)
    if check.measurement.load and result.outcome != "error":
        return _adding(result, describe_load(check.measurement, evidence))
    return result


def _judge_by_kind(check: MeasuredCheck, evidence: Evidence) -> Result:
    if isinstance(check, SpreadCheck):
        return judge_spread(check, evidence)
    if isinstance(check, PathCheck):
        return judge_path(check, evidence)
    if isinstance(check, SlowdownCheck):
        return judge_slowdown(check, evidence)
    if isinstance(check, FigureCheck):
        return judge_figure(check, evidence)
    assert isinstance(check, TimedCheck)
    measurement = check.measurement
    result = {"pairs": judge_pairs, "halves": judge_halves}.get(measurement.scope, judge_timed)(check, evidence)
    if measurement.soak:
        result = with_windows(result, check, evidence)
    if check.family == "step_time" and (job := job_figures(check, evidence)):
        result = _adding(replace(result, job=job), describe(job))
    if measurement.load and (slowdown := slowdown_of(measurement, check.limit, check.node, evidence)):
        result = _adding(replace(result, slowdown=slowdown.share), f"Slowdown {slowdown.share:.0%} against quiet")
    return result


def _adding(result: Result, sentence: str) -> Result:
    return replace(result, statement=f"{result.statement}. {sentence[0].upper()}{sentence[1:]}") if sentence else result


def judge_run(
    checks: Sequence[Check],
    not_selected: set[str],
    thresholds: Thresholds,
    evidence: Evidence,
    *,
    smoke: bool,
    known: Mapping[Check, Result] | None = None,
) -> Judgement:
    """`known` has the results of checks that were judged on just this evidence before."""
    checks, known = [*checks, *own_checks(evidence)], known or {}
    selected = (check for check in checks if check.id not in not_selected)
    results = [known.get(check) or judge_check(check, thresholds, evidence) for check in selected]
    if wrong := unreported_wrong_data(results, evidence):
        results.append(wrong)
    left_out = [check for check in checks if check.id in not_selected]
    judged = [result for result in results if not isinstance(result, NotJudged)]
    outcomes = {result.outcome for result in judged if result.check.required}
    verdict: Verdict
    if "fail" in outcomes:
        verdict = "reject"
    elif outcomes - {"pass"} or not evidence.ended:
        verdict = "inconclusive"
    elif any(check.required for check in left_out):
        verdict = "partial"
    else:
        verdict = "smoke" if smoke or evidence.run.rehearsal else "accept"
    findings = find_causes(judged, evidence)
    return Judgement(verdict, results, left_out, rehearsal_findings(findings) if evidence.run.rehearsal else findings)
