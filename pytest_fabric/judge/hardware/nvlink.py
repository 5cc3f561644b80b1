"""Topology checks on NVLinks, NVSwitches and the fabric that they form."""

from dataclasses import replace

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.units import Quantity
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.judge.hardware.identical import Difference, difference_in
from pytest_fabric.judge.hardware.observed import at_least, every_gpu, not_observable
from pytest_fabric.judge.nodes import not_reached
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing

_SEE_LINKS = "see `nvidia-smi nvlink -s`. A virtual machine with only some of a board's GPUs can lose links."
_NO_CLIQUE = "no clique"


def _with_fewest(result: Result, counts: list[int | None]) -> Result:
    if result.outcome == "error":
        return result
    fewest = min(count for count in counts if count is not None)
    return replace(result, value=fewest, measured=str(fewest))


def judge_links(check: Check, expected: int, inventory: Inventory) -> Result:
    def show(gpu: Gpu) -> str:
        down = f" (inactive: {', '.join(map(str, gpu.nvlinks_down))})" if gpu.nvlinks_down else ""
        return counted(gpu.nvlinks or 0, "active link") + down

    required = f"at least {counted(expected, 'active NVLink')}"
    result = every_gpu(check, inventory.gpus, lambda gpu: at_least(gpu.nvlinks, expected), show, required, _SEE_LINKS)
    return _with_fewest(result, [gpu.nvlinks for gpu in inventory.gpus])


def judge_c2c(check: Check, expected: int, inventory: Inventory) -> Result:
    result = every_gpu(
        check,
        inventory.gpus,
        lambda gpu: at_least(gpu.c2c_links, expected),
        lambda gpu: counted(gpu.c2c_links or 0, "active link"),
        f"at least {counted(expected, 'active C2C link')}",
        "see `nvidia-smi c2c -s`.",
    )
    return _with_fewest(result, [gpu.c2c_links for gpu in inventory.gpus])


def judge_speed(check: Check, expected: Quantity, inventory: Inventory) -> Result:
    def speed(gpu: Gpu) -> float | None:
        return 0 if gpu.nvlinks == 0 else gpu.nvlink_speed

    def show(gpu: Gpu) -> str:
        return f"a link at {expected.dimension.format(rate)}" if (rate := speed(gpu)) else "no active link"

    required = f"at least {expected.text} on every active NVLink"
    result = every_gpu(
        check, inventory.gpus, lambda gpu: at_least(speed(gpu), expected.value), show, required, _SEE_LINKS
    )
    if result.outcome == "error":
        return result
    slowest = min(rate for rate in map(speed, inventory.gpus) if rate is not None)
    return replace(result, value=slowest, measured=expected.dimension.format(slowest))


def judge_switches(check: Check, expected: int, inventory: Inventory) -> Result:
    if (found := inventory.nvswitches) is None:
        return not_observable(check, "no NVSwitch is shown on the PCI bus, though the GPUs may have links to some")
    statement = f"NVSwitches on the PCI bus: {found}; required at least {expected}"
    hint = "compare with `lspci -d 10de:`, where an NVSwitch is a bridge."
    return Result(
        check, "pass" if found >= expected else "fail", statement, advice=hint, measured=str(found), value=found
    )


def _fabric_state(gpu: Gpu) -> str | None:
    if gpu.fabric is None or gpu.fabric.state == "unsupported":
        return None
    if gpu.fabric.state != "completed":
        return f"fabric state {gpu.fabric.state}"
    if gpu.fabric.problem:
        return f"fabric status {gpu.fabric.problem}"
    return "degraded fabric bandwidth" if gpu.fabric.degraded else "completed"


def judge_fabric(check: Check, expected: bool, inventory: Inventory) -> Result:
    return every_gpu(
        check,
        inventory.gpus,
        lambda gpu: None if (state := _fabric_state(gpu)) is None else state == "completed",
        lambda gpu: _fabric_state(gpu) or "",
        "fabric state completed, with success",
        "ask the provider to check that Fabric Manager runs; until it does, CUDA gives error 802.",
    )


def _clique_of(gpu: Gpu) -> str | None:
    fabric = gpu.fabric
    if fabric is None or fabric.state == "unsupported":
        return None
    if fabric.state != "completed" or fabric.problem:
        return _NO_CLIQUE
    if fabric.cluster is None or fabric.clique is None:
        return None
    return f"clique {fabric.clique} of {fabric.cluster}" if fabric.cluster.strip("0-") else _NO_CLIQUE


def _cliques(evidence: Evidence) -> dict[str, set[str | None]]:
    return {node: set(map(_clique_of, inventory.gpus)) for node, inventory in evidence.inventories.items()}


def clique_difference(evidence: Evidence) -> Difference | None:
    cliques = _cliques(evidence)
    labels = {node: " and ".join(sorted(filter(None, cliques[node]))) or None for node in cliques}
    found = difference_in("NVLink clique", labels)
    # If most nodes have no clique, the few that have one are not at fault.
    if found and any(label == _NO_CLIQUE for node, label in labels.items() if node not in found.odd_nodes):
        return replace(found, odd_nodes=())
    return found


def judge_clique(check: Check, evidence: Evidence) -> Result:
    cliques, nodes = _cliques(evidence), evidence.run.nodes
    known = sorted({clique for each in cliques.values() for clique in each if clique})
    if len(known) > 1 or _NO_CLIQUE in known:
        difference = clique_difference(evidence)
        found = difference.message if difference else f"the GPUs are in {' and '.join(known)}"
        hint = "see Fabric in `nvidia-smi -q`, and ask for nodes of one NVLink partition."
        count = len(set(known) - {_NO_CLIQUE})
        statement = f"{found}; required one clique for all"
        return Result(check, "fail", statement, advice=hint, measured=counted(count, "clique"), value=count)
    if absent := [node for node in nodes if node not in cliques]:
        return not_reached(check, evidence, tuple(absent))
    if unknown := [node for node in nodes if None in cliques[node] or evidence.inventories[node].gpu_problem(1)]:
        return not_observable(check, f"the clique of some GPUs is not given on {listing(unknown)}")
    return Result(
        check,
        "pass",
        f"the GPUs of {counted(len(nodes), 'node')} are in {known[0]}",
        advice=None,
        measured="1 clique",
        value=1,
    )
