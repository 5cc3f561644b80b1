"""Refuses a pytest that was started once for each task, since every copy would start agents on the same devices."""

import time
from collections.abc import Mapping

from pytest_fabric.errors import InputError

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
