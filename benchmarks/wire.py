"""On the lab's shaped links: our figures beside iperf3's and a bare loop's, and how soon a clear floor is decided."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import yaml

from benchmarks.timing import BARE_RANK, in_turns, print_row
from tests.lab.cluster import Lab
from tests.support.running import DEADLINE, Project, clean_environment

MIB = 2**20
MESSAGE_MIB = {50: 4, 200: 4, 1000: 16}
"""By the link's Mb/s. The shaper lets a burst through at once, which a message must dwarf."""
OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "sendrecv")
COLLECTIVE_RATE, COLLECTIVE_MIB = 200, (1, 4)
RUNS = 3
COLLECTIVE_RUNS = 9
"""The bare loop's own runs differ by more than the target allows, so three cannot tell a miss from noise."""
DECISIONS = 40


def run_on(lab, project, **families):
    return project.fabric(*lab.exec_options(), thresholds=yaml.safe_dump({"device": "cpu", **families}))


def checks_of(run):
    return [check for check in run.summary["checks"] if check["family"] != "topology" and check["value"]]


def pair_bandwidth(project):
    def ours(lab):
        rails = {"between": "nodes", "floor": "1 B/s", "size": f"{MESSAGE_MIB[lab.rate]} MiB"}
        return min(check["value"] for check in checks_of(run_on(lab, project, bandwidth={"rails": rails})))

    for rate in MESSAGE_MIB:
        with Lab([2], rate=rate) as lab:
            found, iperf = in_turns([partial(ours, lab), partial(lab.iperf, "n1", "n2")], RUNS, warm_up=False)
        figures = f"{found * 8e-6:.1f} Mb/s, iperf3 {iperf * 8e-6:.1f}, {found / iperf - 1:+.1%}"
        yield print_row(f"{rate} Mb/s link, within 1%", figures, abs(found / iperf - 1) <= 0.01)


def bare_loop(lab, cases):
    shared = {"WORLD_SIZE": len(lab.nodes), "MASTER_ADDR": lab.address("n1"), "MASTER_PORT": 29500}
    shared |= {"GLOO_SOCKET_IFNAME": "rail0", "OMP_NUM_THREADS": 1, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with ExitStack() as stack:
        ranks = []
        for rank, node in enumerate(lab.nodes):
            command = [*lab.enter(node), sys.executable, BARE_RANK, "timed", *(f"{op}:{size}" for op, size in cases)]
            environment = clean_environment(shared | {"RANK": rank})
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)))
            stack.callback(ranks[-1].kill)
        return dict(zip(cases, json.loads(ranks[0].communicate(timeout=DEADLINE)[0]), strict=True))


def collective_time(project):
    sweep = {"op": list(OPS), "size": [f"{size} MiB" for size in COLLECTIVE_MIB]}
    sweep |= {"ceiling": {"mean": "1 h"}, "min_samples": 1}
    ours, bare = [], []
    with Lab([2], rate=COLLECTIVE_RATE) as lab:
        for _ in range(COLLECTIVE_RUNS):
            checks = checks_of(run_on(lab, project, collectives={"sweep": sweep}))
            ours.append({(check["op"], check["size"]): check["value"] for check in checks})
            bare.append(bare_loop(lab, list(ours[-1])))
    for op, size in ours[0]:
        found, loop = (median(run[op, size] for run in runs) for runs in (ours, bare))
        figures = f"{found * 1e3:.2f} ms, bare loop {loop * 1e3:.2f} ms, {found / loop - 1:+.1%}"
        loops = [run[op, size] for run in bare]
        figures += f" (the loop's own runs span {max(loops) / min(loops) - 1:.1%})"
        yield print_row(f"{op} of {size // MIB} MiB, within 3%", figures, abs(found / loop - 1) <= 0.03)


def most_samples(run):
    """By size: the most that either direction took, in any attempt."""
    sizes = {record["id"]: record["measurement"]["size"] for record in run.records("measurement")}
    taken, most = Counter(), Counter()
    for record in run.records("samples"):
        taken[record["id"], record["flow"]] += len(record["seconds"])
    for (trial, _), samples in taken.items():
        most[sizes[trial]] = max(most[sizes[trial]], samples)
    return most


def slow_to_decide(run, floor, *, is_met):
    """Of the flows that took over 16 samples, how many had one of their first 16 on the floor's other side."""
    sizes = {record["id"]: record["measurement"]["size"] for record in run.records("measurement")}
    rates = defaultdict(list)
    for record in run.records("samples"):
        rates[record["id"], record["flow"]] += [sizes[record["id"]] / seconds for seconds in record["seconds"]]
    slow = [each[:16] for each in rates.values() if len(each) > 16]
    crossing = sum(any((rate >= floor) != is_met for rate in each) for each in slow)
    return f"{len(slow)} of {len(rates)} flows took longer, {crossing} of them with samples across the floor"


def decisions(project):
    """Sizes a few bytes apart are separate measurements. Each counts as one decision, though it has two directions."""

    def scan(floor, count):
        sizes = (MIB // 2 + 16 * step for step in range(count))
        entries = {f"s{size}": {"between": "nodes", "size": f"{size} B", "floor": f"{floor:.0f} B/s"} for size in sizes}
        return run_on(lab, project, bandwidth=entries)

    with Lab([2], rate=200) as lab:
        usual = median(check["value"] for check in checks_of(scan(1, 5)))
        for side, outcome, floor in ("met", "pass", usual / 1.2), ("missed", "fail", usual / 0.8):
            run = scan(floor, DECISIONS)
            samples = most_samples(run)
            unexpected = {check["size"] for check in checks_of(run) if check["outcome"] not in ("pass", outcome)}
            decided = {check["size"] for check in checks_of(run) if check["outcome"] == outcome} - unexpected
            soon = sum(samples[size] <= 16 for size in decided)
            figures = f"{soon} of {DECISIONS}; decisions by samples {dict(sorted(Counter(samples.values()).items()))}"
            figures += f"; {slow_to_decide(run, floor, is_met=side == 'met')}"
            yield print_row(f"Floor {side} by 20%, decided within 16 samples", figures, soon >= 0.95 * DECISIONS)


ROWS = {"pairs": pair_bandwidth, "collectives": collective_time, "decisions": decisions}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all([*ROWS[parser.parse_args().row](Project(Path(scratch)))]))
