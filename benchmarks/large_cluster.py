"""Prints the table in docs/internals/scale.md of the cost of judging and reporting, at 102 and 1,024 nodes."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from pytest_fabric.evidence import storage
from tests.support.running import ROOT, clean_environment
from tests.support.simulator.hgx import hgx_cluster, surveyed_hgx
from tests.support.simulator.simulation import measure

SIZES = (102, 1024)
THRESHOLDS = """
extends: [hgx-h100, network-400g]
topology: {identical_nodes: true}
bandwidth:
  rails: {transport: IB, gpudirect: true}
  bisection: {required: true}
"""
_JUDGING = """
import json, sys, time
from pathlib import Path
from pytest_fabric.evidence.storage import read_evidence
from pytest_fabric.run.stored import own_thresholds
from pytest_fabric.judge.judged_run import judge_evidence
from pytest_fabric.report.files import write_reports
from pytest_fabric.report.terminal import terminal_lines

folder, marks = Path(sys.argv[1]), [time.process_time()]
evidence = read_evidence(folder)
marks.append(time.process_time())
report = judge_evidence(folder, evidence, own_thresholds(folder, evidence))
marks.append(time.process_time())
assert write_reports(report) is None
assert list(terminal_lines(report))
marks.append(time.process_time())
print(json.dumps({
    "stages": [after - before for before, after in zip(marks, marks[1:])],
    "pairs": len({trial.start.nodes for trial in evidence.trials.values() if trial.start.measurement.scope == "pairs"}),
    "flows": sum(len(trial.flows) for trial in evidence.trials.values()),
    "checks": len(report.judgement.results),
    "findings": [[each.kind, *each.nodes] for each in report.judgement.findings],
}))
"""
_PLANTED = [["node", "n7"], ["node", "n41"], ["node", "n77"], ["pair", "n3", "n4"]]


class Cost(NamedTuple):
    cpu: float
    wall: float
    memory: int
    output: str


def build(count, folder, surveyed):
    model = hgx_cluster(count, surveyed)
    model.slow_node("n7", 0.5).slow_node("n41", 0.3, ["out"], rails=[5]).slow_pair("n3", "n4", 0.4)
    model.slow[("n77", "inside")] = 0.6
    folder.mkdir(parents=True)
    measure(model, THRESHOLDS, folder, switches=True)


def cost_of(*arguments, folder=ROOT, status=0):
    """Of a fresh interpreter, from its start to its exit. The peak is read from a parent that is itself small."""
    parent = (
        "import resource, subprocess, sys; status = subprocess.run(sys.argv[1:]).returncode;"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024, status, file=sys.stderr)"
    )
    command, start = [sys.executable, "-c", parent, sys.executable, *map(str, arguments)], time.monotonic()
    done = subprocess.run(command, cwd=folder, env=clean_environment(), capture_output=True, text=True, timeout=3600)
    cpu, memory, its_status = done.stderr.split()[-3:]
    assert int(its_status) == status, done.stdout[-2000:] + done.stderr
    return Cost(float(cpu), time.monotonic() - start, int(memory), done.stdout)


def figures(count, folder, scratch):
    """By row: the figure, and its unit."""
    judging = cost_of("-c", _JUDGING, folder)
    told = json.loads(judging.output)
    assert sorted(told["findings"]) == sorted(_PLANTED), told["findings"]
    fabric = ["-m", "pytest", "--fabric", "-q", f"--fabric-thresholds={folder / storage.THRESHOLDS}"]
    collecting = cost_of(*fabric, "--collect-only", f"--fabric-hosts=n[1-{count}]", folder=scratch)
    assert f"{told['checks']} tests collected" in collecting.output, collecting.output[-2000:]
    replay = cost_of(*fabric, f"--fabric-evidence={folder}", folder=scratch, status=1)
    reading, deciding, writing = told["stages"]
    files = (storage.EVIDENCE, storage.JUNIT, storage.SUMMARY, storage.REPORT)
    return {
        "Pairs scanned": (told["pairs"], ""),
        "Flows": (told["flows"], ""),
        "Tests": (told["checks"], ""),
        "Read the evidence, CPU": (reading, "s"),
        "Judge, CPU": (deciding, "s"),
        "Write all reports, CPU": (writing, "s"),
        "**All three, start to exit, CPU**": (judging.cpu, "s"),
        "The same by the clock": (judging.wall, "s"),
        "**Its peak memory**": (judging.memory / 1e6, "MB"),
        **{f"`{name}`": ((folder / name).stat().st_size / 1e6, "MB") for name in files if (folder / name).exists()},
        "**`pytest --fabric --collect-only`, CPU**": (collecting.cpu, "s"),
        "A replay through pytest, CPU": (replay.cpu, "s"),
        "The replay's peak memory": (replay.memory / 1e6, "MB"),
    }


def shown(figure, unit):
    return f"{figure:,.{1 if unit and figure < 100 else 0}f} {unit}".strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the 1,024-node run in this new folder")
    keep = parser.parse_args().keep
    if keep and keep.exists():
        parser.error(f"{keep} exists already")
    with tempfile.TemporaryDirectory() as name:
        scratch, columns = Path(name), []
        surveyed = surveyed_hgx(scratch / "node")
        for count in SIZES:
            folder = keep.resolve() if keep and count == max(SIZES) else scratch / str(count)
            build(count, folder, surveyed)
            columns.append(figures(count, folder, scratch))
    small, large = columns
    print(f"| | {SIZES[0]:,} nodes | {SIZES[1]:,} nodes | Ratio |\n|---|---|---|---|")
    for row in small:
        print(f"| {row} | {shown(*small[row])} | {shown(*large[row])} | {large[row][0] / small[row][0]:.1f} |")


if __name__ == "__main__":
    main()
