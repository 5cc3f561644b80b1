"""The interface that every launcher implements, and what the launchers that reach other machines share."""

import os
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.cluster.launchers.shipping import python_command, restart_order
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError

_DEFAULTS = {"OMP_NUM_THREADS": "1"}  # Each rank gets one thread, as under torchrun.
_ONE_NODE_DEFAULTS = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # No port is open beyond loopback.
_FORWARDED_PREFIXES = ("NCCL_", "FI_")


@dataclass(frozen=True)
class SiteOptions:
    """The launcher options as the user wrote them."""

    hosts: Sequence[str] = ()
    """The value of each `--fabric-hosts`."""
    hosts_folder: Path = Path()
    """The folder that a relative `@FILE` in `hosts` starts from."""
    exec_template: str | None = None
    python: str | None = None
    srun_args: str | None = None
    connect_timeout: float | None = None
    pretend_nodes: int | None = None
    """The number of nodes in a rehearsal."""
    is_local: bool = False
    """Whether to test this machine alone, whatever the environment says of a larger job."""
    join: str | None = None
    """The address of node 0."""
    node_rank: int | None = None
    node_count: int | None = None

    @property
    def asks_to_join(self) -> bool:
        return (self.join, self.node_rank, self.node_count) != (None, None, None)


@dataclass(frozen=True)
class Launch:
    """A process to start on this machine, whose stdin and stdout lead to one node's Python."""

    node: str
    command: list[str]
    environment: Mapping[str, str]
    """The environment of the command on this machine."""
    orders: Sequence[bytes]
    """The reply to each greeting from the node's Python. After the last reply, that Python is the agent."""
    client: str | None = None
    """The name of a program, such as ssh, whose exit status need not be the agent's. Messages name it."""
    needs_sigterm: bool = False
    """Whether the command must get SIGTERM before SIGKILL, so that it ends the agent on the node."""


class Launcher(ABC):
    """One way to start an agent on each node of a run."""

    name: str
    """The name that is stored in the evidence and shown to the user."""
    is_rehearsal = False
    default_connect_timeout: float = 60
    fan_out = 32
    """How many nodes may be logging in at the same time."""

    def __init__(self, nodes: list[str], options: SiteOptions, environment: Mapping[str, str]) -> None:
        self.nodes = nodes
        self.connect_timeout = options.connect_timeout or self.default_connect_timeout
        self.start_timeout = self.connect_timeout
        """The time that each launch has to start its agent."""
        self._python = options.python
        self._environment = dict(environment)

    @classmethod
    @abstractmethod
    def choose(cls, options: SiteOptions, environment: Mapping[str, str]) -> "Launcher | None":
        """Return a launcher if the options and the environment call for this kind, and otherwise None.

        This starts no process and touches no network. It raises InputError if the kind is called for but cannot work.
        """

    @abstractmethod
    def launches(self, env: Mapping[str, str], serve_order: bytes, stop: StopRequest) -> list[Launch]:
        """Return a launch for each node that this process starts.

        `env` is the threshold file's, and `serve_order` must be the last order.
        """

    def default_variables(self) -> dict[str, str]:
        """Return the variables that an agent gets unless its node, the controller or the threshold file sets them."""
        return _DEFAULTS | (_ONE_NODE_DEFAULTS if len(self.nodes) == 1 else {})


class RemoteLauncher(Launcher):
    """A launcher that reaches other machines. The agent's variables travel over stdin, not on a command line."""

    client: str | None = None
    needs_sigterm = False
    """Both are passed on to each `Launch`, which describes them."""

    @abstractmethod
    def commands(self, python: list[str], stop: StopRequest) -> dict[str, list[str]]:
        """Return, for each node, the command that runs `python` there with its stdin and stdout connected."""

    def client_environment(self) -> dict[str, str]:
        """Return those commands' environment. They may pass it on, so this machine's choice of GPUs is removed."""
        return {name: value for name, value in self._environment.items() if name != "CUDA_VISIBLE_DEVICES"}

    def launches(self, env: Mapping[str, str], serve_order: bytes, stop: StopRequest) -> list[Launch]:
        forwarded = {name: value for name, value in self._environment.items() if name.startswith(_FORWARDED_PREFIXES)}
        orders = [restart_order(self.default_variables(), {**forwarded, **env}), serve_order]
        commands, environment = self.commands(python_command(self._python), stop), self.client_environment()
        return [
            Launch(node, commands[node], environment, orders, self.client, self.needs_sigterm) for node in self.nodes
        ]


def split_arguments(option: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{option} cannot be split into arguments: {str(error).lower()}") from None


def is_program(name: str, environment: Mapping[str, str]) -> bool:
    return shutil.which(name, path=environment.get("PATH", os.defpath)) is not None
