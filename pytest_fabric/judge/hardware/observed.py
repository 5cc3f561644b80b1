"""What the topology checks share: a miss counts whatever else is unknown, and nothing unknown passes."""

from collections.abc import Callable, Mapping, Sequence

from pytest_fabric.checks.checks import Check
from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing

MAKE_ADVISORY = "if this is a virtual machine that hides it, list the key under `topology.advisory`."
_COMPARE = "compare with `nvidia-smi -q`, and with what was ordered."


def not_observable(check: Check, reason: str) -> Result:
    return Result(check, "error", f"not observable: {reason}", advice=MAKE_ADVISORY)


def without_gpus(check: Check, inventory: Inventory) -> Result:
    statement = f"not observable: {inventory.gpu_problem(1)}"
    return Result(check, "error", statement, advice="run `nvidia-smi` there.", lost_node=check.node)


def gpu_label(index: int, gpu: Gpu) -> str:
    return f"GPU {index} ({gpu.bus_id})" if gpu.bus_id else f"GPU {index}"


def gpus_listed(indices: Sequence[int]) -> str:
    return listing([f"GPU {index}" for index in indices])


def missed_by(check: Check, gpus: Sequence[Gpu], found: Mapping[int, str], required: str, hint: str) -> Result:
    """`found` is what each GPU that missed has, by its index."""
    misses = listing([f"{gpu_label(index, gpus[index])} has {text}" for index, text in found.items()])
    first = next(iter(found))
    gpu = first if len(found) == 1 else None
    return Result(
        check, "fail", f"{misses}; required {required}", advice=hint, measured=found[first], value=found[first], gpu=gpu
    )


def every_gpu(
    check: Check,
    gpus: Sequence[Gpu],
    meets: Callable[[Gpu], bool | None],
    show: Callable[[Gpu], str],
    required: str,
    hint: str = _COMPARE,
) -> Result:
    if found := {index: show(gpu) for index, gpu in enumerate(gpus) if meets(gpu) is False}:
        return missed_by(check, gpus, found, required, hint)
    if unknown := [index for index, gpu in enumerate(gpus) if meets(gpu) is None]:
        return not_observable(check, f"it is not given for {gpus_listed(unknown)}")
    shown = show(gpus[0])
    return Result(check, "pass", f"each of {counted(len(gpus), 'GPU')} has {required}", measured=shown, value=shown)


def at_least(found: float | None, limit: float) -> bool | None:
    return None if found is None else found >= limit


def all_of(*tests: bool | None) -> bool | None:
    return False if False in tests else None if None in tests else True
