"""Measures one job on two placements in a small cluster, and compares them, as docs/guide/compare.md does."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from tests.lab.cluster import Lab
from tests.lab.machine import why_no_lab
from tests.support.running import ROOT, Project, finish

PLACEMENTS = {"one-leaf": "n1,n2", "two-leaves": "n1,n3"}


def measure(project):
    """Writes limits.yaml and job.yaml, and gives the finished run of each placement."""
    example = (ROOT / "docs/guide/compare.md").read_text().partition("## Example")[2]
    for name, fence in (("limits.yaml", "yaml"), ("job.yaml", "yml")):
        project.write(name, re.search(f"```{fence}\n(.*?)```", example, re.DOTALL)[1])
    runs = {}
    with Lab([2, 1], rate=1000, uplink=50) as lab:
        _, reach = lab.exec_options()
        for name, hosts in PLACEMENTS.items():
            options = ["--fabric-thresholds=limits.yaml", f"--fabric-hosts={hosts}", f"--fabric-out={name}", reach]
            runs[name] = finish(project.start("--fabric", *options), project.path / name)
    return runs


def compare(project, *options, **how):
    command = [sys.executable, "-m", "pytest_fabric", "compare", *PLACEMENTS, "--job=job.yaml", *options]
    return subprocess.run(command, cwd=project.path, text=True, timeout=60, **how)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the two files and the two runs")
    folder = parser.parse_args().folder.resolve()
    if reason := why_no_lab():
        sys.exit(reason)
    if folder.exists() or not folder.parent.is_dir():
        sys.exit(f"{folder} must be a new folder, inside one that exists.")
    project = Project(folder)
    for name, run in measure(project).items():
        print(f"{name}: {run.last_line}", file=sys.stderr)
    sys.exit(compare(project).returncode)


if __name__ == "__main__":
    main()
