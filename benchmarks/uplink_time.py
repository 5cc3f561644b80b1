"""Times the verdict on an oversubscribed uplink in the lab, beside that of another installation. It needs root."""

import argparse
import json
import subprocess
import sys
import time

from benchmarks.timing import print_row
from tests.lab.cluster import Lab
from tests.lab.scenarios import RAILS_AND_HALVES

_TARGET = 0.5


def seconds_to_verdict(lab, python, name):
    (limits := lab.folder / "limits.yaml").write_text(RAILS_AND_HALVES)
    options = [f"--fabric-thresholds={limits}", f"--fabric-out={lab.folder / name}", *lab.exec_options()]
    began = time.monotonic()
    subprocess.run([python, "-m", "pytest", "--fabric", *options], cwd=lab.folder, capture_output=True, timeout=600)
    seconds = time.monotonic() - began
    assert json.loads((lab.folder / name / "summary.json").read_text())["verdict"] == "reject"
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of the installation to compare with")
    other = parser.parse_args().python
    with Lab([4, 4], uplink=200) as lab:
        theirs, ours = seconds_to_verdict(lab, other, "theirs"), seconds_to_verdict(lab, sys.executable, "ours")
    figures = f"{ours:.1f} s against {theirs:.1f} s, {ours / theirs:.2f}"
    sys.exit(not print_row(f"Within {_TARGET} of the other's time", figures, ours / theirs <= _TARGET))
