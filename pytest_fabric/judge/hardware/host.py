"""Topology checks on the CPUs, memory and drives, and on the versions of the software."""

import re

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.units import Quantity, format_size
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.judge.findings import advice
from pytest_fabric.judge.hardware.observed import not_observable
from pytest_fabric.judge.nodes import not_reached
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted

_SIZES = {
    "memory": ("memory", "compare with `free -b`. The kernel counts a few percent less than is installed."),
    "nvme": ("local NVMe drives", "compare with `lsblk -b -d`. Volumes on the network do not count."),
}


def judge_sockets(check: Check, expected: int, inventory: Inventory) -> Result:
    if (found := inventory.sockets) is None:
        return not_observable(check, "the CPU sockets are not shown")
    statement = f"{counted(found, 'CPU socket')}; required at least {expected}"
    hint = "compare with `lscpu`. A virtual machine can show any number."
    return Result(
        check, "pass" if found >= expected else "fail", statement, advice=hint, measured=str(found), value=found
    )


def judge_size(check: Check, expected: Quantity, inventory: Inventory) -> Result:
    noun, hint = _SIZES[check.statistic or ""]
    if (found := getattr(inventory, check.statistic or "")) is None:
        return not_observable(check, f"the size of the {noun} is not shown")
    statement = f"{format_size(found)} ({found / 1e12:.4g} TB) of {noun}; required at least {expected.text}"
    return Result(
        check,
        "pass" if found >= expected.value else "fail",
        statement,
        advice=hint,
        measured=format_size(found),
        value=found,
    )


def _numbers(version: str | None) -> tuple[int, ...]:
    """Returns a version as four numbers, so that 12.2 equals 12.2.0. Text that is no version gives an empty tuple."""
    match = re.match(r"[0-9]{1,9}(\.[0-9]{1,9}){0,3}", version or "")
    return (*map(int, match[0].split(".")), 0, 0, 0)[:4] if match else ()


def judge_version(check: Check, expected: str, evidence: Evidence) -> Result:
    node, key = check.node or "", check.statistic or ""
    inventory, is_live = evidence.inventories[node], evidence.run.source == "live"
    versions: dict[tuple[str, str | None], bool] = {}  # The value says whether the tenant installed it.
    if key != "nccl":
        owner = "the driver is" if key == "driver" else "the driver's CUDA is"
        versions[owner, getattr(inventory, key)] = False
    if key == "nccl" and not is_live:
        versions["NCCL is", inventory.nccl] = True
    if key != "driver" and is_live:
        for rank in evidence.ranks.get(node, []):
            versions[f"torch's {key.upper()} is", getattr(rank, key)] = True
    known = [(owner, version) for owner, version in versions if _numbers(version)]
    old = [each for each in known if _numbers(each[1]) < _numbers(expected)]
    if not old and key != "driver" and is_live and node not in evidence.ranks:
        return not_reached(check, evidence, (node,))
    if not old and len(known) < len(versions):
        return not_observable(check, f"the {'driver' if key == 'driver' else key.upper()} version is not given")
    statement = f"{' and '.join(f'{owner} {version}' for owner, version in known)}; required at least {expected}"
    lowest = min((version or "" for _, version in known), key=_numbers)
    is_own = versions[(old or known)[0]]
    hint = advice.AFTER_OLD_TORCH if is_own else "ask the provider for a newer driver."
    return Result(
        check, "fail" if old else "pass", statement, advice=hint, measured=lowest, value=lowest, is_own_setup=is_own
    )
