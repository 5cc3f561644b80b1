"""The variables with which each platform tells a process its place in a job. To add a platform, add one entry."""

import json
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_fabric.cluster.launchers.hosts import MAX_HOSTS, excerpt, expand
from pytest_fabric.cluster.launchers.listings import located
from pytest_fabric.errors import InputError

Variables = Mapping[str, str]
Number = Callable[[Variables], int | None]
Text = Callable[[Variables], str | None]

_ABOVE_ONE = re.compile(r"[2-9]|[1-9][0-9]+")


def _unreadable(name: str, problem: str, variables: Variables) -> InputError:
    return InputError(
        f"{name} {problem}: it is {excerpt(variables[name])}. If it is not about this job, add --fabric-local."
    )


def _unknown(variables: Variables) -> None:
    return None


@dataclass(frozen=True)
class Platform:
    """Each function reads one fact from the variables, and returns None where they do not give it."""

    name: str
    applies: Callable[[Variables], object]
    rank: Number
    count: Number = _unknown
    """The number of nodes. WORLD_SIZE alone never gives it, since it counts nodes, GPUs or processes."""
    head: Text = _unknown
    """The address of node 0. The default is the first of `hosts`."""
    hosts: Callable[[Variables], Sequence[str] | None] = _unknown
    """The nodes in order of rank, perhaps followed by more. They name the nodes that never join."""
    node_name: Text = _unknown
    """The platform's name for this node. The default is its host name."""
    job: Text = _unknown
    """An id that is equal on all the nodes of a job."""
    tasks: Number = _unknown
    """The number of processes in the job. Only STARTERS give it, since they can run several on a node."""
    local_rank: Number = _unknown
    ranks_tasks: bool = False
    """Whether `rank` numbers the processes, so that a node's rank is that of its first process, and has gaps."""
    binds_cpus: bool = False
    """Whether it binds each process to a share of its node's CPUs by default."""
    shares_output: bool = False
    """Whether all processes print to one place, so that only node 0 should print."""
    only_on_request: bool = False
    """Whether rank 0 needs an option to wait for others, because a plain batch script has the same variables."""


def _text(*names: str) -> Text:
    return lambda variables: next((value for name in names if (value := variables.get(name, "").strip())), None)


def _number(*names: str) -> Number:
    def read(variables: Variables) -> int | None:
        for name in names:
            if value := _text(name)(variables):
                if not (value.isascii() and value.isdigit() and len(value) < 10):
                    raise _unreadable(name, "must be a whole number", variables)
                return int(value)
        return None

    return read


def _has(*names: str) -> Callable[[Variables], bool]:
    return lambda variables: all(_text(name)(variables) for name in names)


def _several(size: str, *others: str) -> Callable[[Variables], bool]:
    return lambda variables: _has(*others)(variables) and bool(_ABOVE_ONE.fullmatch(variables.get(size, "").strip()))


def _quotient(size: str, local_size: str) -> Number:
    """Divide all the processes by this node's. Uneven nodes get different counts, which node 0 refuses."""

    def read(variables: Variables) -> int | None:
        total, local = _number(size)(variables), _number(local_size)(variables)
        return total // local if total and local and total % local == 0 else None

    return read


def _is_in_slurm_terminal(variables: Variables) -> bool:
    """Whether this is the first task of `srun -N2 --pty bash`, which alone gets the user's commands."""
    return "SLURM_PTY_PORT" in variables and variables.get("SLURM_PROCID") == "0"


def _is_srun(variables: Variables) -> bool:
    return _several("SLURM_STEP_NUM_TASKS", "SLURM_PROCID")(variables) and not _is_in_slurm_terminal(variables)


def _is_another_pmi_starter(variables: Variables) -> bool:
    """srun can set PMI's variables too, and they then repeat its own."""
    pairs = ("PMI_SIZE", "SLURM_STEP_NUM_TASKS"), ("PMI_RANK", "SLURM_PROCID")
    are_sruns = all(variables.get(pmi) == variables.get(slurm) for pmi, slurm in pairs)
    return _several("PMI_SIZE", "PMI_RANK")(variables) and not are_sruns


def _step_nodes(variables: Variables) -> list[str] | None:
    with located("SLURM_STEP_NODELIST"):
        nodes = _text("SLURM_STEP_NODELIST")(variables)
        return list(dict.fromkeys(expand(nodes, MAX_HOSTS))) if nodes else None


def _fixed_node_count(variables: Variables) -> int | None:
    """torchrun also takes MIN:MAX, which gives a count only if the two are equal."""
    fewest, _, most = variables["PET_NNODES"].partition(":")
    return _number("PET_NNODES")({"PET_NNODES": fewest}) if most in ("", fewest) else None


def _from_json(name: str, read: Callable[[Any, Variables], Any]) -> Callable[[Variables], Any]:
    def read_variable(variables: Variables) -> Any:
        try:
            return read(json.loads(variables[name]), variables)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _unreadable(name, "does not give this node's place", variables) from None

    return read_variable


def _vertex_nodes(spec: Any) -> list[tuple[str, int, str]]:
    """Return each node's pool, index and host. Later pools hold parameter servers and evaluators, and are left out."""
    pools = ("workerpool0", "chief", "master", "workerpool1", "worker")
    return [
        (pool, index, address.rpartition(":")[0] or address)
        for pool in pools
        for index, address in enumerate(spec["cluster"].get(pool, ()))
    ]


def _vertex_rank(spec: Any, variables: Variables) -> int:
    return [node[:2] for node in _vertex_nodes(spec)].index((spec["task"]["type"], spec["task"]["index"]))


def _pods(variables: Variables) -> list[str]:
    """A pod of an Indexed Job is called JOB-INDEX. Other pods can resolve it only if it has a Service's subdomain."""
    pod, _, domain = socket.getfqdn().partition(".")
    job, _, index = pod.rpartition("-")
    is_under_a_service = index == variables["JOB_COMPLETION_INDEX"] and "svc" in domain.split(".")
    return [f"{job}-{number}" for number in range(MAX_HOSTS)] if is_under_a_service else []


def _first_pod(variables: Variables) -> str | None:
    return next((f"{pod}.{socket.getfqdn().partition('.')[2]}" for pod in _pods(variables)), None)


def _lsf_hosts(variables: Variables) -> list[str]:
    return list(dict.fromkeys(variables["LSB_MCPU_HOSTS"].split()[::2]))


def _lsf_rank(variables: Variables) -> int | None:
    hosts, own = [host.partition(".")[0] for host in _lsf_hosts(variables)], socket.gethostname().partition(".")[0]
    return hosts.index(own) if own in hosts else None


def _place(prefix: str) -> list[str]:
    return [f"{prefix}_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]


def _mpi(name: str, place: list[str], nodes: str = "", job: str = "") -> Platform:
    """No MPI tells a process its node's rank, or where rank 0 is. Users often export MASTER_ADDR for the latter."""
    rank, size, local_rank, local_size = place
    return Platform(
        name,
        _several(size, rank, local_rank),
        rank=_number(rank),
        count=lambda variables: _number(nodes)(variables) or _quotient(size, local_size)(variables),
        head=_text("MASTER_ADDR"),
        job=_text(job),
        tasks=_number(size),
        local_rank=_number(local_rank),
        ranks_tasks=True,
        binds_cpus=True,
        shares_output=True,
    )


STARTERS = [
    Platform(
        "torchrun",
        _several("WORLD_SIZE", "GROUP_RANK", "LOCAL_RANK"),
        rank=_number("GROUP_RANK"),
        count=_number("GROUP_WORLD_SIZE"),
        head=_text("MASTER_ADDR"),
        job=_text("TORCHELASTIC_RUN_ID"),
        tasks=_number("WORLD_SIZE"),
        local_rank=_number("LOCAL_RANK"),
    ),
    _mpi("mpirun", _place("OMPI_COMM_WORLD"), nodes="OMPI_MCA_orte_num_nodes", job="PMIX_NAMESPACE"),
    _mpi("mpirun", _place("MV2_COMM_WORLD")),
    _mpi("mpiexec", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]),
    _mpi("jsrun", _place("JSM_NAMESPACE")),
    _mpi("flux", ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""], "FLUX_JOB_NNODES", "FLUX_JOB_ID"),
    Platform(
        "srun",
        _is_srun,
        rank=_number("SLURM_NODEID"),
        count=_number("SLURM_STEP_NUM_NODES"),
        hosts=_step_nodes,
        node_name=_text("SLURMD_NODENAME"),
        job=lambda variables: f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}",
        tasks=_number("SLURM_STEP_NUM_TASKS"),
        local_rank=_number("SLURM_LOCALID"),
        binds_cpus=True,
        shares_output=True,
    ),
    Platform(
        "Ray Train or Azure ML",
        _several("WORLD_SIZE", "RANK", "LOCAL_RANK"),
        rank=_number("NODE_RANK"),
        count=_quotient("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        head=_text("MASTER_ADDR"),
        tasks=_number("WORLD_SIZE"),
        local_rank=_number("LOCAL_RANK"),
    ),
    Platform("PMI", _is_another_pmi_starter, rank=_unknown, tasks=_number("PMI_SIZE")),
]
"""Programs that start a process for each task. The innermost comes first: `srun torchrun` counts as torchrun."""

SCHEDULERS = [
    Platform(
        "Kubeflow",
        _has("PET_NNODES"),
        rank=_number("PET_NODE_RANK", "RANK"),
        count=_fixed_node_count,
        head=_text("PET_MASTER_ADDR", "MASTER_ADDR"),
    ),
    Platform(
        "LeaderWorkerSet",
        _has("LWS_GROUP_SIZE"),
        rank=_number("LWS_WORKER_INDEX"),
        count=_number("LWS_GROUP_SIZE"),
        head=_text("LWS_LEADER_ADDRESS"),
    ),
    Platform(
        "SkyPilot",
        _has("SKYPILOT_NUM_NODES"),
        rank=_number("SKYPILOT_NODE_RANK"),
        count=_number("SKYPILOT_NUM_NODES"),
        hosts=lambda variables: variables.get("SKYPILOT_NODE_IPS", "").split(),
        job=_text("SKYPILOT_TASK_ID"),
    ),
    Platform(
        "SageMaker",
        _has("SM_HOSTS"),
        rank=_from_json("SM_HOSTS", lambda hosts, variables: hosts.index(variables["SM_CURRENT_HOST"])),
        count=_from_json("SM_HOSTS", lambda hosts, _: len(hosts)),
        hosts=_from_json("SM_HOSTS", lambda hosts, _: [host.strip() for host in hosts]),
        node_name=_text("SM_CURRENT_HOST"),
    ),
    Platform(
        "Vertex AI",
        _has("CLUSTER_SPEC"),
        rank=_from_json("CLUSTER_SPEC", _vertex_rank),
        count=_from_json("CLUSTER_SPEC", lambda spec, _: len(_vertex_nodes(spec))),
        hosts=_from_json("CLUSTER_SPEC", lambda spec, _: [host for _, _, host in _vertex_nodes(spec)]),
    ),
    Platform(
        "RunPod",
        _has("NUM_NODES", "NODE_RANK"),  # Many users' scripts set NUM_NODES alone.
        rank=_number("NODE_RANK"),
        count=_number("NUM_NODES"),
        head=_text("PRIMARY_ADDR", "MASTER_ADDR"),
    ),
    Platform(
        "an Indexed Job",
        _has("JOB_COMPLETION_INDEX"),
        rank=_number("JOB_COMPLETION_INDEX"),
        head=_first_pod,
        hosts=_pods,
    ),
    Platform(
        "WORLD_SIZE",
        lambda variables: _several("WORLD_SIZE")(variables) and _text("NODE_RANK", "RANK")(variables),
        rank=_number("NODE_RANK", "RANK"),
        count=_quotient("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        head=_text("MASTER_ADDR"),
    ),
    Platform("PBS", _has("PBS_NODENUM"), rank=_number("PBS_NODENUM"), job=_text("PBS_JOBID"), only_on_request=True),
    Platform(
        "LSF",
        _has("LSB_MCPU_HOSTS"),
        rank=_lsf_rank,
        count=lambda variables: len(_lsf_hosts(variables)),
        hosts=_lsf_hosts,
        job=_text("LSB_JOBID"),
        only_on_request=True,
    ),
]
"""Platforms that run one command on each node. The first that applies is used."""

NO_PLATFORM = Platform("the options", _unknown, rank=_unknown)


def jobs_around(starter: Platform, variables: Variables) -> dict[str, int]:
    """Return the node count of each job that the starter may be running inside, by the name of its platform."""
    platforms = (each for each in (*STARTERS, *SCHEDULERS) if each.applies(variables) and not each.only_on_request)
    counts = {each.name: each.count(variables) for each in platforms}
    # A step's nodes are the user's own choice, unless an MPI started that step for its daemons.
    if starter.ranks_tasks or not _is_srun(variables):
        counts["Slurm"] = _number("SLURM_JOB_NUM_NODES")(variables)
    return {name: count for name, count in counts.items() if count}
