"""Prints the lab's figure in docs/internals/testing.md: how often a healthy cluster is accepted."""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.lab.cluster import Lab
from tests.lab.scenarios import EVERYTHING
from tests.support.running import Project

RUNS = 20

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        start, verdicts = time.monotonic(), Counter()
        for _ in range(RUNS):
            with Lab([2, 2]) as lab:
                run = project.fabric(*lab.exec_options(), thresholds=EVERYTHING, python=sys.executable)
            verdicts[run.verdict, len(run.summary["findings"])] += 1
        print(
            f"(verdict, findings) of 4 healthy nodes: {dict(verdicts)}; {(time.monotonic() - start) / RUNS:.0f} s each"
        )
