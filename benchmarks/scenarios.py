"""Prints the simulated scenarios in docs/internals/scale.md. It exits 1 if anything was missed or wrongly blamed."""

import argparse
import gc
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from itertools import cycle
from pathlib import Path
from statistics import median

from tests.support.simulator.scenarios import KINDS, MISTAKES, draw_scenario, mistakes, run_scenario, score

# How many scenarios, of how many nodes, with how many rails. A scan's cost grows with the pairs times the rails.
_SMALL = (
    (204, range(16, 25), (1, 1, 1, 2, 2, 2, 2, 4, 4, 8)),
    (186, range(25, 49), (1, 1, 2)),
    (86, range(49, 97), (1,)),
    (18, range(97, 128), (1,)),
    (6, [128], (1,)),
)
_LARGE = (
    *(("healthy", 1), ("healthy", 1), ("slow nodes", 1), ("slow rails", 8), ("slow pairs", 1)),
    *(("degraded uplinks", 1), ("degraded uplinks", 1), ("mixtures", 1), ("mixtures", 1), ("mixtures", 2)),
)
_BLIND_RUNS, _FIRST_BLIND_SEED = 200, 2000
_FAULTS = ("nodes", "rails", "pairs", "uplinks")


def plan():
    """Each scenario's kind, nodes, rails and seed."""
    draw, kinds = random.Random(0), cycle(KINDS)
    shapes = [(next(kinds), draw.choice(sizes), draw.choice(rails)) for n, sizes, rails in _SMALL for _ in range(n)]
    shapes = [(kind, count, max(rails, 1 + (kind == "slow rails"))) for kind, count, rails in shapes]
    shapes += [(kind, 1024, rails) for kind, rails in _LARGE]
    return [(*shape, seed) for seed, shape in enumerate(shapes)]


def outcome_of(kind, count, rails, seed):
    scenario = draw_scenario(kind, count, rails, seed)
    with tempfile.TemporaryDirectory() as folder:
        run = run_scenario(scenario, Path(folder))
    counts = score(scenario, run)
    waves = {trial_start.wave: trial_start for trial_start in run.trials}.values()
    planned = sum(trial_start.purpose == "first" and trial_start.measurement.scope == "pairs" for trial_start in waves)
    counts["extra rounds"] = sum(trial_start.purpose != "first" for trial_start in waves)
    counts["turns"] = planned / (16 if count > 128 else count - 1 + count % 2)
    counts["coverage"] = run.results["rails-quiet"].coverage
    counts["blind"] = not (scenario.has_map or scenario.is_in_order)
    if wrong := mistakes(counts):
        print(f"seed {seed}, {kind}, {count} nodes{', blind' * counts['blind']}: {wrong}", file=sys.stderr, flush=True)
    return counts


def blind_uplinks(seeds):
    """Degraded uplinks where they are hardest to find: no switch map, and hosts in no order."""
    counts, waves = Counter(), []
    for seed in seeds:
        draw = random.Random(seed)
        scenario = draw_scenario("degraded uplinks", draw.randint(16, 48), 1, seed)
        scenario.has_map = False
        draw.shuffle(scenario.model.nodes)
        with tempfile.TemporaryDirectory() as folder:
            run = run_scenario(scenario, Path(folder))
        counts += (own := score(scenario, run))
        waves.append(len({start.wave for start in run.trials if start.measurement.scope == "halves"}))
        if mistakes(own) or own["leaves named"] < own["uplinks"]:
            named = f"{own['leaves named']} of {own['uplinks']} named"
            print(f"seed {seed}, leaves {scenario.model.leaves}: {named}, {mistakes(own)}", file=sys.stderr, flush=True)
        gc.collect()
    print(f"{len(seeds)} runs with {counts['uplinks']} degraded uplinks: {mistakes(counts) or 'no mistakes'}")
    print(f"{counts['leaves named']} leaves were named exactly.")
    print(f"The cuts and their retests took {median(waves):g} waves at the median, and {max(waves)} at most.")
    return bool(mistakes(counts))


def print_table(heads, rows):
    for row in (heads, ["---"] * len(heads), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def total(outcomes, name):
    return sum(each[name] for each in outcomes)


def found(outcomes, fault):
    planted = total(outcomes, fault)
    return f"{planted - total(outcomes, f'{fault} missed')} of {planted}" if planted else "-"


def report(outcomes):
    groups, by_faulty = defaultdict(list), defaultdict(list)
    for (kind, count, _, _), counts in sorted(outcomes.items(), key=lambda each: KINDS.index(each[0][0])):
        groups[count > 128, kind].append(counts)
        if kind in ("slow nodes", "slow rails"):
            by_faulty[counts["nodes"] + counts["rails"]].append(counts["extra rounds"])
    heads = ["Nodes", "Scenario", "Runs", *(f"{fault.capitalize()} found" for fault in _FAULTS)]
    rows = [
        [
            *("1,024" if is_large else "16 to 128", kind, len(group), *(found(group, fault) for fault in _FAULTS)),
            total(group, "healthy nodes blamed"),
            max(each["extra rounds"] for each in group),
            f"{max(each['turns'] for each in group):.1f}",
        ]
        for (is_large, kind), group in sorted(groups.items(), key=lambda each: each[0][0])
    ]
    print_table([*heads, "Healthy nodes blamed", "Most extra rounds", "Most turns per round"], rows)
    rows = [
        [faulty, len(extra), f"{min(extra)} to {max(extra)}", f"{max(extra) / faulty:.1f}"]
        for faulty, extra in sorted(by_faulty.items())
    ]
    print_table(["Faulty nodes", "Runs", "Extra rounds in all", "Most for each node"], rows)
    sighted, blind = ([each for each in outcomes.values() if each["blind"] == is_blind] for is_blind in (False, True))
    rows = [["Runs", len(sighted), len(blind)], ["Uplinks planted", total(sighted, "uplinks"), total(blind, "uplinks")]]
    rows += [["Leaves named exactly", total(sighted, "leaves named"), total(blind, "leaves named")]]
    rows += [[name.capitalize(), total(sighted, name), total(blind, name)] for name in MISTAKES]
    print_table(["", "With a map, or hosts in rack order", "With neither"], rows)
    if large := [counts for (_, count, _, _), counts in outcomes.items() if count > 128]:
        unseen, least = total(large, "pairs not sampled"), min(each["coverage"] for each in large)
        print(
            f"On 1,024 nodes, at least {least:.1%} of pairs were scanned, and {unseen} slow pairs were not among them."
        )
    print("Runs by rails:", dict(sorted(Counter(rails for _, _, rails, _ in outcomes).items())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="run only these scenarios")
    parser.add_argument("--blind", action="store_true", help="run other scenarios: uplinks, with no map and no order")
    parser.add_argument("--first-seed", type=int, default=_FIRST_BLIND_SEED, help="of the --blind scenarios")
    options = parser.parse_args()
    seeds, outcomes = options.seeds, {}
    gc.disable()  # Or it would go over a growing run's records again and again.
    gc.freeze()
    if options.blind:
        return blind_uplinks(seeds or range(options.first_seed, options.first_seed + _BLIND_RUNS))
    for scenario in plan():
        if not seeds or scenario[-1] in seeds:
            outcomes[scenario] = outcome_of(*scenario)
            gc.collect()
    report(outcomes)
    print(f"CPU time: {time.process_time():.0f} s")
    return any(map(mistakes, outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
