import hashlib
import shutil
from datetime import datetime, timedelta, timezone

import pytest

from pytest_fabric.evidence.records import OwnTest
from tests.audit.runs import (
    AGREED,
    LOOSE,
    contents,
    dated,
    edit_records,
    edit_summary,
    healthy,
    record_run,
    rewrite_reports,
    slow,
    swap,
)


@pytest.fixture
def gate(command):
    def gate(*arguments):
        has_own = any(str(argument).startswith("--thresholds=") for argument in arguments)
        return command("gate", *([] if has_own else ["--thresholds=agreed.yaml"]), *arguments)

    return gate


@pytest.fixture
def refusal(gate):
    def refusal(*arguments):
        status, output = gate(*arguments)
        assert (status, output.splitlines()[-1][:13]) == (1, "Gate: REFUSED"), output
        assert output.count("Verdict: ACCEPT") == output.count(": accepted."), output
        return output

    return refusal


def test_all_runs_must_be_accepted(gate, refusal, good, bad):
    before = contents(good)
    status, output = gate(good)
    assert (status, output.splitlines()[-1]) == (0, "Gate: PASSED. 1 run accepted.")
    assert ("The run started at" in output, "Replay" in output) == (True, False)
    assert "the verdict is reject: a required check failed (rails-quiet-n2)" in refusal(good, bad)
    assert "1 of 2 runs refused" in refusal(bad, good)
    assert contents(good) == before


def test_no_stored_verdict_gets_a_rejected_run_through(refusal, good, bad):
    edit_summary(bad, lambda summary: summary.update(verdict="accept"))
    assert "the verdict is reject" in refusal(bad)
    for name in ("summary.json", "junit.xml"):
        shutil.copy(good / name, bad)
    assert "the verdict is reject" in refusal(bad)


def test_the_agreed_file_is_compared_by_meaning(gate, good, tmp_path):
    (tmp_path / "base.yaml").write_text("bandwidth: {wished: {required: no, floor: 1000 GB/s, between: host}}")
    (tmp_path / "agreed.yaml").write_text(
        "# Schedule B\nextends: base.yaml\nconfidence: 95.0%\nnodes: 3\nbandwidth:\n"
        "  pcie: {floor: 30 GB/s, between: host, timeout: 300 s}\n"
        "  rails: {clause: 'B.2', between: nodes, floor: 320 Gb/s}\n"
    )
    assert gate(good)[0] == 0


def test_a_run_from_before_a_key_had_a_default_still_agrees(gate, good):
    swap(good / "thresholds.yaml", r" +at_once: false\n", "", count=0)
    digest = hashlib.sha256((good / "thresholds.yaml").read_bytes()).hexdigest()
    assert gate(edit_records(good, lambda lines: lines[0].update(thresholds_sha256=digest)))[0] == 0


@pytest.mark.parametrize(
    ("used", "keys"),
    [
        (LOOSE, "bandwidth.rails.floor (1 GB/s, not 40 GB/s)"),
        (AGREED + "env: {NCCL_ALGO: Ring}", "env.NCCL_ALGO (Ring, not absent)"),
        (AGREED + "confidence: none", "confidence (absent, not 95%)"),
        (AGREED.replace("30 GB/s", "30 GB/s, required: false"), "bandwidth.pcie.required (false, not true)"),
        (AGREED.partition("  wished")[0], "bandwidth.wished (absent, not present)"),
    ],
)
def test_a_run_with_other_thresholds_is_refused_with_the_keys(refusal, tmp_path, used, keys):
    assert f"other thresholds than agreed.yaml: {keys}." in refusal(record_run(tmp_path / "run", used, healthy()))


def test_a_replay_against_looser_thresholds_does_not_get_through(refusal, bad, tmp_path):
    swap(bad / "thresholds.yaml", "40 GB/s", "1 GB/s")
    assert '"verdict": "accept"' in (rewrite_reports(bad) / "summary.json").read_text()
    assert "the verdict is reject" in refusal(bad)
    (tmp_path / "agreed.yaml").write_text(LOOSE)
    assert "thresholds.yaml is not the file that the run was measured with" in refusal(bad)


def test_a_cluster_must_state_its_nodes(refusal, tmp_path):
    (tmp_path / "agreed.yaml").write_text(loose := AGREED.replace("nodes: 3\n", ""))
    run = record_run(tmp_path / "run", loose, healthy())
    assert "does not state `nodes`" in refusal(run)
    assert "has records of n2, n3" in refusal(edit_records(run, lambda lines: lines[0].update(nodes=["n1"])))


def test_smoke_partial_and_unfinished_runs_are_refused(refusal, good, tmp_path):
    assert "the verdict is smoke" in refusal(record_run(tmp_path / "smoke", AGREED, healthy(), smoke=True))
    partial = record_run(tmp_path / "partial", AGREED, slow(), leave_out="rails")
    assert "the verdict is partial" in refusal(partial)
    rewrite_reports(edit_records(partial, lambda lines: lines[1].update(not_selected=[])))
    assert "the verdict is inconclusive" in refusal(partial)
    assert "the run did not finish" in refusal(rewrite_reports(edit_records(good, list.pop)))


def test_a_teams_own_test_counts_and_cannot_be_dropped_unseen(refusal, tmp_path):
    run = record_run(tmp_path / "run", AGREED, healthy(), own=[(OwnTest(id="test_site.py::test_disk"), "failed")])
    assert "a required check failed (test_disk)" in refusal(run)
    assert "test_disk is not a test of this run" in refusal(edit_records(run, lambda lines: lines[1].pop("own_tests")))


def test_age_goes_by_the_evidences_own_times(gate, refusal, good):
    now = datetime.now(timezone.utc)
    rewrite_reports(dated(good, now - timedelta(hours=25)))
    assert gate(good, "--max-age=2d")[0] == 0
    assert "more than 24 h ago" in refusal(good, "--max-age=24h")
    rewrite_reports(edit_records(good, lambda lines: lines[0].update(time=now.isoformat())))
    assert "more than 24 h ago" in refusal(good, "--max-age=24h")
    rewrite_reports(edit_records(good, lambda lines: [line.pop("time") for line in lines[1:]]))
    assert "a record without a UTC time" in refusal(good, "--max-age=24h")
    assert "a time in the future" in refusal(rewrite_reports(dated(good, now + timedelta(hours=1))), "--max-age=24h")


def test_imported_evidence_needs_allowing_and_has_no_age(gate, refusal, imported, tmp_path):
    shutil.copy("logs.yaml", "agreed.yaml")
    assert "needs --allow-imported" in refusal(imported)
    assert gate(imported, "--allow-imported")[0] == 0
    assert "cannot satisfy --max-age" in refusal(imported, "--allow-imported", "--max-age=1h")
    shutil.copy("logs.yaml", imported / "thresholds.yaml")
    swap(tmp_path / "agreed.yaml", "38 GB/s", "380 GB/s")
    assert "the verdict is reject" in refusal(rewrite_reports(imported), "--allow-imported")
    assert "lists imported files" in refusal(edit_records(imported, lambda lines: lines[0].update(source="live")))


def test_a_live_run_cannot_pass_for_an_import(refusal, good):
    edit_records(good, lambda lines: lines[0].update(source="import"))
    assert "its records are not those of an import" in refusal(good, "--allow-imported")


def test_the_same_run_counts_once_but_a_changed_copy_is_refused(gate, refusal, good, copy_of):
    copy = copy_of("good")
    status, output = gate(good, copy, good)
    assert (status, output.splitlines()[-1], output.count("counted once")) == (0, "Gate: PASSED. 1 run accepted.", 2)
    (copy / "junit.xml").unlink()
    assert "junit.xml is missing" in refusal(good, copy)


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        (r'<testcase name="test_floor\[pcie-quiet-n1.*?</testcase>', "", "test_floor[pcie-quiet-n1] is missing"),
        (r'<testcase name="test_floor\[pcie-quiet-n1.*?</testcase>', r"\g<0>\g<0>", "there more than once"),
        ("pcie-quiet-n1", "pcie-quiet-n9", "test_floor[pcie-quiet-n9] is not a test of this run"),
        (r"(?s)<skipped .*?</skipped>", "", "is passed, and the evidence gives skipped"),
        ('"limit" value="4', '"limit" value="9', "limit is 90000000000, and the evidence gives 40000000000"),
        ('<property name="bound" value="4[^>]*>', "", "bound is absent"),
        ('value="accept"', 'value="reject"', "verdict is reject"),
        ('value="H100"', 'value="B200"', "gpu is B200, and the evidence gives H100"),
        ('value="n1,n2,n3"', 'value="n1,n2,n3,n4"', "nodes is n1,n2,n3,n4"),
        ('skipped="3"', 'skipped="0"', "it counts 0 skipped, and lists 3"),
        ("</testsuites>", "", "it is damaged"),
        ("<testsuites", '<!DOCTYPE a [<!ENTITY b "c">]><testsuites', "it is damaged"),
    ],
)
def test_the_junit_file_is_held_against_the_evidence(refusal, good, old, new, told):
    swap(good / "junit.xml", old, new)
    output = refusal(good)
    assert "junit.xml disagrees with the evidence" in output
    assert (told in output, "replay" in output, "try that one" in output) == (True, False, False)


def test_a_replay_or_another_version_is_named_as_a_cause_but_excuses_nothing(gate, refusal, good):
    edit_records(good, lambda lines: lines[0].update(version="0.0.1"))
    swap(good / "junit.xml", '"replayed" value="false"', '"replayed" value="true"')
    assert gate(good)[0] == 0
    swap(good / "junit.xml", 'value="accept"', 'value="partial"')
    output = refusal(good)
    assert ("from pytest-fabric 0.0.1" in output, "use the original folder" in output) == (True, True)


@pytest.mark.parametrize(
    ("argument", "told"),
    [
        ("nowhere", "nowhere is not a run's folder"),
        ("--max-age=24", "--max-age: `24` has no unit"),
        ("--max-age=", "--max-age: `` is not a duration"),
        ("--thresholds=", "--thresholds is empty"),
        ("--thresholds=absent.yaml", "neither a file"),
        ("--junit=good1/junit.xml", "inside a run's folder"),
        ("--markdown=agreed.yaml", "is the threshold file"),
        ("--junit=agreed.yaml/x.xml", "cannot write"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(gate, good, tmp_path, argument, told):
    before = contents(tmp_path)
    status, output = gate(good, argument)
    assert (status, told in output, "PASSED" in output) == (2, True, False), output
    assert contents(tmp_path) == before
