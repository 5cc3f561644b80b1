"""Prints how well the default `spread` tells slow nodes from healthy noise.

`simulated SEEDS` runs seeded clusters under the real controller and judge. `lab RUNS` runs healthy lab clusters with no
threshold file, and needs root.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from pytest_fabric.run.automatic.choice import SPREAD
from tests.lab.cluster import Lab
from tests.support.running import Project
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import UnwrittenRecorder, judge, measure

THRESHOLDS = f"bandwidth: {{rails: {{between: nodes, spread: {SPREAD}}}, host: {{between: host, spread: {SPREAD}}}}}"


def simulated(seed, has_slow_nodes):
    """Returns the verdict, and whether exactly the slow nodes were blamed. Up to 70% of the nodes are slow."""
    draw = random.Random(seed)
    noise = {"noise": draw.uniform(0.01, 0.1), "variation": draw.uniform(0, 0.1), "stalls": draw.uniform(0, 0.02)}
    model = Model([draw.randint(4, 12)], rails=draw.randint(1, 2), seed=seed, **noise)
    slow = draw.sample(model.nodes, draw.randint(1, int(0.7 * len(model.nodes))) if has_slow_nodes else 0)
    for node in slow:
        model.slow_node(node, draw.uniform(0.2, 0.6))
    with tempfile.TemporaryDirectory() as name:
        run = judge(Path(name), measure(model, THRESHOLDS, Path(name), recorder=UnwrittenRecorder))
    return run.verdict, sorted(run.causes) == sorted(("node", node) for node in slow)


def in_the_lab(project):
    with Lab([2, 2]) as lab:
        run = project.fabric(*lab.exec_options())
    if run.status:
        print(run.output)
    return run.verdict, run.status


if __name__ == "__main__":
    where, runs = sys.argv[1], int(sys.argv[2])
    if where == "lab":
        with tempfile.TemporaryDirectory() as folder:
            start, project = time.monotonic(), Project(Path(folder))
            outcomes = Counter(in_the_lab(project) for _ in range(runs))
        print(
            f"(verdict, exit status) of 4 healthy nodes: {dict(outcomes)}; {(time.monotonic() - start) / runs:.0f} s each"
        )
    else:
        for label, has_slow_nodes in (("healthy", False), ("with slow nodes", True)):
            outcomes = Counter(simulated(seed, has_slow_nodes) for seed in range(runs))
            print(f"(verdict, blamed exactly the slow nodes), {label}: {dict(outcomes)}", flush=True)
