"""Topology checks on the GPUs and the links between them."""

import re
from dataclasses import replace
from itertools import combinations

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.topology import closeness
from pytest_fabric.checks.units import Quantity, format_size
from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.judge.hardware.observed import at_least, every_gpu, gpu_label, not_observable, without_gpus
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing

_GIVE_GPUS = (
    "run `unset CUDA_VISIBLE_DEVICES`, and give the job all of the node's GPUs: under Slurm with `--gpus-per-node`, "
    "on Kubernetes with `nvidia.com/gpu`, and for Docker with `--gpus all`."
)


def judge_count(check: Check, expected: int, inventory: Inventory) -> Result:
    if not inventory.gpus_observed or (inventory.nvml_problem and inventory.pci_gpus):
        return without_gpus(check, inventory)
    found = inventory.distinct_gpus()
    notes = list(inventory.lost_gpus)
    if inventory.hidden_gpus:
        notes.append(inventory.visibility_problem or f"CUDA_VISIBLE_DEVICES hides {len(inventory.hidden_gpus)}")
    if inventory.denied_gpus:
        notes.append(f"no permission to open {inventory.denied_gpus}")
    if found != expected and (inventory.pci_gpus or not inventory.gpus):
        notes.append(f"{len(inventory.pci_gpus)} on the PCI bus")
    statement = f"{counted(found, 'GPU')}{f' ({listing(notes)})' if notes else ''}; required exactly {expected}"
    hint = "compare `nvidia-smi -L` with `lspci -d 10de:`, and check what the job or container was given."
    result = Result(
        check, "pass" if found == expected else "fail", statement, advice=hint, measured=str(found), value=found
    )
    withheld = len(inventory.hidden_gpus) + inventory.denied_gpus
    if found < expected <= found + withheld and not inventory.lost_gpus:
        result = replace(result, advice=_GIVE_GPUS, is_own_setup=True)
    return replace(result, lost_node=check.node) if inventory.gpu_problem(1) else result


def judge_model(check: Check, expected: str, inventory: Inventory) -> Result:
    wanted = _words(expected)

    def matches(gpu: Gpu) -> bool | None:
        return None if gpu.name is None else bool(wanted.strip()) and wanted in _words(gpu.name)

    return every_gpu(check, inventory.gpus, matches, lambda gpu: gpu.name or "", f"model {expected}")


def _words(name: str) -> str:
    return f" {' '.join(re.findall(r'[a-z0-9]+', name.lower()))} "


def judge_memory(check: Check, expected: Quantity, inventory: Inventory) -> Result:
    result = every_gpu(
        check,
        inventory.gpus,
        lambda gpu: at_least(gpu.memory, expected.value),
        lambda gpu: format_size(gpu.memory or 0),
        f"at least {expected.text} of memory",
    )
    least = min((gpu.memory for gpu in inventory.gpus if gpu.memory is not None), default=None)
    return result if least is None else replace(result, value=least, measured=format_size(least))


def judge_links(check: Check, expected: str, inventory: Inventory) -> Result:
    links = {(a, b): inventory.gpu_links[a][b] for a, b in combinations(range(len(inventory.gpus)), 2)}
    if not links:
        return Result(
            check, "error", "not observable: the node has only one GPU", advice="remove `gpu_links` for such a node."
        )
    known = {pair: link for pair, link in links.items() if link}
    far = {pair: link for pair, link in known.items() if closeness(link) < closeness(expected)}
    if not far and len(known) < len(links):
        return not_observable(check, f"the links of {counted(len(links) - len(known), 'GPU pair')} are not given")
    worst = min(known.values(), key=closeness)
    statement = f"the farthest GPU pair is {worst}; required at least {expected}"
    if far:
        pairs = listing([f"{a}-{b} {link}" for (a, b), link in far.items()])
        statement += f". {len(far)} of {len(links)} pairs missed: {pairs}"
        down = [
            f"{gpu_label(index, gpu)} link {', '.join(map(str, gpu.nvlinks_down))}"
            for index, gpu in enumerate(inventory.gpus)
            if gpu.nvlinks_down and any(index in pair for pair in far)
        ]
        statement += f". Inactive: {listing(down, '; ')}" if down else ""
    hint = "see `nvidia-smi topo -m` and `nvidia-smi nvlink -s`; with NVSwitch, check that Fabric Manager runs."
    coverage = len(known) / len(links)
    return Result(
        check, "fail" if far else "pass", statement, advice=hint, measured=worst, value=worst, coverage=coverage
    )
