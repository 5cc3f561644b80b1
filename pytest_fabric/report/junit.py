"""junit.xml. It is written from the judgement, so a check that pytest never reached is there as an error."""

import io
import re
from pathlib import Path
from xml.etree import ElementTree

from junitparser import Error, Failure, JUnitXml, Properties, Property, Skipped, TestCase, TestSuite

from pytest_fabric.judge.results import Result
from pytest_fabric.report.context import Report
from pytest_fabric.report.summary import check_fields
from pytest_fabric.spec.schema import FAMILIES

_ALWAYS = ("outcome", "value", "limit", "unit", "bound", "samples", "clause")
_WHERE_KNOWN = ("statistic", "window", "confidence", "coverage", "oversubscription", "slowdown", "node", "required")
_NOT_XML = re.compile("[^\t\n\r\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def printable(text: str) -> str:
    """XML cannot hold most control characters, even escaped, and a terminal would obey them."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def case_properties(result: Result) -> list[tuple[str, str]]:
    fields = check_fields(result)
    names = [*_ALWAYS, *(name for name in _WHERE_KNOWN if fields[name] is not None)]
    return [(name, _text(fields[name])) for name in names]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else printable(str(value))


def advisory_message(result: Result) -> str:
    return f"not required, {result.outcome}: {result.message}"


def junit_xml(report: Report) -> bytes:
    suite = TestSuite("pytest-fabric")
    suite.timestamp = report.evidence.run.time.isoformat(timespec="seconds")
    return _completed(suite, report, "")


def amended_junit_xml(written_by_pytest: Path, report: Report, prefix: str | None) -> bytes:
    """pytest's own file, with the project's tests as they are, and the suites' as they were finally judged."""
    root = ElementTree.parse(written_by_pytest).getroot()
    element = next(root.iter("testsuite"))
    prefix = f"{prefix}." if prefix else ""
    ours = {f"{prefix}suites.test_{family}" for family in FAMILIES}
    element[:] = [child for child in element if child.get("classname") not in ours]
    return _completed(TestSuite.fromelem(element), report, prefix)


def _completed(suite: TestSuite, report: Report, prefix: str) -> bytes:
    cases = [_case(result) for result in report.judgement.results]
    if not report.evidence.ended:
        cases.append(_unfinished_case(report))
    for case in cases:
        case.classname = f"{prefix}{case.classname}"
    for name, value in report.environment().items():
        suite.add_property(printable(name), printable(value))
    suite._elem[:] = sorted(suite._elem, key=lambda child: child.tag != "properties")  # The schemas want them first.
    suite.add_testcases(cases)
    document = JUnitXml()
    document.add_testsuite(suite)
    document.update_statistics()
    written = io.BytesIO()
    document.write(written)
    return written.getvalue()


def _case(result: Result) -> TestCase:
    check = result.check
    case = TestCase(printable(f"{check.test}[{check.label}]"), f"suites.test_{check.family}", result.window or 0)
    properties = Properties()
    for name, value in case_properties(result):
        properties.add_property(Property(name, value))
    case.append(properties)
    message = printable(result.message if check.required else advisory_message(result))
    if result.met:
        # For readers that ignore properties.
        case.system_out = printable(result.message)
    else:
        kind = Skipped if not check.required else Failure if result.outcome == "fail" else Error
        outcome = kind(message.splitlines()[0], result.outcome)
        outcome.text = message
        case.result = [outcome]
    return case


def _unfinished_case(report: Report) -> TestCase:
    """Without it, a run cut off after its last measurement would look green."""
    case = TestCase("run_finished", "suites", 0)
    reason = report.evidence.interrupted or "its evidence has no end marker"
    case.result = [Error(printable(f"the run did not finish: {reason}"), "error")]
    return case
