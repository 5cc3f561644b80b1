"""Findings about the tenant's own set-up. They blame no node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_fabric.checks.units import format_size
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.judge.findings.finding import Finding
from pytest_fabric.judge.hardware.observed import gpus_listed
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.shortage_effects import shortages_behind
from pytest_fabric.judge.shortages import ports_for_nccl, shortages
from pytest_fabric.text import counted

_ENOUGH_MEMORY = 2**30
"""Enough locked or shared memory, in bytes. The defaults that break NCCL are 64 MiB and less."""
_BLOCKING = ("CUDA_LAUNCH_BLOCKING", "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"


def environment_findings(evidence: Evidence, results: Sequence[Result] = ()) -> Iterator[Finding]:
    """Yields one finding for each problem in the set-up, with the results that it kept from being judged."""
    if evidence.run.source != "live":
        return
    seen: dict[str, dict[str, str]] = defaultdict(dict)
    for node, found in shortages(evidence).items():
        for shortage in found:
            seen[shortage.hint][node] = shortage.statement
    if evidence.run.device_type.is_gpu:
        for node, inventory in evidence.inventories.items():
            for statement, hint in _hazards(inventory, evidence):
                seen[hint][node] = statement
    explained = defaultdict(list)
    for result in results:
        if result.outcome == "error" and result.is_own_setup:
            for hint in {shortage.hint for shortage in shortages_behind(result, evidence)}:
                explained[hint].append(result.check.id)
    for hint, statements in seen.items():
        node, statement = next(iter(statements.items()))
        where = f"On {node}" if len(statements) == 1 else f"On {counted(len(statements), 'node')}, such as {node},"
        message = f"{where} {statement}."
        yield Finding(kind="environment", nodes=list(statements), checks=explained[hint], message=message, hint=hint)


def _has_concurrent_copies(evidence: Evidence) -> bool:
    measurements = (trial.start.measurement for trial in evidence.trials.values())
    return any(each.probe_type.has_rank_flows and (each.at_once or each.direction == "both") for each in measurements)


def _hazards(inventory: Inventory, evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Yields a statement and a hint for each setting of the node that can break or distort a measurement."""
    variables = inventory.variables | evidence.run.env
    is_limited = inventory.memlock is not None and inventory.memlock < _ENOUGH_MEMORY
    if is_limited and len(evidence.run.nodes) > 1 and ports_for_nccl(inventory, evidence):
        yield (
            f"locked memory is limited to {format_size(inventory.memlock or 0)}, which can break RDMA",
            "set `ulimit -l unlimited`; for Docker, add --ulimit memlock=-1.",
        )
    if len(inventory.gpus) > 1 and inventory.shm is not None and inventory.shm < _ENOUGH_MEMORY:
        yield (
            f"/dev/shm holds only {format_size(inventory.shm)}, which can be too little for NCCL",
            "for Docker, add --shm-size=1g; on Kubernetes, mount an emptyDir with `medium: Memory` there.",
        )
    if used := [index for index, gpu in enumerate(inventory.gpus) if gpu.processes]:
        yield (
            f"other processes were on {gpus_listed(used)} at the start, and may have slowed what was measured",
            "see `nvidia-smi`, and run again on idle GPUs.",
        )
    if variables.get(_QUEUES) == "1" and evidence.derive(_QUEUES, lambda: _has_concurrent_copies(evidence)):
        yield (
            f"{_QUEUES}=1 gives each GPU one work queue, so copies that should run together can take turns",
            f"unset {_QUEUES} for the bandwidth checks.",
        )
    for name in _BLOCKING:
        if variables.get(name, "").lower() in ("1", "y", "yes", "t", "true"):
            yield f"{name}={variables[name]} makes the host wait for the GPU, which distorts times", f"unset {name}."
