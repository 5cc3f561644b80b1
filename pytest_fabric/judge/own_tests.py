"""Judges the user's own tests that are marked to count in the verdict."""

from pytest_fabric.checks.checks import OwnCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.records import PytestOutcome
from pytest_fabric.judge.nodes import why_absent
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.wrong_data import as_wrong_data, wrong_data_of
from pytest_fabric.text import listing

WRONG_DATA = "wrong_data"
"""The outcome of a test that asked for a measurement which moved wrong data."""

CONTRADICTED = "contradicted"
"""The outcome of a suite's test whose assert failed, although the judge had passed its check."""
_SEVERITY = {"passed": 0, "failed": 2, WRONG_DATA: 3, CONTRADICTED: 3}
_UNDECIDED = 1


def is_more_severe(outcome: PytestOutcome, earlier: PytestOutcome | None) -> bool:
    """Whether an outcome is worse than the earlier one. Only then does it replace it, so no retry erases a failure."""
    return earlier is None or _SEVERITY.get(outcome.outcome, _UNDECIDED) > _SEVERITY.get(earlier.outcome, _UNDECIDED)


def wrong_data_in(measurement: Measurement, evidence: Evidence) -> str:
    return listing(wrong_data_of(evidence.trials_of(measurement)), "; ")


def own_checks(evidence: Evidence) -> list[OwnCheck]:
    return [
        OwnCheck(
            family="own",
            test=test.id,
            name=test.id.partition("::")[2] or test.id,
            clause=test.clause,
            required=test.required,
        )
        for test in evidence.own_tests
    ]


def judge_own_test(check: OwnCheck, evidence: Evidence) -> Result:
    test = evidence.tests.get(check.id)
    if test is None:
        reason, hint = why_absent(evidence)
        return Result(check, "error", f"not run: {reason}", advice=hint)
    message, hint = test.message.rstrip("."), f"see {check.id}."
    if test.outcome == "passed":
        return Result(check, "pass", "the test passed")
    if test.outcome == WRONG_DATA:
        return as_wrong_data(Result(check, "fail", message))
    if test.outcome == "error":
        return Result(check, "error", message, advice=hint)
    statement = f"pytest reported the test as {test.outcome}: {message}"
    return Result(check, "fail" if test.outcome == "failed" else "error", statement, advice=hint)
