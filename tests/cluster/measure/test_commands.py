"""The user's own job. Most of these jobs print the times that they are told to, without taking them."""

import re
import shlex
import sys

import psutil
import pytest

from pytest_fabric.evidence.steps import StepTable
from pytest_fabric.node.step_log import FORMATS, read_step
from tests.support.processes import assert_all_end, wait_until
from tests.support.running import Project, finish

JOB = """
    import itertools, os, random, sys, time
    rank, kind = int(os.environ["RANK"]), sys.argv[1]
    assert (os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"]) == ("2", str(rank))
    assert os.environ["MASTER_ADDR"] == "127.0.0.1" and int(os.environ["MASTER_PORT"])
    open(f"{kind}{rank}.pid", "w").write(str(os.getpid()))
    draw = random.Random(1)
    for step in itertools.count(1):
        ms = 9000 if step <= 10 else draw.uniform(100, 200)
        if kind == "tail" and step > 10 and draw.random() < 0.15:
            ms = 900
        if kind == "straggler" and rank == 1:
            ms *= 3
        if kind == "crash" and rank == 1 and step == 30:
            sys.exit("CUDA out of memory <&>")
        if kind == "hang" and rank == 1 and step == 30:
            time.sleep(600)
        is_quiet = (kind == "one" and rank == 0) or (kind == "tenth" and step % 10)
        if not is_quiet:
            print(f"\\x1b[32mstep {step}\\x1b[0m {'lasted' if kind == 'other' else 'took'} {ms:.2f}", end="\\r")
        time.sleep(0.001)
"""


def entry(kind, limits="budget: {p95: 250 ms}"):
    command = shlex.join([sys.executable, "job.py", kind])
    return f"  {kind}: {{command: \"{command}\", pattern: 'step (?P<step>\\d+) took (?P<ms>[\\d.]+)', {limits}}}\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("jobs"))
    project.write("job.py", JOB)
    entries = [entry(kind) for kind in ("uniform", "one", "straggler", "crash")]
    entries += [entry(kind, "budget: {p95: 250 ms}, timeout: 2 s") for kind in ("hang", "other")]
    entries.append(entry("tail", "budget: {p50: 250 ms, p95: 250 ms}"))
    entries.append(entry("tenth", "budget: {p95: 250 ms, mean: 250 ms}, steps: 20"))
    entries.append("  absent: {command: no-such-program, format: megatron, budget: {p95: 1 s}}\n")
    entries.append("collectives: {after: {op: reduce, size: 8 B, ceiling: {p50: 60 s}}}\n")
    selection = ["suites/test_step_time.py", "suites/test_collectives.py"]
    return project.fabric(*selection, thresholds="device: cpu\nstep_time:\n" + "".join(entries))


@pytest.mark.process
@pytest.mark.parametrize("kind", ["uniform", "one"])
def test_a_known_p95_is_reported_without_the_warm_up(run, kind):
    check = run.checks[f"{kind}-p95-quiet"]
    assert (check["outcome"], check["value"]) == ("pass", pytest.approx(0.195, rel=0.05))


@pytest.mark.process
def test_a_good_median_with_a_slow_tail_is_rejected(run):
    assert (run.outcomes["tail-p50-quiet"], run.outcomes["tail-p95-quiet"], run.verdict) == ("pass", "fail", "reject")


@pytest.mark.process
def test_the_slowest_rank_counts_and_is_named(run):
    check = run.checks["straggler-p95-quiet"]
    assert (check["outcome"], check["value"]) == ("fail", pytest.approx(3 * 0.195, rel=0.05))
    assert re.search(r"[Rr]ank 1 on \S+ takes .* 200% more than the others", check["message"])


@pytest.mark.process
def test_a_log_of_every_tenth_step_proves_a_mean_but_no_percentile(run):
    assert (run.outcomes["tenth-p95-quiet"], run.outcomes["tenth-mean-quiet"]) == ("inconclusive", "pass")
    assert "does not show every step" in run.checks["tenth-p95-quiet"]["message"]
    assert run.checks["tenth-mean-quiet"]["samples"] == 20


@pytest.mark.process
@pytest.mark.parametrize(
    ("kind", "reason", "last_line"),
    [
        ("crash", "exited with status 1", "| CUDA out of memory <&>"),
        ("hang", "has printed no step for", "| step 29 took"),
        ("other", "no line of the output matched", " lasted "),
        ("absent", "exited with status 127", "no-such-program"),
    ],
)
def test_a_broken_job_is_an_error_that_shows_its_last_lines(run, kind, reason, last_line):
    check = run.checks[f"{kind}-p95-quiet"]
    assert check["outcome"] == "error"
    assert reason in check["message"]
    assert last_line in check["message"]


@pytest.mark.process
def test_jobs_are_stopped_and_the_workers_come_back(run):
    pids = [int(path.read_text()) for path in run.folder.parent.glob("*.pid")]
    assert len(pids) == 16
    assert_all_end([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])
    assert (run.outcomes["after-reduce-8B-p50-quiet"], len(run.records("workers"))) == ("pass", 2)


@pytest.mark.slow
def test_a_killed_agent_takes_the_job_and_its_children_along(project):
    job = "sh -c 'sleep 600 & echo $! > $RANK.pid; wait'"
    thresholds = f'device: cpu\nstep_time: {{a: {{command: "{job}", format: nemo, budget: {{p95: 1 s}}}}}}'
    process, folder = project.start_fabric(thresholds=thresholds)
    wait_until(lambda: (project.path / "1.pid").exists() and (project.path / "1.pid").read_text(), "the job")
    started = psutil.Process(process.pid).children(recursive=True)
    assert [each.name() for each in started].count("python") <= 3  # The agent, and a watcher for each rank.
    psutil.Process(process.pid).children()[0].kill()
    assert finish(process, folder).verdict == "inconclusive"
    assert_all_end(started)


def test_steps_are_matched_by_number_across_ranks_and_epochs():
    table = StepTable(warmup=1)
    for rank, steps in {0: [(1, 9), (2, 1), (1, 5), (2, 1)], 1: [(1, 9), (2, 3), (1, 2)]}.items():
        for number, seconds in steps:
            table.add(("n", rank), number, seconds)
    assert [table.slowest[key] for key in table.matched()] == [3, 5]


@pytest.mark.parametrize(
    ("name", "median"),
    [
        ("megatron-deepspeed-full", 75.2496),
        ("megatron-srun-prefix", 0.087),
        ("megatron-slow-first-step", 243.4383),
        ("nemo-train-step-timing", 47.12),
    ],
)
def test_real_logs_are_read(captures, name, median):
    pattern = re.compile(FORMATS[name.partition("-")[0]])
    lines = (captures / "step-logs" / f"{name}.log").read_text().splitlines()
    seconds = sorted(step[1] for line in lines if (step := read_step(pattern, line)))
    assert seconds[len(seconds) // 2] == pytest.approx(median)


@pytest.mark.parametrize("text", ["nan", "0", "-3", "1.2.3"])
def test_a_time_that_is_no_time_is_refused(text):
    with pytest.raises(ValueError, match="in: took"):
        read_step(re.compile(r"took (?P<ms>\S+)"), f"took {text}")
