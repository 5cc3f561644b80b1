from tests.lab.cluster import Lab
from tests.lab.scenarios import unmet

# n2 and n4 are the spare nodes, and their load crosses the same uplink as the traffic between n1 and n3.
THRESHOLDS = """
device: cpu
collectives:
  sum: {op: all_reduce, size: 128 KiB, floor: {busbw: 70 Mb/s}, under: [quiet, shared], timeout: 20 s}
step_time:
  job: {workload: ddp-v1, warmup: 2, budget: {p50: 5 s}, under: shared, slowdown: 15%, scaling: 90%}
contention:
  shared: {pattern: permutation, spare_nodes: 2, size: 4 MiB}
"""


def test_a_cluster_passes_quiet_and_fails_under_load(project):
    with Lab([2, 2], rate=200, uplink=100) as lab:
        run = project.fabric(*lab.exec_options(), thresholds=THRESHOLDS)
    failed = ["sum-all_reduce-128KiB-busbw-shared", "job-p50-slowdown-shared", "job-scaling-shared"]
    assert (unmet(run), run.summary["findings"]) == (dict.fromkeys(failed, "fail"), []), run.output
    check = run.checks[failed[0]]
    assert check["slowdown"] > 0.4
    assert f"Slowdown {check['slowdown']:.0%} against quiet" in run.output
    assert {tuple(load["nodes"]) for load in run.records("load")} == {("n2", "n4")}
    assert run.checks["job-p50-shared"]["job"]["communication"] > 0.5
