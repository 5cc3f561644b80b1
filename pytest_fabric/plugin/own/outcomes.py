"""From pytest's reports on the project's own tests to outcomes in the evidence."""

from typing import NoReturn

import pytest

from pytest_fabric.errors import InputError
from pytest_fabric.evidence.records import OwnTest, PytestOutcome
from pytest_fabric.judge.own_tests import WRONG_DATA
from pytest_fabric.plugin.own.collection import as_own_test, id_of
from pytest_fabric.run.lifecycle import Run
from pytest_fabric.text import printable

_MAX_MESSAGE = 500
_OUTSIDE_OWN_TESTS = OwnTest(id="conftest.py::fabric")
"""The test that is charged when an autouse fixture uses `fabric` during one of the suites' tests."""


class Refused(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """The fixture could not give a valid figure. The evidence has the reason, and the test itself did not fail."""


def outcome_of(test: str, outcome: str, message: str) -> PytestOutcome:
    return PytestOutcome(id=test, outcome=outcome, message=printable(message)[:_MAX_MESSAGE])


def reason_of(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longreprtext).partition("\n")[0]


def _is_assertion(call: pytest.CallInfo[None]) -> bool:
    return call.excinfo is not None and call.excinfo.errisinstance((AssertionError, pytest.fail.Exception))


class OwnOutcomes:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.running: pytest.Item | None = None
        """The user's test that is running. It is None during one of the suites' tests."""

    def fixture_was_used(self) -> OwnTest:
        """Counts the running test in the verdict. Collection misses one that gets the fixture by `getfixturevalue`."""
        if self.running is None:
            return _OUTSIDE_OWN_TESTS
        test = self._counted(self.running) or OwnTest(id=id_of(self.running))
        self._run.count(test)
        return test

    def refuse(self, outcome: str, message: str) -> NoReturn:
        """Ends the test. The outcome is recorded first, so that catching the exception changes nothing."""
        self._run.count(test := self.fixture_was_used())
        self._run.note(outcome_of(test.id, outcome, message))
        raise Refused(printable(message), pytrace=False)

    def note(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Records the outcome. A failure that does not count becomes a skip, so that the exit status ignores it."""
        if report.passed and report.when != "call":
            return
        if test := self._counted(item):
            self._run.count(test)
        name, outcome, message = id_of(item), str(report.outcome), reason_of(report)
        if (test := self._run.own_tests.get(name)) is None:
            self._run.note(outcome_of(name, outcome, message))
            return
        if report.failed and report.when != "call":
            outcome, message = "error", f"the test's {report.when} failed: {message}"
        elif report.skipped and hasattr(report, "wasxfail"):
            outcome = "xfailed"
        elif report.failed and self._run.evidence.run.rehearsal and not _is_assertion(call):
            outcome = "error"
        if not (call.excinfo and call.excinfo.errisinstance(Refused)):
            self._run.note(outcome_of(name, outcome, message))
        if report.failed and (excuse := self._excuse(test, self._run.evidence.tests.get(name, report).outcome)):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, printable(f"{excuse}: {message}"))

    def _excuse(self, test: OwnTest, recorded: str) -> str | None:
        """Why the test's failure does not count, if it does not."""
        if self._run.evidence.run.rehearsal:
            return "not judged in a rehearsal" if recorded == "failed" else None
        return None if test.required or recorded == WRONG_DATA else "not required"

    def _counted(self, item: pytest.Item) -> OwnTest | None:
        try:
            return as_own_test(item)
        except InputError:
            return OwnTest(id=id_of(item))  # The test added a malformed marker while it ran.
