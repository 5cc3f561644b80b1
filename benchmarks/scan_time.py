"""Times a pair scan of 5 lab nodes, healthy and with one slow node, as a multiple of a healthy scan's wire time."""

import argparse
import sys
import tempfile
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from benchmarks.timing import print_row
from tests.lab.cluster import Lab
from tests.lab.scenarios import causes
from tests.support.running import Project

NODES, RATE, SLOW_RATE, SIZE = 5, 120, 45, 2 * 2**20
THRESHOLDS = f"{{device: cpu, bandwidth: {{rails: {{between: nodes, size: {SIZE} B, floor: 95 Mb/s}}}}}}"
WIRE_SECONDS = NODES * 2 * 8 * SIZE * 8 / (RATE * 1e6)
"""Eight samples each way in each of the five rounds, at the links' full rate."""
CASES = {"healthy": ([], 1.3), "slow": ([("node", "n3")], 3.5)}
"""Each case's findings and target."""


def seconds_by_wave(run):
    """Returns each wave's trials, and the seconds from its start to the next one's or to the last measurement."""
    waves = defaultdict(list)
    for trial in run.records("measurement"):
        waves[trial["wave"]].append(trial)
    marks = [trials[0]["time"] for trials in waves.values()] + [run.records("verified")[-1]["time"]]
    times = list(map(datetime.fromisoformat, marks))
    return [(trials, (times[place + 1] - times[place]).total_seconds()) for place, trials in enumerate(waves.values())]


def scan(project, case):
    findings, target = CASES[case]
    with Lab([NODES], rate=RATE) as lab:
        for _, node in findings:
            lab.slow_node(node, SLOW_RATE)
        run = project.fabric(*lab.exec_options(), thresholds=THRESHOLDS)
    assert causes(run) == findings, run.output
    samples = defaultdict(int)
    for record in run.records("samples"):
        samples[record["id"]] += len(record["seconds"])
    waves = seconds_by_wave(run)
    for trials, seconds in waves:
        pairs = ", ".join(f"{'-'.join(trial['nodes'])} ({samples[trial['id']]} samples)" for trial in trials)
        print(f"  {seconds:5.2f} s  {trials[0]['purpose']}: {pairs}")
    total = sum(seconds for _, seconds in waves)
    ratio = total / WIRE_SECONDS
    return print_row(
        f"A {case} scan, within {target} times the wire time", f"{total:.1f} s, {ratio:.2f}", ratio <= target
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not scan(Project(Path(scratch)), parser.parse_args().case))
