"""Hangs, crashes and signals."""

import resource
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.faults import planted
from tests.support.processes import assert_all_end, wait_for_samples
from tests.support.running import clean_environment, finish, junit_cases, read_records

LONG_THEN_SHORT = """
    device: cpu
    collectives:
      long: {op: all_reduce, size: 8 B, ceiling: {p50: 60 s}, min_samples: 1000000, timeout: %s}
      short: {op: broadcast, size: 8 B, ceiling: {p50: 60 s}}
"""
LONG, SHORT = "long-all_reduce-8B-p50-quiet", "short-broadcast-8B-p50-quiet"


def worker(folder, rank):
    return psutil.Process(read_records(folder, "workers")[0]["ranks"][rank]["pid"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sent", "timeout", "message"),
    [(signal.SIGKILL, "2 min", "rank 1 was killed by SIGKILL"), (signal.SIGSTOP, "3 s", "no answer from rank")],
    ids=["crash", "hang"],
)
def test_a_failed_worker_costs_one_check_and_the_run_goes_on(project, sent, timeout, message):
    process, folder = project.start_fabric(thresholds=LONG_THEN_SHORT % timeout)
    started = wait_for_samples(process, folder)
    worker(folder, 1).send_signal(sent)
    run = finish(process, folder)
    assert (run.status, run.verdict) == (1, "inconclusive")
    assert run.outcomes == {"nodes": "pass", LONG: "error", SHORT: "pass"}
    assert message in run.checks[LONG]["message"]
    assert len(run.records("workers")) == 2
    assert_all_end(started)


@pytest.mark.slow
def test_the_only_agent_being_lost_blames_nobody_and_takes_its_workers_along(project):
    process, folder = project.start_fabric(thresholds=LONG_THEN_SHORT % "2 min")
    started = wait_for_samples(process, folder)
    worker(folder, 0).parent().kill()
    run = finish(process, folder)
    assert (run.status, run.verdict) == (1, "inconclusive")
    assert run.outcomes == {"nodes": "error", LONG: "error", SHORT: "error"}
    assert "the agent was killed by SIGKILL" in run.checks["nodes"]["message"]
    assert_all_end(started)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
def test_a_signal_leaves_evidence_reports_and_no_process(project, sent):
    process, folder = project.start_fabric("--junitxml=own.xml", thresholds=LONG_THEN_SHORT % "2 min")
    started = wait_for_samples(process, folder)
    process.send_signal(sent)
    run = finish(process, folder, deadline=30)
    assert_all_end(started, deadline=0)
    assert (run.status, run.verdict) == (2, "inconclusive")
    assert run.outcomes == {"nodes": "pass", LONG: "error", SHORT: "error"}
    assert run.last_line.startswith("Verdict: INCONCLUSIVE")
    assert sent.name in run.last_line
    for junit in (folder / "junit.xml", project.path / "own.xml"):
        assert [junit_cases(junit)[label][0] for label in ("nodes", LONG, SHORT)] == ["passed", "error", "error"]
    assert project.fabric(f"--fabric-evidence={folder}").summary["checks"] == run.summary["checks"]


def test_a_killed_controller_leaves_no_process_and_evidence_that_replays(project):
    process, folder = project.start_fabric(thresholds=LONG_THEN_SHORT % "2 min")
    started = wait_for_samples(process, folder)
    listening = [each.laddr.ip for child in started for each in child.net_connections() if each.status == "LISTEN"]
    worker(folder, 1).suspend()
    process.kill()
    finish(process, folder)
    assert_all_end(started)
    assert set(listening) == {"127.0.0.1"}
    replay = project.fabric(f"--fabric-evidence={folder}")
    assert (replay.verdict, replay.outcomes["nodes"]) == ("inconclusive", "pass")


def test_a_broken_torch_is_an_error_with_the_cause(project):
    run = project.fabric(
        thresholds=LONG_THEN_SHORT % "2 min",
        env=planted(project, "print('noise on stdout', flush=True); raise OSError('libcudnn.so.9 is missing')"),
    )
    assert run.outcomes == {"nodes": "error", LONG: "error", SHORT: "error"}
    assert "torch cannot be imported: OSError: libcudnn.so.9 is missing" in run.checks["nodes"]["message"]


def test_a_file_in_the_users_folder_does_not_shadow_the_agents_imports(project):
    project.write("torch.py", "raise RuntimeError('not the real one')")
    assert project.fabric("-k", "nodes", thresholds=LONG_THEN_SHORT % "2 min").outcomes == {"nodes": "pass"}


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_keeps_what_was_written(project):
    project.write("fabric.yaml", LONG_THEN_SHORT % "2 min")
    process = subprocess.Popen(
        [sys.executable, "-B", "-m", "pytest", "--fabric", "--fabric-out=out"],
        cwd=project.path,
        env=clean_environment(),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)),
    )
    run = finish(process, project.path / "out")
    assert (run.status, run.verdict) == (2, "inconclusive")
    assert "File too large" in run.last_line
    assert project.fabric("--fabric-evidence=out").outcomes == run.outcomes
