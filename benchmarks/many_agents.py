"""The real controller on 26 and on 256 real agents, all on this machine, whose workers answer at once."""

import resource
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.timing import print_row
from pytest_fabric.checks.checks import MeasuredCheck
from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.cluster.controller import Controller
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport.agents import Agents
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.judge.verdict import judge_run
from tests.support import stand_in_worker
from tests.support.agents import stand_in_site

FEW, MANY = 26, 256
RUNS = 3
SOFT_LIMIT = 256
THRESHOLDS = Thresholds.model_validate(
    {
        "device": "cpu",
        "ranks_per_node": "1",
        "bandwidth": {"rails": {"between": "nodes", "floor": "1 B/s"}, "host": {"between": "host", "floor": "1 B/s"}},
    }
)


class Cost(NamedTuple):
    """In seconds."""

    start: float
    """To connect, survey, start the workers and have each node try the others."""
    round: float
    round_cpu: float
    """The controller's own. The rest of a round is the agents', which on a cluster have processors of their own."""
    local: float
    """For a node-local check on every node."""


def timed(work, checks):
    wall, cpu = time.perf_counter(), time.process_time()
    for check in checks:
        work(check)
    return time.perf_counter() - wall, time.process_time() - cpu


def cost_of(count, folder):
    site = stand_in_site(count, folder)
    checks = expand_checks(THRESHOLDS, site.nodes, automatic=False)
    by_scope = {"pairs": [], "node": [], None: []}
    for check in checks:
        by_scope[check.measurement.scope if isinstance(check, MeasuredCheck) else None].append(check)
    run = records.RunStart(version="0", device="cpu", nodes=site.nodes, thresholds="-", thresholds_sha256="-")
    began = time.perf_counter()
    with closing(Agents(site, {}, StopRequest())) as agents, closing(Recorder(folder, run)) as recorder:
        gather, evidence = Controller(agents, THRESHOLDS, checks, recorder).gather, recorder.evidence
        timed(gather, by_scope[None])
        start = time.perf_counter() - began
        wall, cpu = timed(gather, by_scope["pairs"])
        rounds = len({trial.start.wave for trial in evidence.trials.values()})
        local, _ = timed(gather, by_scope["node"])
        recorder.add(records.End())
    judgement = judge_run(checks, set(), THRESHOLDS, evidence, smoke=False)
    assert judgement.verdict == "accept", [result.message for result in judgement.results if not result.met][:3]
    return Cost(start, wall / rounds, cpu / rounds, local)


def main():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    costs = {FEW: [], MANY: []}
    for count in (FEW, MANY) * RUNS:
        resource.setrlimit(resource.RLIMIT_NOFILE, (SOFT_LIMIT, hard))
        with tempfile.TemporaryDirectory() as folder:
            costs[count].append(cost_of(count, Path(folder)))
    few, many = (Cost(*map(median, zip(*each, strict=True))) for each in costs.values())
    print(f"From a soft limit of {SOFT_LIMIT} descriptors, all started in {few.start:.1f} s and {many.start:.1f} s")
    rows = []
    for what, small, large in ("A round", few.round, many.round), ("Its controller CPU", few.round_cpu, many.round_cpu):
        figures = f"{large * 1e3:.0f} ms on {MANY} agents, {small * 1e3:.1f} ms on {FEW}, {large / small:.1f}x"
        rows.append(print_row(f"{what}, at most 12x", figures, large <= 12 * small))
    alone = 2 * stand_in_worker.COPY_SECONDS  # To the device, and from it.
    figures = f"{many.local:.1f} s on {MANY} nodes, {few.local:.1f} s on {FEW}"
    return all([*rows, print_row(f"A node-local check of {alone} s, all at once", figures, many.local < 2 * alone)])


if __name__ == "__main__":
    sys.exit(not main())
