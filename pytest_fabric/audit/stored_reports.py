"""A folder's reports, held against its evidence: names, outcomes and figures, but not wording."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from defusedxml import ElementTree
from junitparser import Properties, TestCase, TestSuite

from pytest_fabric import __version__
from pytest_fabric.evidence.storage import BAD_NODES, JUNIT, SUMMARY
from pytest_fabric.judge.judged_run import JudgedRun, judge_evidence
from pytest_fabric.report.cases import ALWAYS, Case, Key, cases_of
from pytest_fabric.report.context import environment_of
from pytest_fabric.report.hosts import bad_nodes
from pytest_fabric.report.junit import FOLDINGS, LONGEST_TEXTS
from pytest_fabric.report.summary import summary_json
from pytest_fabric.text import printable, shortened

REPORTS = (JUNIT, SUMMARY, BAD_NODES)

_MOST_SHOWN = 8
_RUN_FACTS = ("verdict", "source", "device", "started")
_LONG_FACTS = ("nodes", "gpu")
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_WORDING = ("message", "hint", "command")
_OF_THE_REPORT = ("replayed", "thresholds", "thresholds_sha256")
"""These say how a report came to be written, which the evidence does not."""
_MISSHAPEN = (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError)


def disagreements(judged: JudgedRun, names: Sequence[str] = REPORTS) -> list[str]:
    """Of those files that are there. Each sentence names its file, and any last one gives a harmless cause."""
    found = _of_files(judged, names)
    if found and judged.evidence.run.source == "import" and not judged.chosen.is_automatic:
        # Imported evidence does not record that a replay chose its profile by the hardware, which adds a check.
        automatic = judge_evidence(judged.folder, judged.evidence, replace(judged.chosen, is_automatic=True))
        found = _of_files(automatic, names) and found
    return found and [*found, *_harmless_causes(judged)]


def _harmless_causes(judged: JudgedRun) -> Iterator[str]:
    """Neither excuses a difference, since each is one word to edit."""
    if (version := judged.evidence.run.version) != __version__:
        yield f"the run is from pytest-fabric {version}, and this {__version__} may judge otherwise: try that one"
    with suppress(OSError):
        if (path := judged.folder / JUNIT).is_file() and b'name="replayed" value="true"' in path.read_bytes():
            yield "this is a replay, whose own selection and new tests are not in the evidence: use the original folder"


def _of_files(judged: JudgedRun, names: Sequence[str]) -> list[str]:
    comparers: dict[str, Callable[[Path, JudgedRun], Iterator[str]]] = {
        JUNIT: _of_junit,
        SUMMARY: _of_summary,
        BAD_NODES: _of_bad_nodes,
    }
    sentences = []
    for name in names:
        path = judged.folder / name
        try:
            found = list(comparers[name](path, judged)) if path.is_file() else []
        except OSError as error:
            found = [f"it cannot be read: {error.strerror}"]
        except _MISSHAPEN as error:
            found = [f"it is damaged ({shortened(str(error), 200)})"]
        if len(found) > _MOST_SHOWN:
            found[_MOST_SHOWN:] = [f"and in {len(found) - _MOST_SHOWN:,} more places"]
        sentences += [f"{name} disagrees with the evidence: {each}" for each in found]
    return sentences


def _of_junit(path: Path, report: JudgedRun) -> Iterator[str]:
    root = ElementTree.fromstring(path.read_bytes())
    suites = [TestSuite.fromelem(element) for element in root.iter("testsuite")]
    if len(suites) != 1:
        yield f"it has {len(suites)} test suites, not one"
        return
    facts, environment = _properties(suites[0]), environment_of(report)
    for name in _RUN_FACTS:
        yield from _of_value(name, facts.get(name), environment[name])
    for name in _LONG_FACTS:
        stated, true = facts.get(name, ""), printable(environment.get(name, ""))
        if stated not in {shortened(true, longest) for longest in LONGEST_TEXTS}:
            yield from _of_value(name, stated, true)
    cases = cases_of(report)
    # Where a file is folded depends on its wording, so every folding that is true will do.
    known = {case.key: case for fold in FOLDINGS for case in fold(cases)}
    seen: Counter[Key] = Counter()
    kinds: Counter[str] = Counter()
    for stored in map(TestCase.fromelem, root.iter("testcase")):
        kind = " and ".join(type(each).__name__.lower() for each in stored.result) or "passed"
        kinds[kind] += 1
        if case := known.get((stored.classname or "", stored.name or "")):
            seen.update(case.members or [case.key])
            yield from _of_case(kind, _properties(stored), case)
        else:
            yield f"{stored.name} is not a test of this run"
    for case in cases:
        if seen[case.key] != 1:
            yield f"{case.name} is {'there more than once' if seen[case.key] else 'missing'}"
    counts = {"tests": kinds.total()} | {name: kinds[kind] for name, kind in _COUNTS.items()}
    for name, count in counts.items():
        for written in {element.get(name, str(count)) for element in (root, suites[0]._elem)} - {str(count)}:
            yield f"it counts {written} {name}, and lists {count}"


def _properties(element: TestCase | TestSuite) -> dict[str, str]:
    groups = map(Properties.fromelem, element._elem.iterfind("properties"))
    pairs = [(each.name or "", each.value or "") for group in groups for each in group]
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"{element.name} has a property twice")
    return dict(pairs)


def _of_case(kind: str, properties: Mapping[str, str], case: Case) -> Iterator[str]:
    yield from _of_value(case.name, kind, case.kind)
    for name, value in case.properties.items():
        if (name in properties or name in ALWAYS) and properties.get(name) != value:
            yield from _of_value(f"{case.name}: {name}", _number(properties.get(name)), _number(value))


def _number(text: str | None) -> float | str | None:
    try:
        return float(text or "")
    except ValueError:
        return text


def _of_summary(path: Path, report: JudgedRun) -> Iterator[str]:
    stored, derived = json.loads(path.read_bytes(), object_pairs_hook=_keys_once), json.loads(summary_json(report))
    checks = _keys_once([(check["id"], check) for check in stored.pop("checks")])
    yield from _of_value("verdict", stored.pop("verdict", None), derived.pop("verdict"))
    for check in derived.pop("checks"):
        if check["id"] in checks:
            yield from _of_value(check["id"], dict.fromkeys(ALWAYS) | checks.pop(check["id"]), check)
        else:
            yield f"{check['id']} is missing"
    yield from (f"{name} is not a test of this run" for name in checks)
    for summary in (stored, derived):
        # A remark on the tenant's set-up that explains no result is advice, which changes between releases.
        findings = summary.get("findings", [])
        summary["findings"] = [each for each in findings if each["kind"] != "environment" or each["checks"]]
    yield from _of_value("", stored, derived)


def _of_bad_nodes(path: Path, report: JudgedRun) -> Iterator[str]:
    yield from _of_value("the list", path.read_text(encoding="utf-8").strip(), bad_nodes(report).strip())


def _keys_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Readers differ on which of two they take."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]} is there twice")
    return dict(pairs)


def _of_value(place: str, stored: Any, derived: Any) -> Iterator[str]:
    """A field that only one side has is from another version."""
    if isinstance(stored, dict) and isinstance(derived, dict):
        for name in derived:
            if name in stored and name not in (*_WORDING, *_OF_THE_REPORT):
                yield from _of_value(f"{place}: {name}" if place else name, stored[name], derived[name])
    elif isinstance(stored, list) and isinstance(derived, list):
        if len(stored) != len(derived):
            yield f"{place} has {len(stored)} entries, and the evidence gives {len(derived)}"
            return
        for ours, theirs in zip(stored, derived, strict=True):
            yield from _of_value(place, ours, theirs)
    elif not _is_same(stored, derived):
        yield f"{place} is {_shown(stored)}, and the evidence gives {_shown(derived)}"


def _is_same(stored: object, derived: object) -> bool:
    if isinstance(stored, float) and isinstance(derived, float):
        # Another build of numpy may differ in the last digits.
        return math.isclose(stored, derived, rel_tol=1e-9) or (math.isnan(stored) and math.isnan(derived))
    return stored == derived


def _shown(value: object) -> str:
    return (
        "absent" if value in (None, "") else shortened(f"{value:.11g}" if isinstance(value, float) else str(value), 200)
    )
