"""Refuses a pytest that a platform started once for each task or node, since no copy would test the whole job."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress

from pytest_fabric.errors import InputError
from pytest_fabric.text import one_line

FIRST_TASK_SECONDS = 3
"""Launchers kill every task once one fails, so the others wait this long for the first to print its message."""

_SRUN = ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID")
# The innermost starter comes first: under `srun torchrun`, the message should name torchrun.
_STARTERS = (
    ("torchrun", "WORLD_SIZE", "RANK"),
    ("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("mpirun", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("mpirun", "PMI_SIZE", "PMI_RANK"),
    _SRUN,
)
_NODE_COUNTS = ("PET_NNODES", "LWS_GROUP_SIZE", "SKYPILOT_NUM_NODES", "NUM_NODES", "FLUX_JOB_NNODES")


def refuse_part_of_a_job(environment: Mapping[str, str]) -> None:
    """Refuse to test one machine of a job that has several, since its verdict would be taken for the job's."""
    if name := _variable_showing_other_nodes(environment):
        raise InputError(
            f"{name}={one_line(environment[name][:200])} says that this machine is one of several in a job, and only "
            "this one would be tested. Name all the nodes with --fabric-hosts, or add --fabric-local to test it alone."
        )


def _variable_showing_other_nodes(environment: Mapping[str, str]) -> str | None:
    for name in _NODE_COUNTS:
        with suppress(KeyError, ValueError):
            return name if int(environment[name].rpartition(":")[2]) > 1 else None  # torchrun also takes MIN:MAX.
    with suppress(KeyError, ValueError, TypeError):
        return "SM_HOSTS" if len(json.loads(environment["SM_HOSTS"])) > 1 else None
    # WORLD_SIZE counts nodes on some platforms and processes on others, so it only shows that there may be more.
    size, _ = _size_and_rank(environment, "WORLD_SIZE", "RANK" if "RANK" in environment else "NODE_RANK")
    return "WORLD_SIZE" if size > 1 and environment.get("LOCAL_WORLD_SIZE") != str(size) else None


def refuse_many_tasks(environment: Mapping[str, str], in_allocation: bool) -> None:
    for starter, size_name, rank_name in _STARTERS:
        size, rank = _size_and_rank(environment, size_name, rank_name)
        if size < 2 or not _applies(size_name, environment):
            continue
        if rank:
            time.sleep(FIRST_TASK_SECONDS)
            raise InputError("")  # Only the first task prints the explanation.
        command = (
            "`pytest --fabric`, in the sbatch script or under salloc"
            if in_allocation
            else "`pytest --fabric` for this node, or `pytest --fabric --fabric-hosts=n1,n2` for several"
        )
        raise InputError(
            f"{starter} started pytest {size} times, once per task, but it starts its own processes on every node. "
            f"Run it once, without {starter}: {command}."
        )


def _size_and_rank(environment: Mapping[str, str], size_name: str, rank_name: str) -> tuple[int, int]:
    try:
        return int(environment[size_name]), int(environment[rank_name])
    except (KeyError, ValueError):
        return 1, 0


def _applies(size_name: str, environment: Mapping[str, str]) -> bool:
    if size_name == "WORLD_SIZE":
        # Kubernetes operators set WORLD_SIZE and RANK for a whole pod, and so for a shell in it.
        return "LOCAL_RANK" in environment
    if size_name == "PMI_SIZE":
        # srun sets these too.
        return _size_and_rank(environment, "PMI_SIZE", "PMI_RANK") != _size_and_rank(environment, *_SRUN[1:])
    if size_name == "SLURM_STEP_NUM_TASKS":
        # Of the shells of `srun -N2 --pty bash`, only the first gets the user's commands.
        return not ("SLURM_PTY_PORT" in environment and environment["SLURM_PROCID"] == "0")
    return True
