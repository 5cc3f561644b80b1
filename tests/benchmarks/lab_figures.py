"""Prints the lab's figures in docs/clusters.md: agreement with iperf3, and how often a healthy cluster is accepted."""

import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.lab.cluster import Lab
from tests.lab.scenarios import EVERYTHING
from tests.running import Project

RUNS = 20

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        for rate in (50, 200):
            with Lab([2], rate=rate) as lab:
                thresholds = "device: cpu\nbandwidth: {rails: {between: nodes, floor: 1 B/s}}"
                ours = project.fabric(*lab.exec_options(), thresholds=thresholds).checks["rails-quiet"]["value"]
                theirs = lab.iperf("n1", "n2")
            print(f"{rate} Mb/s link: {ours * 8e-6:.1f} Mb/s, iperf3 {theirs * 8e-6:.1f} ({ours / theirs - 1:+.1%})")
        start, verdicts = time.monotonic(), Counter()
        for _ in range(RUNS):
            with Lab([2, 2]) as lab:
                run = project.fabric(*lab.exec_options(), thresholds=EVERYTHING)
            verdicts[run.verdict, len(run.summary["findings"])] += 1
        print(
            f"(verdict, findings) of 4 healthy nodes: {dict(verdicts)}; {(time.monotonic() - start) / RUNS:.0f} s each"
        )
