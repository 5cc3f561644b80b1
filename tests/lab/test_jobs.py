"""Training jobs across lab nodes."""

import shlex
import sys

import pytest

from pytest_fabric.checks.presets import WORKLOADS
from tests.lab.cluster import Lab
from tests.lab.scenarios import causes, unmet

# Its steps really take the time that it prints. The first rank listens where torchrun's variables say.
JOB = """
    import itertools, os, random, socket, sys, time
    rank, kind = int(os.environ["RANK"]), sys.argv[1]
    meeting = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0:
        socket.create_server(meeting).accept()
    while rank == 1 and socket.socket().connect_ex(meeting):
        time.sleep(0.05)
    draw = random.Random(1)
    for step in itertools.count():
        planned = 0.06 if kind == "tail" and draw.random() < 0.15 else 0.02 + 0.02 * (step * 7 % 20) / 19
        start = time.perf_counter()
        time.sleep(planned * (3 if kind == "delayed" and rank == 1 else 1))
        print(f"step {step} took {time.perf_counter() - start}")
"""


def entry(kind, limits):
    command = shlex.join([sys.executable, "job.py", kind])
    return f"  {kind}: {{command: \"{command}\", pattern: 'step (?P<step>\\d+) took (?P<s>.+)', {limits}}}\n"


def test_a_users_job_on_two_nodes(project):
    project.write("job.py", JOB)
    entries = [
        entry("known", "budget: {p95: 1 s}, min_samples: 200"),
        entry("tail", "budget: {p50: 50 ms, p95: 50 ms}, min_samples: 200"),
        entry("delayed", "budget: {p50: 50 ms}, warmup: 0"),
    ]
    with Lab([2]) as lab:
        run = project.fabric(*lab.exec_options(), thresholds="device: cpu\nstep_time:\n" + "".join(entries))
    assert unmet(run) == {"tail-p95-quiet": "fail", "delayed-p50-quiet": "fail"}, run.output
    assert run.checks["known-p95-quiet"]["value"] == pytest.approx(0.0395, rel=0.05)
    assert "ank 1 on n2 takes" in run.checks["delayed-p50-quiet"]["message"]
    assert causes(run) == [("node", "n2")]


def test_every_workload_trains_across_nodes_and_reports_its_figures(project):
    entries = "".join(f"  {name}: {{workload: {name}, warmup: 1, budget: {{mean: 60 s}}}}\n" for name in WORKLOADS)
    with Lab([2], rate=1000) as lab:
        run = project.fabric(*lab.exec_options(), thresholds=f"device: cpu\nstep_time:\n{entries}")
    assert run.verdict == "accept", run.output
    for name in WORKLOADS:
        check = run.checks[f"{name}-mean-quiet"]
        job = check["job"]
        assert job["tokens_per_second"] == pytest.approx(job["tokens_per_step"] / check["value"])
        assert [rank["node"] for rank in job["rank_times"]] == lab.nodes
        assert 0 <= job["communication"] < 1
        assert job["scaling"] > 0
