import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from junitparser import JUnitXml, Properties
from markdown_it import MarkdownIt

from pytest_fabric.audit.gate import Decision
from pytest_fabric.audit.gate_reports import markdown, merged_junit
from pytest_fabric.audit.stored_reports import disagreements
from pytest_fabric.evidence.records import OwnTest
from pytest_fabric.report import junit
from pytest_fabric.run.stored import judge_folder
from tests.audit.runs import AGREED, healthy, record_run, report_of
from tests.support.simulator.model import Model

HOSTILE = ["a\x01", "a\\x01", "<script>&]]>\"'\ufffe\n# [x](http://y) @all `` a\\|b | *c* ![](z)" + "x" * 2000]


def cases_in(written):
    return [case for suite in JUnitXml.fromstring(written) for case in suite]


def kind_of(case):
    return type(case.result[0]).__name__ if case.result else "passed"


def tally(cases):
    """Counts the results of each kind that the cases represent, including merged ones."""
    counts = Counter()
    for case in cases:
        counts[kind_of(case)] += next((int(p.value) for p in case.child(Properties) or () if p.name == "folded"), 1)
    return counts


def has_unique_names(cases):
    return len({(case.classname, case.name) for case in cases}) == len(cases)


@pytest.fixture
def hostile(tmp_path):
    model = Model([3])
    model.nodes, model.leaf_of = HOSTILE, dict.fromkeys(HOSTILE, 0)
    return record_run(tmp_path / "*run* <b>", AGREED, model.slow_node(HOSTILE[2], 0.3))


def test_junit_is_valid_and_its_names_unique_whatever_the_hosts_are_called(command, hostile):
    cases = cases_in((hostile / "junit.xml").read_bytes())
    assert len(cases) == len(report_of(hostile).judgement.results)
    assert has_unique_names(cases)
    status, output = command("gate", hostile, "--thresholds=agreed.yaml")
    assert (status, "junit.xml" in output, "\x01" in output, "\n# " in output) == (1, False, False, False)


def test_users_text_stays_text_in_markdown_which_is_appended(command, hostile, good):
    Path("page.md").write_text("Earlier")
    command("gate", good, hostile, "--thresholds=agreed.yaml", "--markdown=page.md")
    page = Path("page.md").read_text()
    assert page.startswith("Earlier\n\n## Gate: REFUSED. 1 of 2 runs refused.\n\n### Refused: ")
    tokens = MarkdownIt("commonmark").enable("table").parse(page)
    spans = [span for token in tokens for span in token.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(mark in span.content for span in spans for mark in "<@*|`" if span.type == "text")
    rows = [line for line in page.splitlines() if line.startswith("| **fail** |")]
    cells = [token.children[0].content for token in MarkdownIt().enable("table").parse(page) if token.children]
    assert (len(rows), ">= 40 GB/s" in cells) == (1, True)
    assert any(cell.startswith("bandwidth: rails-quiet-<script>") and "a\\|b | *c*" in cell for cell in cells)


def test_markdown_keeps_to_its_room_and_puts_refusals_first(command, good, bad):
    decisions = [Decision(good, report_of(good), [])] * 50 + [Decision(bad, report_of(bad), ["too slow"])]
    for room in (1_000, 20_000):
        page = markdown(decisions, room).decode()
        assert len(page.encode()) <= room
        assert all(part in page for part in ("1 of 51 runs refused", "too slow", "Shortened to fit"))
    Path("page.md").write_text("x" * (2**20 - 900))
    command("gate", good, bad, "--thresholds=agreed.yaml", "--markdown=page.md")
    assert 2**20 - 900 < Path("page.md").stat().st_size <= 2**20


def test_merged_junit_has_every_run_and_the_gates_own_refusals(command, good, tmp_path):
    twin = record_run(tmp_path / "other" / good.name, AGREED, healthy(), smoke=True)
    status, _ = command("gate", good, good, twin, "nowhere", "--thresholds=agreed.yaml", "--junit=out/all.xml")
    cases = cases_in(Path("out/all.xml").read_bytes())
    assert (status, len(cases)) == (2, 2 * len(cases_in((good / "junit.xml").read_bytes())) + 3)
    assert has_unique_names(cases)
    failures = {case.classname: case.result[0].text for case in cases if kind_of(case) == "Failure"}
    assert list(failures) == ["good1 (2).gate", "nowhere.gate"]
    assert "the verdict is smoke" in failures["good1 (2).gate"]


def on_many_nodes(judged, nodes, failing):
    """Repeats each result of n1 for that many nodes, and makes the first few nodes fail."""
    results = [
        replace(each, check=replace(each.check, node=f"gpu{node:04}"))
        for each in judged.judgement.results
        if each.check.node == "n1" and each.met and each.samples
        for node in range(nodes)
    ]
    results = [replace(each, outcome="fail") if int(each.check.node[3:]) < failing else each for each in results]
    return replace(judged, judgement=replace(judged.judgement, results=results))


def test_passes_give_way_first_and_no_failure_is_lost(good, monkeypatch):
    judged, worse = (on_many_nodes(judge_folder(good), nodes=10, failing=failing) for failing in (4, 5))
    shapes, size = [], junit.MOST_BYTES
    while len(written := junit.junit_xml(judged)) < size:
        size = len(written)
        monkeypatch.setattr(junit, "MOST_BYTES", size - 1)
        cases = cases_in(written)
        assert tally(cases) == {"Failure": 8, "passed": 12}
        kinds = Counter(map(kind_of, cases))
        shapes.append((kinds["Failure"], kinds["passed"]))
        (good / "junit.xml").write_bytes(written)
        assert disagreements(judged, ["junit.xml"]) == []
        assert disagreements(worse, ["junit.xml"])
    assert list(dict.fromkeys(shapes)) == [(8, 12), (8, 2), (2, 2), (1, 1)]


@pytest.mark.slow
def test_merged_runs_of_1024_nodes_stay_under_30_mb_with_every_failure(good):
    report = on_many_nodes(judge_folder(good), nodes=1024, failing=2)
    long = [replace(each, statement="x" * 8000) for each in report.judgement.results]
    report = replace(report, judgement=replace(report.judgement, results=long))
    assert sum(len(each.message) for each in long) * 2 > 30e6
    written = merged_junit([Decision(good, report, ["refused"])] * 2)
    assert len(written) < 30e6
    assert written.count(b"<failure ") == 2 * (1 + 2 * 2)


def test_own_tests_have_pytests_names_and_appear_once_in_its_file(tmp_path):
    own = [
        (OwnTest(id="site/test_a.py::TestDisk::test_size[a::b/c.py]"), "failed"),
        (OwnTest(id="site/test_a.py::test_skipped"), "skipped"),
        (OwnTest(id="site/test_broken.py"), "error"),
    ]
    report = report_of(record_run(tmp_path / "run", AGREED, healthy(), own=own))
    (tmp_path / "pytest.xml").write_text("""<testsuites><testsuite name="pytest">
        <testcase classname="ci.site.test_a.TestDisk" name="test_size[a::b/c.py]"><failure>trace</failure></testcase>
        <testcase classname="ci.site.test_a.TestDisk" name="test_size[a::b/c.py]"><error>teardown</error></testcase>
        <testcase classname="ci.site.test_a" name="test_skipped"><skipped/></testcase>
        <testcase classname="ci" name="site.test_broken"><error>no module</error></testcase>
        <testcase classname="ci.site.test_a" name="test_unmarked"/>
        </testsuite></testsuites>""")
    runs_own = shutil.copy(tmp_path / "pytest.xml", report.folder / "junit.xml")
    assert junit.amended_junit_xml(runs_own, report, "ci") == junit.junit_xml(report)
    cases = cases_in(junit.amended_junit_xml(tmp_path / "pytest.xml", report, "ci"))
    theirs = [case for case in cases if not case.classname.startswith("ci.suites")]
    assert [(case.classname, case.name, kind_of(case)) for case in theirs] == [
        ("ci.site.test_a", "test_unmarked", "passed"),
        ("ci.site.test_a.TestDisk", "test_size[a::b/c.py]", "Failure"),
        ("ci.site.test_a", "test_skipped", "Error"),
        ("ci", "site.test_broken", "Error"),
    ]
    assert theirs[1].result[0].text.endswith("trace\n\nteardown")
