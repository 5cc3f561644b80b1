"""The commands on what a real `pytest --fabric` leaves."""

import hashlib
import shutil
import sys
from collections import Counter

import pytest

from pytest_fabric.audit.agreement import stored_thresholds
from pytest_fabric.checks.profiles import shipped_profiles
from pytest_fabric.evidence.storage import read_evidence
from tests.audit.runs import edit_records
from tests.support.running import Project, read_records

JOB = """
    from pathlib import Path

    Path(__file__).with_name("ran").touch()
    for step in range(300):
        print(f"step {step} took 5")
"""


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("live"))
    job = f"{sys.executable} {project.write('job.py', JOB)}"
    run = project.fabric(
        thresholds=f"""
        device: cpu
        bandwidth:
          peers: {{between: peers, size: 64 KiB, floor: 1 kB/s, clause: A.1}}
        step_time:
          mine: {{command: {job}, pattern: 'took (?P<ms>\\d+)', warmup: 0, budget: {{max: 1 s}}, min_duration: 0 s}}
        """
    )
    assert run.status == 0, run.output
    (project.path / "ran").unlink()
    return run.folder


def test_a_live_run_is_gated_signed_verified_and_counted_without_running_its_programs(command, keys, live, tmp_path):
    run, agreed = shutil.copytree(live, tmp_path / "run"), f"--thresholds={live.parent / 'limits1.yaml'}"
    for arguments in (
        ["sign", f"--key={keys / 'customer'}"],
        ["gate", agreed, "--max-age=1h", "--junit=all.xml", "--markdown=page.md"],
        ["sla", agreed],
        ["verify"],
    ):
        status, output = command(*arguments, run)
        assert (status, "no GPU was tested" in output) == (0, True), output
    assert not (live.parent / "ran").exists()


def test_a_cpu_run_cannot_pass_for_one_on_gpus(command, live, tmp_path):
    run = edit_records(shutil.copytree(live, tmp_path / "run"), lambda lines: lines[0].update(device="cuda"))
    edit_records(run, lambda lines: [line.update(inventory={}) for line in lines if line["type"] == "inventory"])
    assert "shows fewer GPUs than ranks" in command("gate", run, f"--thresholds={run / 'thresholds.yaml'}")[1]


def test_a_smoke_run_is_known_by_its_thresholds_whatever_its_flag_says(command, live, tmp_path):
    resolved = command("validate", "cpu-smoke", "--resolved")[1]
    for text in (resolved, shipped_profiles()["cpu-smoke"].read_text()):
        (tmp_path / "thresholds.yaml").write_text(text)
        assert stored_thresholds(tmp_path, read_evidence(live)).smoke
    assert not stored_thresholds(live, read_evidence(live)).smoke


def test_a_run_records_what_a_dispute_needs(live):
    run, *others = read_records(live)
    assert run["thresholds_sha256"] == hashlib.sha256((live / "thresholds.yaml").read_bytes()).hexdigest()
    assert all(record["time"].endswith("+00:00") for record in (run, *others))
    assert all(rank["torch"] for record in read_records(live, "workers") for rank in record["ranks"])
    assert len({record["wave"] for record in read_records(live, "measurement")}) == 2
    written = Counter()
    for record in read_records(live, "samples"):
        written[record["id"], record["flow"]] += len(record["seconds"])
    assert len(written) == 3
    assert written == {(record["id"], record["flow"]): record["samples"] for record in read_records(live, "verified")}
