"""The hooks and the fixture that tie a run to pytest's session."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.records import PytestOutcome
from pytest_fabric.judge.results import Result
from pytest_fabric.plugin.benchmarks import play_samples, wants_benchmarks
from pytest_fabric.plugin.collection import CHECKS, SuiteCollection, check_of
from pytest_fabric.plugin.run import LiveRun, Replay, Run
from pytest_fabric.plugin.settings import Recorded, Settings, read_settings
from pytest_fabric.plugin.signals import Signals
from pytest_fabric.report.context import Report
from pytest_fabric.report.hosts import fold
from pytest_fabric.report.junit import advisory_message, amended_junit_xml, case_properties, printable
from pytest_fabric.report.terminal import terminal_lines

_RESULT = pytest.StashKey[Result]()


def activate(config: pytest.Config) -> None:
    if config.getoption("help", False) or config.getoption("version", 0):
        return
    stop = StopRequest()
    try:
        settings = read_settings(config, stop)
        left_out = settings.source.evidence.not_selected if isinstance(settings.source, Recorded) else set()
        config.pluginmanager.register(SuiteCollection(config, settings.checks, left_out), "fabric-collection")
    except InputError as error:
        # One of many tasks leaves the explaining to the first.
        raise pytest.UsageError(*[printable(str(error))] * bool(str(error))) from None
    config.pluginmanager.register(FabricSession(settings, stop), "fabric-session")


class FabricSession:
    def __init__(self, settings: Settings, stop: StopRequest) -> None:
        self._settings, self._stop = settings, stop
        self._signals = Signals(self._stop)
        self._run: Run | None = None

    def pytest_report_header(self) -> str:
        chosen, source = self._settings.chosen, self._settings.source
        if isinstance(source, Recorded):
            action = f"replay of {source.folder}"
        else:
            action = f"{chosen.thresholds.device} on {fold(source.site.nodes)} ({source.site.launcher})"
        reason = f" ({chosen.reason})" if chosen.reason else ""
        return printable(f"fabric: {chosen.label}{reason}; {action}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        only_listing = any(session.config.getoption(name, False) for name in ("collectonly", "setuponly"))
        if session.items and not only_listing:
            selected = list(dict.fromkeys(check for item in session.items if (check := check_of(item))))
            self._signals.install()
            try:
                if isinstance(source := self._settings.source, Recorded):
                    self._run = Replay(self._settings, selected, source)
                else:
                    self._run = LiveRun(self._settings, selected, source)
            except InputError as error:
                raise pytest.UsageError(printable(str(error))) from None
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._signals.in_users_test = check_of(item) is None
        try:
            return (yield)
        finally:
            self._signals.in_users_test = False
            if self._stop.reason:
                item.session.shouldstop = self._stop.reason

    @pytest.fixture
    def fabric_result(self, request: pytest.FixtureRequest) -> Result:
        """The judged result of this test's check. pytest counts a failure in here as an error, as JUnit should."""
        if self._run is None:
            pytest.skip("nothing is measured under --setup-only")
        result = request.node.stash[_RESULT] = self._run.result(request.config.stash[CHECKS][request.param])
        request.node.user_properties.extend(case_properties(result))
        if result.seconds and wants_benchmarks(request.config):
            play_samples(request, result)
        if not result.met and not result.check.required:
            pytest.skip(printable(advisory_message(result)))
        if result.outcome in ("error", "inconclusive"):
            pytest.fail(printable(result.message), pytrace=False)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        check, result = check_of(item), item.stash.get(_RESULT, None)
        if result and not result.met and report.when != "teardown":
            if report.failed:
                report.longrepr = printable(result.message)
        elif self._run and (not report.passed or (check is None and report.when == "call")):
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else _crash_line(report)
            test = check.id if check else item.nodeid
            self._run.note(PytestOutcome(id=test, outcome=report.outcome, message=printable(reason)[:500]))
        return report

    # Outermost: no other plugin's trouble can cost the reports, and the verdict is the last line.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        if self._run is None:
            return (yield)
        report = self._run.finish(self._interruption(session))
        if self._stop.reason:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        elif session.exitstatus == pytest.ExitCode.OK and (self._run.write_problem or not report.judgement.is_green):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        try:
            return (yield)
        finally:
            _amend_pytests_junit(session.config, report)
            self._show(session.config, report, self._run.write_problem)

    def pytest_unconfigure(self) -> None:
        self._signals.restore()

    def _interruption(self, session: pytest.Session) -> str | None:
        if self._stop.reason:
            return self._stop.reason
        if session.shouldfail or session.shouldstop:
            return str(session.shouldfail or session.shouldstop)
        if session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return f"pytest ended early, with status {int(session.exitstatus)}"
        return None

    def _show(self, config: pytest.Config, report: Report, write_problem: str | None) -> None:
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        if terminal is None:
            return
        terminal.write_line("")
        if write_problem:
            terminal.write_line(printable(f"Error: {write_problem}."), red=True)
        *table, (verdict, verdict_colour) = terminal_lines(report)
        for text, colour in table:
            terminal.write_line(text, **({colour: True} if colour else {}))
        terminal.write_line(verdict, bold=True, **{str(verdict_colour): True})


def _amend_pytests_junit(config: pytest.Config, report: Report) -> None:
    """It lacks the tests that a stopped run never reached, and would look green without them."""
    if option := config.getoption("xmlpath", None):
        path = config.invocation_params.dir / Path(os.path.expandvars(option)).expanduser()
        if path.is_file():
            path.write_bytes(amended_junit_xml(path, report, config.getoption("junitprefix")))


def _crash_line(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longreprtext).partition("\n")[0]
