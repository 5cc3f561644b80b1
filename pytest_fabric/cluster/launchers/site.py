"""The nodes of a run, and the process that reaches each."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_fabric.checks.rehearsal import rehearsed_env
from pytest_fabric.cluster.launchers import prefixes, slurm
from pytest_fabric.cluster.launchers.shipping import python_command, restart_order, serve_order
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.node.protocol import SILENCE_LIMIT

CONNECT_SECONDS = 60

_DEFAULTS = {"OMP_NUM_THREADS": "1"}  # One thread a rank, as torchrun gives.
_ONE_NODE_DEFAULTS = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # No port is open beyond loopback.
_PASSED_ON = ("NCCL_", "FI_")


@dataclass(frozen=True)
class Launch:
    node: str
    command: list[str]
    environment: Mapping[str, str]
    """Of the command, on this machine."""
    orders: Sequence[bytes]
    """The answer to each greeting of the node's Python. After the last, it is the agent."""
    carrier: str | None = None
    """`ssh` or `srun`, whose exit status need not be the agent's."""


@dataclass(frozen=True)
class Site:
    launcher: str
    """`local`, `ssh`, `exec` or `slurm`."""
    nodes: list[str]
    arguments: Sequence[str] = ()
    """The words of `--fabric-exec` or `--fabric-srun-args`."""
    python: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The controller's."""
    connect_timeout: float = CONNECT_SECONDS
    silence_limit: int = SILENCE_LIMIT
    is_rehearsal: bool = False
    """Whether the nodes are pretend ones, which all run on this machine."""

    @property
    def carrier(self) -> str | None:
        if self.launcher == "ssh" or (self.launcher == "exec" and prefixes.is_ssh(self.arguments)):
            return "ssh"
        return "srun" if self.launcher == "slurm" else None

    def launches(self, env: Mapping[str, str], stop: StopRequest | None = None) -> list[Launch]:
        defaults = _DEFAULTS | (_ONE_NODE_DEFAULTS if len(self.nodes) == 1 else {})
        serve = serve_order(self.silence_limit)
        if self.launcher == "local":
            command = python_command(self.python or sys.executable)
            return [Launch(node, command, defaults | self._local_variables(node, env), [serve]) for node in self.nodes]
        passed_on = {name: value for name, value in self.environment.items() if name.startswith(_PASSED_ON)}
        orders = [restart_order(defaults, {**passed_on, **env}), serve]
        # Launchers can pass their environment on, and this machine's choice of GPUs is not the nodes'.
        environment = {name: value for name, value in self.environment.items() if name != "CUDA_VISIBLE_DEVICES"}
        if self.carrier == "ssh":
            environment |= prefixes.SSH_VARIABLES
        elif self.carrier == "srun":
            environment = slurm.without_task_settings(environment)
        commands = self._commands(environment, stop or StopRequest())
        return [Launch(node, commands[node], environment, orders, self.carrier) for node in self.nodes]

    def _local_variables(self, node: str, env: Mapping[str, str]) -> dict[str, str]:
        if not self.is_rehearsal:
            return {**os.environ, **env}
        # NCCL refuses two ranks on one GPU only if they have the same host id. With different ones it uses the network.
        inherited = {name: value for name, value in os.environ.items() if name != "NCCL_COMM_ID"}
        return inherited | rehearsed_env(env) | {"NCCL_HOSTID": node}

    def _commands(self, environment: Mapping[str, str], stop: StopRequest) -> dict[str, list[str]]:
        python = python_command(self.python)
        if self.launcher == "slurm":
            gpus = slurm.allocated_gpus(environment, stop)
            return {node: slurm.srun_command(node, gpus.get(node, 0), self.arguments, python) for node in self.nodes}
        template = self.arguments if self.launcher == "exec" else prefixes.ssh_template(self.connect_timeout)
        return {node: prefixes.prefixed(template, node, python) for node in self.nodes}


def local_node_name() -> str:
    first_label = socket.gethostname().split(".")[0]
    return first_label if first_label and not first_label.isdigit() else socket.gethostname() or "localhost"


def local_launch(env: Mapping[str, str]) -> Launch:
    return Site("local", [local_node_name()]).launches(env)[0]
