"""From checks and evidence to results, findings and the run's verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.findings import Finding, find_causes
from pytest_fabric.judge.nodes import judge_node_count, judge_node_works
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.timed import judge_timed
from pytest_fabric.judge.topology import judge_expectation
from pytest_fabric.spec.checks import NODES, Check, TimedCheck
from pytest_fabric.spec.schema import Thresholds

Verdict = Literal["reject", "inconclusive", "partial", "smoke", "accept"]


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    results: list[Result]
    not_selected: list[Check]
    findings: list[Finding]

    @property
    def is_green(self) -> bool:
        return self.verdict not in ("reject", "inconclusive")


def judge_check(check: Check, thresholds: Thresholds, evidence: Evidence) -> Result:
    result = _judge(check, thresholds, evidence)
    # A skipped or broken test never counts as met, even if another test had the same thing measured.
    if (test := evidence.tests.get(check.id)) and result.outcome != "fail":
        statement = f"pytest reported the test as {test.outcome}: {test.message}"
        result = Result(check, "error", statement, "look at the project's conftest.py, plugins and options.")
    if isinstance(check, TimedCheck):
        limit = check.limit
        unit, relation = ("B/s", ">=") if limit.is_floor else ("s", "<=")
        result = replace(result, limit=limit.quantity.value, unit=unit, required=f"{relation} {limit.quantity.text}")
    return result


def _judge(check: Check, thresholds: Thresholds, evidence: Evidence) -> Result:
    if check.obstacle:
        return Result(check, "error", f"not measured: {check.obstacle}", "remove it, or make it not required.")
    if isinstance(check, TimedCheck):
        return judge_timed(check, thresholds, evidence)
    if check.name == NODES:
        return (judge_node_works if check.node else judge_node_count)(check, thresholds, evidence)
    assert thresholds.topology
    return judge_expectation(check, thresholds.topology, evidence)


def judge_run(
    checks: Sequence[Check],
    not_selected: set[str],
    thresholds: Thresholds,
    evidence: Evidence,
    *,
    smoke: bool,
) -> Judgement:
    results = [judge_check(check, thresholds, evidence) for check in checks if check.id not in not_selected]
    left_out = [check for check in checks if check.id in not_selected]
    outcomes = {result.outcome for result in results if result.check.required}
    verdict: Verdict
    if "fail" in outcomes:
        verdict = "reject"
    elif outcomes - {"pass"} or not evidence.ended:
        verdict = "inconclusive"
    elif any(check.required for check in left_out):
        verdict = "partial"
    else:
        verdict = "smoke" if smoke else "accept"
    return Judgement(verdict, results, left_out, find_causes(results, evidence))
