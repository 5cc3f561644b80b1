"""Prints how well the default `spread` tells slow nodes from healthy noise.

`simulated SEEDS` runs seeded clusters under the real controller and judge. `healthy RUNS`, `node RUNS`, `rail RUNS` and
`pair RUNS` run four lab nodes with no threshold file and with that fault, and need root. Further arguments go to
pytest: `-k outliers` leaves out the rest of cpu-smoke, which takes two thirds of the time.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from pytest_fabric.run.automatic.choice import SPREAD
from tests.lab.cluster import Lab
from tests.lab.scenarios import causes
from tests.support.running import Project
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import UnwrittenRecorder, judge, measure

THRESHOLDS = f"bandwidth: {{rails: {{between: nodes, spread: {SPREAD}}}, host: {{between: host, spread: {SPREAD}}}}}"
FAULTS = {
    "healthy": lambda lab: None,
    "node": lambda lab: lab.slow_node("n3", 100),
    "rail": lambda lab: lab.slow_node("n3", 100, rail=1),
    "pair": lambda lab: lab.slow_pair("n1", "n3", 100),
}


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


def in_the_lab(project, fault):
    with Lab([2, 2], rails=2 if fault == "rail" else 1) as lab:
        FAULTS[fault](lab)
        interfaces = ",".join(f"rail{rail}" for rail in range(lab.rails))
        options = [f"--fabric-interface={interfaces}"] if lab.rails > 1 else []
        run = project.fabric(*lab.exec_options(), *options, *sys.argv[3:])
    if bool(run.status) == (fault == "healthy"):
        print(run.output)
    print(run.last_line, flush=True)
    return run.verdict, run.status, *causes(run)


if __name__ == "__main__":
    what, runs = sys.argv[1], int(sys.argv[2])
    if what in FAULTS:
        with tempfile.TemporaryDirectory() as folder:
            start, project = time.monotonic(), Project(Path(folder))
            outcomes = Counter(in_the_lab(project, what) for _ in range(runs))
        print(f"(verdict, exit status, findings): {dict(outcomes)}; {(time.monotonic() - start) / runs:.0f} s each")
    else:
        for label, has_slow_nodes in (("healthy", False), ("with slow nodes", True)):
            outcomes = Counter(simulated(seed, has_slow_nodes) for seed in range(runs))
            print(f"(verdict, blamed exactly the slow nodes), {label}: {dict(outcomes)}", flush=True)
