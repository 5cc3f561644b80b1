"""A real Hugging Face Trainer on two gloo ranks, judged live and compared with a clock inside its script.

transformers is no dependency of this project. Install it and accelerate into a folder, and name that with --packages.
"""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks.timing import print_row
from tests.support.running import Project, finish

SCRIPT = Path(__file__).with_name("trainer_script.py").resolve()
WARMUP, STEPS = 10, 300
TOLERANCE = 0.02
STATISTICS = {"mean": fmean, "p50": median, "p95": lambda seconds: np.quantile(seconds, 0.95, method="inverted_cdf")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=Path, required=True, help="the folder that has transformers and accelerate")
    packages = parser.parse_args().packages.resolve()
    # Only the job sees those packages, some of which would replace the controller's own.
    command = shlex.join(["env", f"PYTHONPATH={packages}", "HF_HUB_OFFLINE=1", sys.executable, os.fspath(SCRIPT)])
    thresholds = f"""
        device: cpu
        confidence: none
        step_time:
          trainer:
            command: {command}
            format: huggingface
            warmup: {WARMUP}
            steps: {STEPS}
            budget: {{mean: 10 s, p50: 10 s, p95: 10 s}}
    """
    with tempfile.TemporaryDirectory() as folder:
        run = finish(*Project(Path(folder)).start_fabric(thresholds=thresholds), deadline=900)
        assert run.verdict == "accept", run.output
        inside = np.diff(np.loadtxt(Path(folder, "clock.txt"), usecols=1, max_rows=WARMUP + STEPS))[WARMUP - 1 :]
        judged = np.array([seconds for record in run.records("samples") for seconds in record["seconds"]])
        values = {name: run.checks[f"trainer-{name}-quiet"]["value"] for name in STATISTICS}
    rows = []
    for name, statistic in STATISTICS.items():
        ours, theirs = values[name], statistic(inside)
        figures = f"{ours * 1000:.2f} ms, inside {theirs * 1000:.2f} ms, {ours / theirs - 1:+.2%}"
        rows.append(print_row(f"{name} within {TOLERANCE:.0%}", figures, abs(ours / theirs - 1) <= TOLERANCE))
    errors = np.abs(judged / inside - 1)
    print(f"Single steps: {(errors <= TOLERANCE).sum()} of {STEPS} within {TOLERANCE:.0%}, median {median(errors):.2%}")
    return 0 if all(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
