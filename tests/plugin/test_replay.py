import json
import shutil

import pytest

from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.storage import read_evidence
from pytest_fabric.judge.verdict import judge_run
from tests.support.running import label_of

NO_PROCESSES = """
    import sys

    def refuse(event, arguments):
        assert event not in ("subprocess.Popen", "os.fork"), "a process was started"

    def pytest_sessionstart():
        sys.addaudithook(refuse)
"""
PEERS = "device: cpu\nbandwidth: {renamed: {between: peers, size: 64 KiB, floor: 2 kB/s}}\n"


def test_a_replay_gives_the_live_runs_results_and_touches_no_hardware(project, mixed):
    project.write("conftest.py", NO_PROCESSES)
    replay = project.fabric(f"--fabric-evidence={mixed.folder}")
    assert (replay.status, replay.verdict) == (mixed.status, mixed.verdict)
    assert replay.summary["checks"] == mixed.summary["checks"]
    assert (replay.summary["replayed"], mixed.summary["replayed"]) == (True, False)
    for name in ("evidence.jsonl", "thresholds.yaml"):
        assert (replay.folder / name).read_bytes() == (mixed.folder / name).read_bytes()


def test_a_smoke_run_stays_one_and_its_own_folder_is_never_overwritten(project, smoke):
    assert project.fabric(f"--fabric-evidence={smoke.folder}").verdict == "smoke"
    again = project.pytest("--fabric", f"--fabric-evidence={smoke.folder}", f"--fabric-out={smoke.folder}")
    assert again.status == 4
    assert "never overwrites" in again.output


def test_other_thresholds_are_matched_by_what_was_measured(project, mixed):
    replay = project.fabric(f"--fabric-evidence={mixed.folder}", thresholds=PEERS)
    assert (replay.status, replay.verdict) == (0, "accept")
    assert replay.checks["renamed-quiet"]["value"] == mixed.checks["easy-quiet"]["value"]


@pytest.fixture
def rejudge(mixed, tmp_path):
    """Judges an edited copy of the evidence. Gives the verdict and the result for `renamed`."""

    def rejudge(thresholds=PEERS, edit=lambda lines: lines):
        lines = (mixed.folder / "evidence.jsonl").read_text().splitlines(keepends=True)
        (tmp_path / "evidence.jsonl").write_text("".join(edit(lines)))
        (tmp_path / "limits.yaml").write_text(thresholds)
        limits, evidence = load_thresholds(tmp_path / "limits.yaml"), read_evidence(tmp_path)
        judgement = judge_run(expand_checks(limits, evidence.run.nodes), set(), limits, evidence, smoke=False)
        return judgement.verdict, {label_of(each.check.id): each for each in judgement.results}["renamed-quiet"]

    return rejudge


@pytest.mark.parametrize(
    ("thresholds", "reason"),
    [
        (PEERS.replace("64 KiB", "128 KiB"), "absent from the evidence"),
        (PEERS.replace("peers,", "peers, direction: both,"), "absent from the evidence"),
        (PEERS.replace("cpu", "cuda"), "the evidence is from cpu"),
        (PEERS + "ranks_per_node: 8", "from 2 ranks, and the thresholds ask for 8"),
        (PEERS + "env: {NCCL_DEBUG: INFO}", "not taken with NCCL_DEBUG=INFO"),
        (PEERS.replace("peers,", "peers, min_samples: 100000,"), "a pass needs at least 100,000 samples"),
    ],
)
def test_evidence_of_something_else_proves_nothing(rejudge, thresholds, reason):
    verdict, result = rejudge(thresholds)
    assert verdict == "inconclusive"
    assert reason in result.message


def without(*markers):
    return lambda lines: [line for line in lines if not all(marker in line for marker in markers)]


def with_first_sample(value):
    def edit(lines):
        at = next(number for number, line in enumerate(lines) if '"type":"samples"' in line)
        record = json.loads(lines[at])
        record["seconds"][0] = value
        return [*lines[:at], json.dumps(record) + "\n", *lines[at + 1 :]]

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        without('"flow":"1>0"'),
        without('"type":"verified"', '"flow":"0>1"'),
        without('"type":"samples"', '"flow":"0>1"'),
        with_first_sample(float("nan")),
        with_first_sample(0),
        with_first_sample(-1),
    ],
    ids=["flow", "verification", "samples", "nan", "zero", "negative"],
)
def test_a_missing_or_senseless_part_is_an_error(rejudge, edit):
    verdict, result = rejudge(edit=edit)
    assert (verdict, result.outcome, result.coverage) == ("inconclusive", "error", 0.5)


def test_no_cut_off_evidence_is_accepted(rejudge, mixed):
    whole = (mixed.folder / "evidence.jsonl").read_text()
    assert rejudge()[0] == "accept"
    for length in [*range(whole.index("\n") + 1, len(whole) - 1, len(whole) // 60), len(whole) - 2]:
        assert rejudge(edit=lambda lines, length=length: [whole[:length]])[0] == "inconclusive"


def test_a_replay_without_an_end_marker_is_red_everywhere(project, smoke):
    cut = shutil.copytree(smoke.folder, project.path / "cut")
    lines = (cut / "evidence.jsonl").read_text().splitlines(keepends=True)
    (cut / "evidence.jsonl").write_text("".join(lines[:-1]))
    replay = project.fabric(f"--fabric-evidence={cut}", "--junitxml=own.xml")
    assert (replay.status, replay.verdict) == (1, "inconclusive")
    assert "did not finish" in replay.last_line
    assert "did not finish" in (replay.folder / "junit.xml").read_text()
    assert "did not finish" in (project.path / "own.xml").read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: [], "the file is empty"),
        (lambda lines: lines[1:], ":1: not evidence"),
        (lambda lines: [lines[0].replace('"format":2', '"format":3')], ":1: evidence format 3; this version reads 1"),
        (lambda lines: [*lines[:2], "{oops\n", *lines[2:]], ":3: a damaged line"),
        (lambda lines: [lines[0], '{"type":"samples"}\n'], ":2: a damaged record: samples: needs the key `id`"),
        (lambda lines: lines + lines, "a record after the end marker"),
        (without('"type":"measurement"'), "measurement 1 has not begun"),
    ],
)
def test_damaged_evidence_is_refused_with_the_line(rejudge, edit, message):
    with pytest.raises(InputError, match=message):
        rejudge(edit=edit)
