"""Faults that a node's own driver or diagnostic reported, such as a hardware Xid. They reject whatever the limits."""

from collections.abc import Sequence

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.records import HardwareFault
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing

_REPAIR = "ask the provider to repair or replace the node, and then for new logs with a passing `dcgmi diag -r 2`."
_NAME_THE_NODE = "ask which node that output is from, and import it with --node=NAME."
_SET_UP = "correct the software or stop the other processes, as the message says, and run `dcgmi diag` again."


def judge_hardware_faults(check: Check, thresholds: Thresholds, evidence: Evidence) -> Result:
    faults = evidence.hardware_faults[check.node]
    located = [(fault, _gpus_of(fault, evidence)) for fault in faults]
    gpus = {gpu for _, each in located for gpu in each}
    is_about_setup = all(fault.is_about_setup for fault in faults)
    statement = listing([_describe(fault, each) for fault, each in located], "; ")
    return Result(
        check,
        "fail",
        statement if check.node else f"{statement}. The logs do not show on which node",
        advice=_NAME_THE_NODE if not check.node else _SET_UP if is_about_setup else _REPAIR,
        measured=counted(len(faults), "fault"),
        required="none",
        value=len(faults),
        limit=0,
        is_exact=True,
        gpu=min(gpus) if len(gpus) == 1 else None,
        is_own_setup=is_about_setup,
    )


def _gpus_of(fault: HardwareFault, evidence: Evidence) -> Sequence[int]:
    """Returns the GPUs' numbers. A PCI address gives one only where the evidence lists all of the node's GPUs."""
    inventory = evidence.inventories.get(fault.node or "")
    if fault.gpus or not (fault.bus_id and inventory and inventory.gpus_observed):
        return fault.gpus
    return [index for index, gpu in enumerate(inventory.gpus) if _device(gpu.bus_id) == _device(fault.bus_id)]


def _device(bus_id: str | None) -> list[str]:
    """Returns the domain, bus and device. Tools differ in case, in leading zeros and in giving the function."""
    return [part.lstrip("0") for part in (bus_id or "").lower().partition(".")[0].split(":")]


def _describe(fault: HardwareFault, gpus: Sequence[int]) -> str:
    which = f"GPU {gpus[0]}: " if gpus and not fault.gpus else ""
    return f"{which}{fault.message}{f' ({fault.origin})' if fault.origin else ''}"
