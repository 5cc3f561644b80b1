"""Each key of the `topology` section, against a node's inventory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.judge import gpus, nics
from pytest_fabric.judge.identical import differences
from pytest_fabric.judge.nodes import not_reached
from pytest_fabric.judge.results import Result, counted, listing
from pytest_fabric.spec.checks import Check
from pytest_fabric.spec.topology import Topology
from pytest_fabric.spec.units import Quantity

_JUDGES: dict[tuple[str, str | None], Callable[[Check, Any, Inventory], Result]] = {
    ("gpus", "count"): gpus.judge_count,
    ("gpus", "model"): gpus.judge_model,
    ("gpus", "memory"): gpus.judge_memory,
    ("gpus", "pcie"): gpus.judge_pcie,
    ("gpu_links", None): gpus.judge_links,
    ("nics", "count"): nics.judge_port_count,
    ("nics", "distance"): nics.judge_port_distance,
}


def judge_expectation(check: Check, topology: Topology, evidence: Evidence) -> Result:
    section = getattr(topology, check.name)
    limit = getattr(section, check.statistic) if check.statistic else section
    inventory = evidence.inventories.get(check.node or "")
    if inventory is None:
        result = not_reached(check, evidence, (check.node or "",))
    elif not inventory.gpus and check.statistic != "count":
        result = gpus.without_gpus(check, inventory)
    else:
        result = _JUDGES[check.name, check.statistic](check, section if check.name == "nics" else limit, inventory)
        # The GPUs that answer say nothing of one that is lost, misnamed or cut into slices.
        if result.met and (check.name, check.statistic) != ("nics", "count") and inventory.gpu_problem(1):
            result = gpus.without_gpus(check, inventory)

    if isinstance(limit, Quantity):
        return replace(result, limit=limit.value, unit="B", required=f">= {limit.text}")
    relation = {("gpus", "count"): "= ", ("gpus", "model"): "", ("nics", "distance"): "<= "}
    required = f"{relation.get((check.name, check.statistic or ''), '>= ')}{limit}"
    return replace(result, limit=limit if isinstance(limit, int) else str(limit), required=required)


def judge_identical(check: Check, evidence: Evidence) -> Result:
    nodes = evidence.run.nodes
    if found := differences(evidence.inventories, evidence.ranks):
        statement = f"{listing([difference.message for difference in found], '; ')}; required no difference"
        hint = "ask for the odd nodes to be brought in line, or replaced."
        return Result(check, "fail", statement, hint, counted(len(found), "difference"), "none", len(found), limit=0)
    if unknown := [node for node in nodes if node not in evidence.ranks]:
        return not_reached(check, evidence, tuple(unknown))
    return Result(check, "pass", f"{counted(len(nodes), 'node')} are alike", None, "none", "none", 0, limit=0)
