"""Seeded clusters with planted faults, and how the blame for them compares with what was planted."""

import random
from collections import Counter
from dataclasses import dataclass, field

from tests.support.simulator.model import Model
from tests.support.simulator.simulation import UnwrittenRecorder, judge, measure

THRESHOLDS = """
bandwidth:
  rails: {between: nodes, floor: 300 Gb/s}
  cut: {between: halves, floor: 300 Gb/s}
"""
KINDS = ("healthy", "slow nodes", "slow rails", "slow pairs", "degraded uplinks", "mixtures")
_FLOOR = 0.75
"""As a share of a link's 400 Gb/s."""
_MILDEST = 0.8 * _FLOOR
_DIRECTIONS = (("out", "in"), ("out", "in"), ("out",), ("in",))


@dataclass
class Scenario:
    kind: str
    model: Model
    has_map: bool
    is_in_order: bool
    """Whether the list of hosts goes leaf by leaf."""
    nodes: dict = field(default_factory=dict)
    """Those slow on every rail, with the direction."""
    rails: dict = field(default_factory=dict)
    """Nodes slow on one rail, with the rail and the direction."""
    pairs: list = field(default_factory=list)
    leaves: list = field(default_factory=list)
    """Those with a degraded uplink."""


def draw_scenario(kind, count, rails, seed):
    draw = random.Random(f"{kind} {count} {seed}")
    leaf = draw.choice([size for size in (4, 8, 16, 32) if count / 32 <= size <= count / 2])
    leaves = [leaf] * (count // leaf)
    leaves[-1] += count % leaf
    noise = {"noise": draw.uniform(0.005, 0.03), "variation": 0.04, "stalls": draw.choice([0, 0.002, 0.01])}
    model = Model(leaves, rails=rails, uplink=max(leaves), seed=seed, **noise)
    scenario = Scenario(kind, model, has_map=draw.random() < 0.5, is_in_order=draw.random() < 0.75)
    planting = {"slow nodes": _plant_node, "slow rails": _plant_rail, "slow pairs": _plant_pair}
    planting["degraded uplinks"] = _plant_uplink
    mixable = [each for each in planting if rails > 1 or each != "slow rails"]
    kinds = draw.sample(mixable, draw.randint(2, len(mixable))) if kind == "mixtures" else [kind]
    # Pairs last, and uplinks after nodes, so that no fault is planted where another would hide it.
    for each in sorted(planting.keys() & kinds, key=lambda each: (each == "slow pairs", "uplinks" in each, each)):
        most = 2 if kind == "mixtures" or each == "degraded uplinks" else 5
        for _ in range(draw.choice([1, draw.randint(1, most)])):
            planting[each](scenario, draw)
    if not scenario.is_in_order:
        draw.shuffle(model.nodes)
    return scenario


def _share(draw):
    """A third of the faults are as mild as they may be."""
    return draw.choice([_MILDEST, draw.uniform(0.1, _MILDEST), draw.uniform(0.1, _MILDEST)])


def _sound_nodes(scenario):
    return [node for node in scenario.model.nodes if node not in scenario.nodes and node not in scenario.rails]


def _direction(ways):
    return "both" if len(ways) > 1 else ways[0]


def _plant_node(scenario, draw):
    node, ways = draw.choice(_sound_nodes(scenario)), draw.choice(_DIRECTIONS)
    scenario.model.slow_node(node, _share(draw), ways)
    scenario.nodes[node] = _direction(ways)


def _plant_rail(scenario, draw):
    node, ways = draw.choice(_sound_nodes(scenario)), draw.choice(_DIRECTIONS)
    rail = draw.randrange(scenario.model.rails)
    scenario.model.slow_node(node, _share(draw), ways, [rail])
    scenario.rails[node] = rail, _direction(ways)


def _plant_pair(scenario, draw):
    model = scenario.model
    choked = {leaf for (leaf, _), links in model.uplinks.items() if links < 1}
    while True:
        a, b = draw.sample(_sound_nodes(scenario), 2)
        leaves = {model.leaf_of[a], model.leaf_of[b]}
        if {a, b} not in scenario.pairs and (len(leaves) == 1 or leaves.isdisjoint(choked)):
            break
    model.slow_pair(a, b, _share(draw))
    scenario.pairs.append({a, b})


def _plant_uplink(scenario, draw):
    """Slow when the leaf's sound nodes all use it; one in four is too slow even for one pair."""
    model = scenario.model
    sound = Counter(model.leaf_of[node] for node in _sound_nodes(scenario))
    leaves = [leaf for leaf in sorted(sound) if leaf not in scenario.leaves and sound[leaf] > 1]
    if len(model.leaves) < 4 and scenario.leaves:
        return
    leaf = draw.choice(leaves)
    flows = min(sound[leaf], sound.total() - sound[leaf])
    links = _share(draw) if draw.random() < 0.25 else max(1, _share(draw) * flows)
    model.slow_uplink(leaf, links, draw.choice([None, [draw.randrange(model.rails)]]))
    scenario.leaves.append(leaf)


def run_scenario(scenario, folder):
    evidence = measure(scenario.model, THRESHOLDS, folder, switches=scenario.has_map, recorder=UnwrittenRecorder)
    return judge(folder, evidence)


def _points_at(leaf, nodes, model):
    """With two leaves, the same flows use both uplinks, so no measurement tells them apart."""
    return sum(model.leaf_of[node] == leaf or len(model.leaves) == 2 for node in nodes) >= 2


def _is_named(leaf, behind, scenario):
    """Whether `behind` has just the leaf's nodes, apart from slow ones. With two leaves, the other one will do."""
    model, healthy = scenario.model, set(_sound_nodes(scenario))
    members = {node for node in healthy if model.leaf_of[node] == leaf}
    return healthy.intersection(behind) in (members, healthy - members if len(model.leaves) == 2 else members)


def score(scenario, run):
    """Counts, by name. Those in MISTAKES should be zero."""
    model, faulty = scenario.model, scenario.nodes.keys() | scenario.rails.keys()
    blamed = {finding.nodes[0]: finding for finding in run.findings if finding.is_bad_node}
    failing = {result.check.node for result in run.results.values() if result.check.node and result.outcome == "fail"}
    pairs = [set(finding.nodes) for finding in run.findings if finding.kind == "pair"]
    shared = {node for finding in run.findings if finding.kind == "shared_link" for node in finding.nodes}
    located = [finding.behind for finding in run.findings if finding.behind]
    is_named = [[_is_named(leaf, behind, scenario) for behind in located] for leaf in scenario.leaves]
    tried = {frozenset(trial_start.nodes) for trial_start in run.trials if trial_start.measurement.scope == "pairs"}
    scanned = [pair for pair in scenario.pairs if frozenset(pair) in tried]
    fabric, possible = run.results["rails-quiet"], len(model.nodes) * (len(model.nodes) - 1) // 2
    is_stated = fabric.coverage == len(tried) / possible and f"of {possible:,} pairs measured" in fabric.message
    is_healthy = scenario.kind == "healthy"
    is_visible = faulty or scanned or scenario.leaves
    return Counter(
        {
            "nodes missed": sum(
                node not in blamed or blamed[node].direction != direction for node, direction in scenario.nodes.items()
            ),
            "rails missed": sum(
                node not in blamed or (blamed[node].rail, blamed[node].direction) != place
                for node, place in scenario.rails.items()
            ),
            "pairs missed": sum(pair not in pairs for pair in scanned),
            "uplinks missed": sum(not _points_at(leaf, shared, model) for leaf in scenario.leaves),
            "leaves named wrongly": len(located) - sum(map(any, zip(*is_named, strict=True))),
            "healthy nodes blamed": len((blamed.keys() | failing) - faulty),
            "healthy pairs blamed": sum(pair not in scenario.pairs for pair in pairs),
            "healthy uplinks blamed": bool(shared and not scenario.leaves),
            "healthy clusters not accepted": is_healthy and (run.verdict, run.findings) != ("accept", []),
            "faulty clusters not rejected": bool(is_visible and run.verdict != "reject"),
            "coverage not stated": len(tried) < possible and not is_stated,
            "workers restarted": sum(starts != 1 for starts in model.starts.values()),
            "nodes": len(scenario.nodes),
            "rails": len(scenario.rails),
            "pairs": len(scanned),
            "pairs not sampled": len(scenario.pairs) - len(scanned),
            "uplinks": len(scenario.leaves),
            "leaves named": sum(map(any, is_named)),
        }
    )


MISTAKES = (
    *("nodes missed", "rails missed", "pairs missed", "uplinks missed", "leaves named wrongly"),
    *("healthy nodes blamed", "healthy pairs blamed", "healthy uplinks blamed"),
    *("healthy clusters not accepted", "faulty clusters not rejected", "coverage not stated", "workers restarted"),
)


def mistakes(counts):
    return {name: counts[name] for name in MISTAKES if counts[name]}
