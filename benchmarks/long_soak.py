"""Prints the table in docs/internals/performance.md of what a soak of a 20 us operation costs in disk and memory.

The runs are live, with two real workers. Their timer is replaced by seeded samples that are handed over at the pace of
such an operation, which no CPU could keep. A whole day is the longer run's records, repeated and then replayed.
"""

import json
import tempfile
import time
from itertools import cycle, takewhile
from pathlib import Path

from benchmarks.large_cluster import cost_of
from pytest_fabric.analysis.windows import WindowGrid
from pytest_fabric.evidence.storage import EVIDENCE
from tests.support.faults import planted
from tests.support.running import Project, finish, read_records

OPERATION, DAY = 20e-6, 24 * 3600
_TIMER = f"""
    import random
    generator = random.Random(0)
    times = [generator.lognormvariate(0, 0.3) for _ in range(200_000)]
    scale = {OPERATION} * len(times) / sum(times)
    times = [each * scale for each in times]

    def sample(self, count, repeats):
        start = count % len(times)
        seconds = (times * (2 + count // len(times)))[start : start + count]
        self.due = getattr(self, "due", time.monotonic()) + sum(seconds)
        time.sleep(max(0, self.due - time.monotonic()))
        return {{"all": seconds}}

    init = dist.init_process_group
    def init_and_replace_the_timer(*arguments, **options):
        [module] = (each for name, each in list(sys.modules.items()) if name.endswith("probes.collectives"))
        module.CollectiveProbe.sample = sample
        return init(*arguments, **options)
    dist.init_process_group = init_and_replace_the_timer
"""


def thresholds(seconds):
    soak = f"soak: {seconds} s, window: {min(seconds, DAY / 10)} s"
    return f"device: cpu\ncollectives: {{it: {{op: all_reduce, size: 8 B, ceiling: {{p95: 120 us}}, {soak}}}}}"


def peaks_below(pid, depth=0):
    """Yields the depth and the peak resident bytes of that process and its descendants."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
    except OSError:
        return
    if "VmHWM:" in status:
        yield depth, 1024 * int(status.partition("VmHWM:")[2].split()[0])
    for child in children:
        yield from peaks_below(child, depth + 1)


def live(project, seconds):
    """Returns the run's folder, and the peak memory of the controller and of the largest process on the node."""
    process, folder = project.start_fabric("-q", thresholds=thresholds(seconds), env=planted(project, _TIMER))
    controller = node = 0
    deadline = time.monotonic() + 3 * seconds + 120
    while process.poll() is None and time.monotonic() < deadline:
        for depth, peak in peaks_below(process.pid):
            controller, node = (controller, max(node, peak)) if depth else (max(controller, peak), node)
        time.sleep(0.05)
    finished = finish(process, folder, deadline=1)
    assert finished.verdict == "accept", finished.output
    return folder, controller, node


def stretched_to_a_day(project, source):
    """Writes a day's evidence: the raw records of the source, and then its reduced ones over and over."""
    records, grid = read_records(source), WindowGrid.of(DAY, DAY / 10)
    samples = [record for record in records if record["type"] == "samples"]
    written = list(takewhile(lambda record: "digests" not in record, samples))
    for record in cycle(each for each in samples if len(each.get("digests", ())) == 1):
        if (since := written[-1]["at"]) >= DAY:
            break
        # A live run would cut a digest in two at the end of a window. Here the record ends there.
        at = min(since + record["at"] - record["since"], grid.start_of(int(since / grid.length) + 1))
        digest = record["digests"][0] | {"start": since + (at - since) * 1e-5, "end": at - (at - since) * 1e-5}
        written.append(record | {"since": since, "at": at, "digests": [digest]})
    count = sum(len(each["seconds"]) + sum(part["ranks"][-1] for part in each.get("digests", ())) for each in written)
    lines = []
    for record in records:
        if record["type"] == "measurement":
            lines += [record | {"measurement": record["measurement"] | {"soak": DAY}}, *written]
        elif record["type"] != "samples":
            lines.append(record | {"samples": count} if record["type"] == "verified" else record)
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    return project.write(f"day/{EVIDENCE}", text).parent


def column(project, folder, seconds, controller=None, node=None):
    limits, out = project.write(f"replay-{seconds}.yaml", thresholds(seconds)), project.path / f"replay-{seconds}"
    options = [f"--fabric-evidence={folder}", f"--fabric-thresholds={limits}", f"--fabric-out={out}"]
    replay = cost_of("-m", "pytest", "--fabric", "-q", *options, folder=project.path)
    [ending] = read_records(folder, "verified")
    return {
        "Samples": f"{ending['samples'] / 1e6:,.1f} million",
        "Evidence": f"{(folder / EVIDENCE).stat().st_size / 1e6:.1f} MB",
        "Peak memory of the live `pytest`": f"{controller / 1e6:.0f} MB" if controller else "",
        "Of the agent or a worker, with torch": f"{node / 1e6:.0f} MB" if node else "",
        "Of a replay, with its reports": f"{replay.memory / 1e6:.0f} MB",
        "The replay's CPU time": f"{replay.cpu:.0f} s",
    }


def main():
    with tempfile.TemporaryDirectory() as name:
        project, columns = Project(Path(name)), {}
        for seconds in (20, 200):
            folder, controller, node = live(project, seconds)
            columns[f"{seconds} s"] = column(project, folder, seconds, controller, node)
        columns["24 h"] = column(project, stretched_to_a_day(project, folder), DAY)
    print(f"| | {' | '.join(columns)} |\n|---|---|---|---|")
    for row in columns["24 h"]:
        print(f"| {row} | {' | '.join(each[row] for each in columns.values())} |")


if __name__ == "__main__":
    main()
