"""Prints the model's accuracy in docs/internals/scale.md: runs on the 8-node lab and simulated ones. It needs root."""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from pytest_fabric.evidence.index import slowest_of
from pytest_fabric.evidence.storage import read_evidence
from tests.lab.cluster import Lab
from tests.support.running import Project
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import measure

RATE = 200
"""Mb/s, of every node's link."""
TOLERANCE = 0.1
_ENTRY = "bandwidth: {link: {between: %s, size: 2 MiB, floor: 140 Mb/s, timeout: 60 s}}\n"
CASES = {
    "Healthy": {"between": "halves"},
    "Uplink of 400 Mb/s": {"between": "halves", "uplink": 400},
    "Uplink of 200 Mb/s": {"between": "halves", "uplink": 200},
    "Uplink of 100 Mb/s": {"between": "halves", "uplink": 100},
    "One node at 80 Mb/s": {"between": "nodes", "node": ("n3", 80)},
    "One pair at 80 Mb/s": {"between": "nodes", "pair": ("n2", "n7", 80)},
}


def run_both(project, between, uplink=None, node=None, pair=None):
    """The lab's evidence and the model's. The model is told only the rates that the lab's links were set to."""
    model = Model([4, 4], rate=RATE * 1e6 / 8, uplink=uplink / RATE if uplink else float("inf"))
    with Lab([4, 4], rate=RATE, uplink=uplink) as lab:
        if node:
            lab.slow_node(*node)
            model.slow_node(node[0], node[1] / RATE)
        if pair:
            lab.slow_pair(*pair)
            model.slow_pair(*pair[:2], pair[2] / RATE)
        # With the map, the lab and the model run the same cuts. A search would depend on each one's own figures.
        options = [*lab.exec_options(), f"--fabric-switches={lab.switches_file()}"]
        run = project.fabric(*options, thresholds="device: cpu\n" + _ENTRY % between)
    (folder := run.folder / "model").mkdir()
    return read_evidence(run.folder), measure(model, _ENTRY % between, folder, switches=True), model


def situation_of(trial, wave, model, planted):
    def route(each):
        return [model.leaf_of[node] for node in each.start.nodes]

    if planted:
        return "pairs with the fault" if planted.issubset(trial.start.nodes) else "the other pairs"
    if len(set(route(trial))) == 1:
        return "inside a leaf"
    count = sum(route(each) == route(trial) for each in wave)
    return f"{count} at once across the uplink" if count > 1 else "one across the uplink"


def rates_by_situation(evidence, model, planted):
    """In Mb/s, the slowest flow of each wave and direction. In a cut, that is the last to finish each sample."""
    waves, flows, rates = defaultdict(list), defaultdict(list), defaultdict(list)
    for trial in evidence.trials.values():
        waves[trial.start.wave].append(trial)
    for trial in evidence.trials.values():
        situation = situation_of(trial, waves[trial.start.wave], model, planted)
        for flow, series in trial.flows.items():
            flows[situation, trial.start.measurement, trial.start.wave, flow].append(series)
    for (situation, measurement, _, _), together in flows.items():
        judged = [slowest_of(together)] if measurement.scope == "halves" else together
        rates[situation].append(measurement.size * 8e-6 / max(median(series.seconds) for series in judged))
    return rates


def main():
    print("| Lab | Pairs | Model | Lab's median | Error | Lab's range |\n|---|---|---|---|---|---|")
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        for case, settings in CASES.items():
            real, simulated, model = run_both(project, **settings)
            planted = set(settings.get("node", settings.get("pair", ()))[:-1])
            predictions = rates_by_situation(simulated, model, planted)
            for situation, rates in sorted(rates_by_situation(real, model, planted).items()):
                predicted, measured = median(predictions[situation]), median(rates)
                errors.append(predicted / measured - 1)
                figures = f"{predicted:.1f} | {measured:.1f} | {errors[-1]:+.1%} | {min(rates):.1f} to {max(rates):.1f}"
                print(f"| {case} | {situation} | {figures} |", flush=True)
    print(f"\nThe worst error is {max(errors, key=abs):+.1%}.")
    return max(map(abs, errors)) > TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
