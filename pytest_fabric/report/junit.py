"""Writes junit.xml. It comes from the judgement, so a check that pytest never reached appears as an error."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from junitparser import Error, Failure, JUnitXml, Properties, Property, Skipped, TestCase, TestSuite

from pytest_fabric.checks.checks import OwnCheck
from pytest_fabric.checks.schema import FAMILIES
from pytest_fabric.evidence.storage import JUNIT
from pytest_fabric.judge.judged_run import JudgedRun
from pytest_fabric.report.cases import (
    Case,
    Key,
    advisory_message,
    case_properties,
    cases_of,
    folded_by_limit,
    folded_by_outcome,
    pytests_key,
)
from pytest_fabric.report.context import environment_of
from pytest_fabric.text import printable, shortened

__all__ = ["advisory_message", "amended_junit_xml", "case_properties", "junit_xml", "printable"]

MOST_BYTES = 29_000_000
"""GitLab reads no file of 30 MB."""

_RESULTS = {"failure": Failure, "error": Error, "skipped": Skipped}


@dataclass(frozen=True)
class Suite:
    name: str
    cases: Sequence[Case]
    properties: dict[str, str]
    prefix: str = ""
    """The prefix of the class names."""
    leading: Sequence[Case] = ()
    """Cases that are never folded."""
    base: TestSuite | None = None
    """The suite that pytest wrote, if the cases are to be added to it."""


class _Detail(NamedTuple):
    fold: Callable[[Sequence[Case]], Sequence[Case]]
    longest: int
    """The most characters in a message, or in one of the suite's properties."""
    with_output: bool = True


_PASSES = partial(folded_by_limit, misses_too=False)
_ALL = partial(folded_by_limit, misses_too=True)
# The levels of detail, tried in order until the file fits. Passes lose detail first, and every failure stays counted.
_DETAILS = (
    _Detail(list, 100_000),
    _Detail(list, 100_000, with_output=False),
    _Detail(_PASSES, 100_000),
    _Detail(_PASSES, 300),
    _Detail(_ALL, 100_000),
    _Detail(_ALL, 300),
    _Detail(folded_by_outcome, 2_000),
    _Detail(folded_by_outcome, 100),
)
FOLDINGS = tuple(dict.fromkeys(detail.fold for detail in _DETAILS))
LONGEST_TEXTS = {detail.longest for detail in _DETAILS}


def junit_xml(report: JudgedRun) -> bytes:
    return suites_xml([Suite("pytest-fabric", cases_of(report), environment_of(report))])


def amended_junit_xml(written_by_pytest: Path, report: JudgedRun, prefix: str | None) -> bytes:
    """Returns pytest's own JUnit file with the checks as they were finally judged. Other tests stay as they are."""
    if written_by_pytest.resolve() == (report.folder / JUNIT).resolve():
        # The run's own junit.xml is verified against the evidence, which has no prefix and none of the other tests.
        return junit_xml(report)
    base = TestSuite.fromelem(next(JUnitXml.fromfile(str(written_by_pytest))._elem.iter("testsuite")))
    prefix = prefix or ""
    written: dict[Key, list[TestCase]] = defaultdict(list)
    for entry in base:
        written[entry.classname or "", entry.name or ""].append(entry)
    cases = cases_of(report)
    for place, result in enumerate(report.judgement.results):
        if isinstance(result.check, OwnCheck):
            classname, name = pytests_key(result.check.id)
            key = _dotted(prefix, classname), _as_pytest_escapes(name)
            cases[place] = _with_details(cases[place], written.pop(key, []))
    ours = {_dotted(prefix, f"suites.test_{family}") for family in FAMILIES}
    kept = {id(entry._elem) for key, entries in written.items() if key[0] not in ours for entry in entries}
    base._elem[:] = [child for child in base._elem if child.tag != "testcase" or id(child) in kept]
    return suites_xml([Suite(base.name or "pytest", cases, environment_of(report), prefix, base=base)])


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _as_pytest_escapes(name: str) -> str:
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", lambda found: f"#x{ord(found[0]):02X}", name)


def _with_details(case: Case, entries: Sequence[TestCase]) -> Case:
    """Adds the traceback, the output and the test's properties from pytest's entries. The evidence lacks them."""
    texts = [part.text for entry in entries for part in entry if part.text]
    recorded = {each.name: each.value or "" for entry in entries for each in entry.child(Properties) or () if each.name}
    seconds = sum(entry.time or 0 for entry in entries)
    message = "\n\n".join([case.message, *texts])
    return replace(case, message=message, seconds=seconds, properties=recorded | case.properties)


def suites_xml(suites: Sequence[Suite]) -> bytes:
    """Returns the suites as XML, in as much detail as fits in `MOST_BYTES`."""
    for detail in _DETAILS:
        folded = [replace(suite, cases=[*suite.leading, *detail.fold(suite.cases)]) for suite in suites]
        least = sum(_least_bytes(case, detail) for suite in folded for case in suite.cases)
        if least <= MOST_BYTES or detail is _DETAILS[-1]:
            written = _xml(folded, detail)
            if len(written) <= MOST_BYTES:
                break
    return written


def _least_bytes(case: Case, detail: _Detail) -> int:
    """Returns a lower bound on a case's size, so that a level of detail that cannot fit is not written out."""
    properties = sum(len(f'<property name="{name}" value="{value}"/>') for name, value in case.properties.items())
    message = min(len(case.message), detail.longest) if detail.with_output or case.kind != "passed" else 0
    return len(f'<testcase name="{case.name}" classname="{case.classname}" time="0"/>') + properties + message


def _xml(suites: Sequence[Suite], detail: _Detail) -> bytes:
    document = JUnitXml()
    for suite in suites:
        document.append(_suite(suite, detail))
    document.update_statistics()
    written = io.BytesIO()
    document.write(written)
    return written.getvalue()


def _suite(suite: Suite, detail: _Detail) -> TestSuite:
    if suite.base is None:
        element = TestSuite(printable(suite.name))
        if started := suite.properties.get("started"):
            element.timestamp = started
    else:
        element = TestSuite.fromelem(deepcopy(suite.base._elem))
    for name, value in suite.properties.items():
        element.add_property(printable(name), shortened(printable(value), detail.longest))
    # The JUnit schemas require the properties to come first.
    element._elem[:] = sorted(element._elem, key=lambda child: child.tag != "properties")
    for case in suite.cases:
        element.append(_case(case, suite.prefix, detail))
    return element


def _case(case: Case, prefix: str, detail: _Detail) -> TestCase:
    element = TestCase(case.name, _dotted(printable(prefix), case.classname), case.seconds)
    if case.properties:
        properties = Properties()
        for name, value in case.properties.items():
            properties.add_property(Property(name, value))
        element.append(properties)
    message = shortened(printable(case.message), detail.longest)
    if case.kind != "passed":
        outcome = _RESULTS[case.kind](message.partition("\n")[0], case.outcome)
        outcome.text = message
        element.append(outcome)
    elif detail.with_output:
        # The message is repeated as output, for readers that ignore properties.
        element.system_out = message
    return element
