"""A Slurm allocation: its nodes, and a job step on each."""

import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from pytest_fabric.cluster.launchers.hosts import MAX_HOSTS, expand
from pytest_fabric.cluster.launchers.listings import located
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError

SCONTROL_SECONDS = 20

# srun reads dozens of variables as options, and more with each release, so this lists the ones to keep.
_KEPT = re.compile(
    r"SLURM_(JOB_?ID|CONF|CONF_SERVER|CLUSTERS|CLUSTER_NAME|WORKING_CLUSTER|JWT|NETWORK|UMASK|SACK_\w+|SPANK_\w+)"
)
_TASK_SETTINGS = ("SLURM_", "SRUN_", "PMI_", "PMIX_")
_RESERVED = re.compile(
    r"-[Nnwiolu].*|--(nodes|ntasks(-per-\w+)?|nodelist|nodefile|input|output|label|unbuffered|pty|multi-prog)(=.*)?"
)
_NAMES_GPUS = re.compile(r"-G.*|--(gres|gpus(-per-\w+)?|tres-per-task)(=.*)?")
_NODE_SHARE = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", re.MULTILINE)
_PARTITION_TOPOLOGY = re.compile(r"^\s+Topology=(\S+)", re.MULTILINE)
_GPU_COUNT = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,]+)?:([0-9]+)(?=,|$)")


def job_id(environment: Mapping[str, str]) -> str | None:
    return environment.get("SLURM_JOB_ID") or environment.get("SLURM_JOBID")


def in_allocation(environment: Mapping[str, str]) -> bool:
    return bool(job_id(environment) and _node_list(environment))


def allocated_nodes(environment: Mapping[str, str]) -> list[str]:
    if environment.get("SLURM_HET_SIZE", "1") != "1":
        raise InputError("this Slurm job is heterogeneous. Use a plain one, or name the nodes with --fabric-hosts.")
    with located("SLURM_JOB_NODELIST"):
        return list(dict.fromkeys(expand(_node_list(environment), MAX_HOSTS)))


def _node_list(environment: Mapping[str, str]) -> str:
    return environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST", "")


def check_arguments(arguments: Sequence[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        raise InputError(f"--fabric-srun-args takes srun's options, but starts with `{arguments[0]}`")
    for argument in filter(_RESERVED.fullmatch, arguments):
        raise InputError(
            f"--fabric-srun-args cannot hold `{argument}`: each node gets one task, whose input and output are in use"
        )


def without_task_settings(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if _KEPT.fullmatch(name) or not name.startswith(_TASK_SETTINGS)
    }


def srun_command(node: str, gpus: int, arguments: Sequence[str], command: Sequence[str]) -> list[str]:
    """A step for each node, because in a shared step one dead task stalls the input of all the others."""
    options = ["--nodes=1", "--ntasks=1", f"--nodelist={node}", "--job-name=pytest-fabric"]
    options += ["--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
    if gpus and not any(map(_NAMES_GPUS.fullmatch, arguments)):
        # Otherwise the step inherits the job's request, and with --gpus-per-task=1 its one task gets one GPU.
        options.append(f"--gres=gpu:{gpus}")
    return ["srun", *options, *arguments, *command]


def allocated_gpus(environment: Mapping[str, str], stop: StopRequest) -> dict[str, int]:
    """How many the job has on each node. Empty if Slurm does not say."""
    return gpus_in(ask_scontrol(["--details", "show", "job", job_id(environment) or ""], environment, stop))


def gpus_in(job_details: str) -> dict[str, int]:
    gpus: dict[str, int] = {}
    for nodes, resources in _NODE_SHARE.findall(job_details):
        count = sum(map(int, _GPU_COUNT.findall(re.sub(r"\([^)]*\)", "", resources.replace("(null)", "any")))))
        with suppress(InputError):
            gpus |= dict.fromkeys(expand(nodes, MAX_HOSTS), count)
    return gpus


def job_topology(environment: Mapping[str, str], stop: StopRequest) -> str:
    """As scontrol lists it. Raises InputError if it lists nothing.

    From 25.05 a cluster can have several topologies, and a partition that does not use the default one names its own.
    """
    partition = environment.get("SLURM_JOB_PARTITION")
    details = ask_scontrol(["--all", "show", "partition", partition], environment, stop) if partition else ""
    return _scontrol(["show", "topology", *_PARTITION_TOPOLOGY.findall(details)[:1]], environment, stop)


def ask_scontrol(arguments: Sequence[str], environment: Mapping[str, str], stop: StopRequest) -> str:
    """Its output, or nothing if it is absent, fails or is late."""
    try:
        return _scontrol(arguments, environment, stop)
    except InputError:
        return ""


def _scontrol(arguments: Sequence[str], environment: Mapping[str, str], stop: StopRequest) -> str:
    """Raises InputError with the reason if it gives no output. Some of its failures end with status 0."""
    command = ["scontrol", *arguments]
    deadline = time.monotonic() + SCONTROL_SECONDS
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        except OSError as error:
            raise InputError(f"scontrol cannot be run: {error.strerror}") from None
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                stop.raise_if_set()
                time.sleep(0.01)
        finally:
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        answer, complaint = _text_in(output), _text_in(errors).strip()
    if status == 0 and answer.strip():
        return answer
    if status is None:
        raise InputError(f"`{shlex.join(command)}` did not answer within {SCONTROL_SECONDS} s")
    ending = f"ended with status {status}" if status else "listed nothing"
    raise InputError(f"`{shlex.join(command)}` {ending}" + (f": {complaint.splitlines()[-1]}" if complaint else ""))


def _text_in(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
