"""Topology checks on the GPUs and the links between them."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.judge.results import Result, counted, listing
from pytest_fabric.spec.checks import Check
from pytest_fabric.spec.fields import PCI_DISTANCES, PcieLink
from pytest_fabric.spec.units import Quantity, format_size

_COMPARE = "compare with `nvidia-smi -q`, and with what was ordered."
_ADVISORY = "if this is a virtual machine that hides it, list the key under `topology.advisory`."


def closeness(link: str) -> int:
    return int(link[2:]) if link.startswith("NV") else -PCI_DISTANCES.index(link)


def not_observable(check: Check, reason: str) -> Result:
    return Result(check, "error", f"not observable: {reason}", _ADVISORY)


def without_gpus(check: Check, inventory: Inventory) -> Result:
    statement = f"not observable: {inventory.gpu_problem(1)}"
    return Result(check, "error", statement, "run `nvidia-smi` there.", lost_node=check.node)


def judge_count(check: Check, expected: int, inventory: Inventory) -> Result:
    if inventory.nvml_problem and inventory.pci_gpus:
        return without_gpus(check, inventory)
    found = len({gpu.uuid for gpu in inventory.gpus})
    notes = list(inventory.lost_gpus)
    if inventory.hidden_gpus:
        notes.append(inventory.visibility_problem or f"CUDA_VISIBLE_DEVICES hides {len(inventory.hidden_gpus)}")
    if inventory.denied_gpus:
        notes.append(f"no permission to open {inventory.denied_gpus}")
    if found != expected:
        notes.append(f"{len(inventory.pci_gpus)} on the PCI bus")
    statement = f"{counted(found, 'GPU')}{f' ({listing(notes)})' if notes else ''}; required exactly {expected}"
    hint = "compare `nvidia-smi -L` with `lspci -d 10de:`, and check what the job or container was given."
    result = Result(check, "pass" if found == expected else "fail", statement, hint, measured=str(found), value=found)
    return replace(result, lost_node=check.node) if inventory.gpu_problem(1) else result


def judge_model(check: Check, expected: str, inventory: Inventory) -> Result:
    wanted = _words(expected)

    def matches(gpu: Gpu) -> bool:
        return bool(wanted.strip()) and wanted in _words(gpu.name)

    result = _every_gpu(check, inventory, matches, lambda gpu: gpu.name, f"model {expected}")
    return replace(result, value=result.measured)


def _words(name: str) -> str:
    return f" {' '.join(re.findall(r'[a-z0-9]+', name.lower()))} "


def judge_memory(check: Check, expected: Quantity, inventory: Inventory) -> Result:
    result = _every_gpu(
        check,
        inventory,
        lambda gpu: None if gpu.memory is None else gpu.memory >= expected.value,
        lambda gpu: format_size(gpu.memory or 0),
        f"at least {expected.text} of memory",
    )
    least = min((gpu.memory for gpu in inventory.gpus if gpu.memory is not None), default=None)
    return result if least is None else replace(result, value=least, measured=format_size(least))


def judge_pcie(check: Check, expected: PcieLink, inventory: Inventory) -> Result:
    """By the most that GPU and slot allow: an idle link drops its generation to save power."""

    def meets(gpu: Gpu) -> bool | None:
        if not (gpu.pcie_max_generation and gpu.pcie_max_width):
            return None
        return gpu.pcie_max_generation >= expected.generation and gpu.pcie_max_width >= expected.width

    result = _every_gpu(check, inventory, meets, lambda gpu: str(_slot(gpu)), f"a PCIe link of at least {expected}")
    if result.outcome == "error":
        return result
    candidates = [gpu for gpu in inventory.gpus if meets(gpu) is False] or inventory.gpus
    # Each generation doubles the speed of a lane.
    slowest = str(min(map(_slot, candidates), key=lambda slot: slot.width << slot.generation))
    narrow = [
        f"GPU {index} is at x{gpu.pcie_width}"
        for index, gpu in enumerate(inventory.gpus)
        if gpu.pcie_width and gpu.pcie_width < expected.width
    ]
    if result.met and narrow:
        statement = f"{listing(narrow)} while idle, which may be power saving or a bad link; required {expected}"
        hint = "read the link width in `nvidia-smi -q` while the GPU copies data."
        result = replace(result, outcome="inconclusive", statement=statement, advice=hint)
    return replace(result, measured=slowest, value=slowest)


def _slot(gpu: Gpu) -> PcieLink:
    return PcieLink(gpu.pcie_max_generation or 0, gpu.pcie_max_width or 0)


def _every_gpu(
    check: Check,
    inventory: Inventory,
    meets: Callable[[Gpu], bool | None],
    show: Callable[[Gpu], str],
    required: str,
) -> Result:
    gpus = inventory.gpus
    if missing := [index for index, gpu in enumerate(gpus) if meets(gpu) is False]:
        found = listing([f"GPU {index} ({gpus[index].bus_id}) has {show(gpus[index])}" for index in missing])
        return Result(check, "fail", f"{found}; required {required}", _COMPARE, measured=show(gpus[missing[0]]))
    if unknown := [f"GPU {index}" for index, gpu in enumerate(gpus) if meets(gpu) is None]:
        return not_observable(check, f"NVML does not give it for {listing(unknown)}")
    statement = f"each of {counted(len(gpus), 'GPU')} has {required}"
    return Result(check, "pass", statement, measured=show(gpus[0]))


def judge_links(check: Check, expected: str, inventory: Inventory) -> Result:
    links = {(a, b): inventory.gpu_links[a][b] for a, b in combinations(range(len(inventory.gpus)), 2)}
    if not links:
        return Result(check, "error", "not observable: one GPU has no pair", "remove `gpu_links` for such a node.")
    known = {pair: link for pair, link in links.items() if link}
    far = {pair: link for pair, link in known.items() if closeness(link) < closeness(expected)}
    if not far and len(known) < len(links):
        return not_observable(check, f"NVML does not give the links of {counted(len(links) - len(known), 'GPU pair')}")
    worst = min(known.values(), key=closeness)
    statement = f"the farthest GPU pair is {worst}; required at least {expected}"
    if far:
        pairs = listing([f"{a}-{b} {link}" for (a, b), link in far.items()])
        statement += f". {len(far)} of {len(links)} pairs missed: {pairs}"
        down = [
            f"GPU {index} ({gpu.bus_id}) link {', '.join(map(str, gpu.nvlinks_down))}"
            for index, gpu in enumerate(inventory.gpus)
            if gpu.nvlinks_down and any(index in pair for pair in far)
        ]
        statement += f". Inactive: {listing(down, '; ')}" if down else ""
    hint = "see `nvidia-smi topo -m` and `nvidia-smi nvlink -s`; with NVSwitch, check that Fabric Manager runs."
    coverage = len(known) / len(links)
    return Result(check, "fail" if far else "pass", statement, hint, measured=worst, value=worst, coverage=coverage)
