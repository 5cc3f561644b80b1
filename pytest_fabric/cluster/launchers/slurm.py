"""The launcher for a Slurm allocation, and the questions that are put to scontrol."""

import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from pytest_fabric.cluster.launchers.base import Launcher, RemoteLauncher, SiteOptions, is_program, split_arguments
from pytest_fabric.cluster.launchers.hosts import MAX_HOSTS, expand
from pytest_fabric.cluster.launchers.listings import located
from pytest_fabric.cluster.launchers.local import LocalLauncher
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


class SlurmLauncher(RemoteLauncher):
    """Runs one job step on each node of the allocation that pytest was started in."""

    name = "slurm"
    client = "srun"
    needs_sigterm = True  # srun then kills its step. SIGKILL alone would leave a stuck agent on its node.
    default_connect_timeout = 600  # A step may first pull a container image.

    def __init__(
        self, nodes: list[str], options: SiteOptions, environment: Mapping[str, str], arguments: list[str]
    ) -> None:
        super().__init__(nodes, options, environment)
        self._arguments = arguments

    @classmethod
    def choose(cls, options: SiteOptions, environment: Mapping[str, str]) -> Launcher | None:
        if not in_allocation(environment):
            return None
        nodes = _allocated_nodes(environment)
        arguments = split_arguments("--fabric-srun-args", options.srun_args or "")
        _check_arguments(arguments)
        if is_program("srun", environment):
            return cls(nodes, options, environment, arguments)
        if nodes == [environment.get("SLURMD_NODENAME")] and not arguments:
            return LocalLauncher(nodes, options, environment)  # pytest runs in a container on the job's only node.
        raise InputError(
            f"this is Slurm job {_job_id(environment)}, but srun is not on PATH. Run pytest outside the container, "
            "and give the image with --fabric-srun-args; or name the nodes with --fabric-hosts."
        )

    def client_environment(self) -> dict[str, str]:
        return {
            name: value
            for name, value in super().client_environment().items()
            if _KEPT.fullmatch(name) or not name.startswith(_TASK_SETTINGS)
        }

    def commands(self, python: list[str], stop: StopRequest) -> dict[str, list[str]]:
        details = ask_scontrol(
            ["--details", "show", "job", _job_id(self._environment) or ""], self.client_environment(), stop
        )
        gpus = gpus_in(details)
        return {node: srun_command(node, gpus.get(node, 0), self._arguments, python) for node in self.nodes}


def _job_id(environment: Mapping[str, str]) -> str | None:
    return environment.get("SLURM_JOB_ID") or environment.get("SLURM_JOBID")


def in_allocation(environment: Mapping[str, str]) -> bool:
    return bool(_job_id(environment) and _node_list(environment))


def _allocated_nodes(environment: Mapping[str, str]) -> list[str]:
    if environment.get("SLURM_HET_SIZE", "1") != "1":
        raise InputError("this Slurm job is heterogeneous. Use a plain one, or name the nodes with --fabric-hosts.")
    with located("SLURM_JOB_NODELIST"):
        return list(dict.fromkeys(expand(_node_list(environment), MAX_HOSTS)))


def _node_list(environment: Mapping[str, str]) -> str:
    return environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST", "")


def _check_arguments(arguments: Sequence[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        raise InputError(f"--fabric-srun-args takes srun's options, but starts with `{arguments[0]}`")
    for argument in filter(_RESERVED.fullmatch, arguments):
        raise InputError(
            f"--fabric-srun-args cannot hold `{argument}`: each node gets one task, whose input and output are in use"
        )


def srun_command(node: str, gpus: int, arguments: Sequence[str], command: Sequence[str]) -> list[str]:
    """Each node gets its own step, because in a shared step one dead task stalls the input of all the others."""
    options = ["--nodes=1", "--ntasks=1", f"--nodelist={node}", "--job-name=pytest-fabric"]
    options += ["--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
    if gpus and not any(map(_NAMES_GPUS.fullmatch, arguments)):
        # Otherwise the step inherits the job's request, and with --gpus-per-task=1 its one task gets one GPU.
        options.append(f"--gres=gpu:{gpus}")
    return ["srun", *options, *arguments, *command]


def gpus_in(job_details: str) -> dict[str, int]:
    """Return how many GPUs the job has on each node, according to `scontrol --details show job`."""
    gpus: dict[str, int] = {}
    for nodes, resources in _NODE_SHARE.findall(job_details):
        count = sum(map(int, _GPU_COUNT.findall(re.sub(r"\([^)]*\)", "", resources.replace("(null)", "any")))))
        with suppress(InputError):
            gpus |= dict.fromkeys(expand(nodes, MAX_HOSTS), count)
    return gpus


def job_topology(environment: Mapping[str, str], stop: StopRequest) -> str:
    """Return the job's switch topology as scontrol lists it. Raise InputError if it lists nothing.

    From Slurm 25.05 a cluster can have several topologies. A partition that does not use the default names its own.
    """
    partition = environment.get("SLURM_JOB_PARTITION")
    details = ask_scontrol(["--all", "show", "partition", partition], environment, stop) if partition else ""
    return _scontrol(["show", "topology", *_PARTITION_TOPOLOGY.findall(details)[:1]], environment, stop)


def ask_scontrol(arguments: Sequence[str], environment: Mapping[str, str], stop: StopRequest) -> str:
    """Return scontrol's output, or an empty string if scontrol is absent, fails or does not answer in time."""
    try:
        return _scontrol(arguments, environment, stop)
    except InputError:
        return ""


def _scontrol(arguments: Sequence[str], environment: Mapping[str, str], stop: StopRequest) -> str:
    """Return scontrol's output, or raise InputError with the reason. Some of its failures end with status 0."""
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
