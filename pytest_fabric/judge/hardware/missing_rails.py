"""Keeps the `nics` keys from passing on a node that has enough ports, but not all of its rails.

That happens where each GPU has two ports and one is down, and where a fast storage port makes up the number.
"""

from collections import defaultdict
from dataclasses import replace
from statistics import median_high

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.topology import Nics
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.judge.hardware.nics import cannot_be_opened, ports_promised, rails_of
from pytest_fabric.judge.hardware.ports import describe
from pytest_fabric.judge.hardware.rails import Rails, count_physical
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted

_IF_DEAD = "see `ibstat`, and ask the provider to check the cable and the switch port."
_IF_IN_DOUBT = (
    "compare `ibstat` with what was ordered, and state that number of rails as `topology.nics.count`. "
    "Ports beyond it may then be down. If the rails are of another kind than those ports, state `link_layer` too."
)


def unless_rail_is_missing(result: Result, expected: Nics, evidence: Evidence) -> Result:
    """Keeps the pass of a `nics` key only if the ports that earned it are the GPUs' rails, and no rail is missing."""
    check, inventory = result.check, evidence.inventories[result.check.node or ""]
    # Format 1 did not record the cards' models, without which a storage port can be taken for a rail.
    rails = rails_of(expected, inventory) if evidence.run.format > 1 else None
    if not result.met or rails is None or _are_enough(rails, check, expected, inventory):
        return result
    usual = _usual_number(expected, evidence)[rails.gpus]
    missing = _surely_dead(check, rails) or _probably_missing(check, rails, usual)
    if missing is None:
        return result
    if check.statistic in ("count", "distance"):
        return missing
    return replace(missing, outcome="error", statement=f"not observable on every rail: {missing.statement}")


def lost_rails(check: Check, expected: Nics, first: Inventory, later: Inventory) -> Result | None:
    """Returns a failure if rails that worked at the first survey no longer do."""
    if (before := rails_of(expected, first)) is None:
        return None
    now = rails_of(expected, later)
    remaining = {port.name for port in now.working} if now else set()
    lost = [port.name for port in before.working if port.name not in remaining]
    left = before.serving([port for port in before.working if port.name in remaining])
    if left == before.serving(before.working) or (expected.count and left >= ports_promised(expected, first)):
        return None
    return Result(check, "fail", f"the GPUs had lost {counted(len(lost), 'rail')}: {', '.join(lost)}", advice=_IF_DEAD)


def _are_enough(rails: Rails, check: Check, expected: Nics, inventory: Inventory) -> bool:
    """Whether the thresholds require no rails, or state their number and the node has that many."""
    if expected.count is None:
        return expected.distance is None
    needed = expected.count if check.statistic == "count" else ports_promised(expected, inventory)
    return rails.serving(rails.working) >= needed


def _usual_number(expected: Nics, evidence: Evidence) -> dict[int, int]:
    """Returns, for each number of GPUs, how many rails work on at least half of the nodes with that many."""

    def find() -> dict[int, int]:
        numbers = defaultdict(list)
        for inventory in evidence.inventories.values():
            if rails := rails_of(expected, inventory):
                served = rails.serving(rails.working + rails.closed)
                # The count is rounded down to a multiple of the GPUs, because an extra cabled port may serve storage.
                numbers[rails.gpus].append(served // rails.gpus * rails.gpus or served)
        return {gpus: median_high(each) for gpus, each in numbers.items()}

    return evidence.derive(("usual rails", expected.rate, expected.link_layer), find)


def _surely_dead(check: Check, rails: Rails) -> Result | None:
    """Returns a failure if a GPU has no working port while one on its own PCIe switch is down.

    No cluster is designed that way.
    """
    alive = rails.working + rails.closed
    if not (rails.are_on_gpu_switches and rails.dead):
        return None
    served = rails.serving(alive, per_gpu=1)
    if served == rails.serving(alive + rails.dead, per_gpu=1):
        return None
    found = f"only {served} of {rails.gpus} GPUs have a working port on their own PCIe switch"
    return _miss(check, rails, found, served)


def _probably_missing(check: Check, rails: Rails, usual: int) -> Result | None:
    """Returns a failure if other nodes, or a bond's own state, show that a port should be up.

    If a rail only may be missing, it returns an error.
    """
    alive = rails.working + rails.closed
    served, possible = rails.serving(alive), rails.serving(alive + rails.dead)
    found = f"the {rails.gpus} GPUs have {counted(served, 'working rail')}"
    if served < possible and served < usual:
        return _miss(check, rails, f"{found}, where other nodes have {usual}", served)
    if served < possible and any(member.is_up is False for port in rails.dead for member in port.members):
        return _miss(check, rails, f"{found} of {possible}", served)
    if rails.lack_closed_ports():
        return cannot_be_opened(check, rails.closed)
    if served < possible:
        doubt = (
            f"{found}, and {counted(possible - served, 'more port')} like them cannot be used: {describe(rails.dead)}. "
            "A port that was never cabled looks the same as a dead rail"
        )
    elif served < usual:
        doubt = f"{found}, where other nodes have {usual}"
    elif rails.gpus / 2 < served < rails.gpus and served + count_physical(rails.farther) != rails.gpus:
        doubt = f"{found}. The other ports are of another kind or farther away, and may serve storage"
    else:
        return None
    return Result(check, "error", doubt, advice=_IF_IN_DOUBT, measured=counted(served, "rail"))


def _miss(check: Check, rails: Rails, found: str, served: int) -> Result:
    statement = f"{found}; required every rail to work. Not working: {describe(rails.dead)}"
    value = served if check.statistic == "count" else "none"
    return Result(check, "fail", statement, advice=_IF_DEAD, measured=counted(served, "rail"), value=value)
