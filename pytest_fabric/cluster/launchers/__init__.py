"""How an agent is started on a node."""

import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pytest_fabric.node

# Loads node/ by its path. The current folder is dropped, so that a user's `torch.py` or `random.py` is not.
_BOOTSTRAP = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import importlib, importlib.util
spec = importlib.util.spec_from_file_location("fabric_node", sys.argv[1])
sys.modules["fabric_node"] = importlib.util.module_from_spec(spec)
importlib.import_module("fabric_node.agent").main()
"""

# One thread a rank, as torchrun gives; and on one node, no port open beyond loopback.
_LOCAL_DEFAULTS = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Launch:
    node: str
    command: list[str]
    environment: Mapping[str, str]


def local_node_name() -> str:
    first_label = socket.gethostname().split(".")[0]
    return first_label if first_label and not first_label.isdigit() else socket.gethostname() or "localhost"


def local_launch(env: Mapping[str, str]) -> Launch:
    """The variables are set for the agent itself, since the loader and torch read some only at start-up."""
    command = [sys.executable, "-c", _BOOTSTRAP, str(Path(pytest_fabric.node.__file__))]
    return Launch(local_node_name(), command, {**_LOCAL_DEFAULTS, **os.environ, **env})


@dataclass(frozen=True)
class SiteOptions:
    """The launcher options as the user wrote them. Relative paths start from their `folder`."""

    hosts: str | None = None
    hosts_folder: Path = Path()
    exec_template: str | None = None
    python: str | None = None
    srun_args: str | None = None
    connect_timeout: float | None = None


@dataclass(frozen=True)
class Site:
    """The nodes of a run, and how they are reached."""

    launcher: str
    """`local`, `ssh`, `exec` or `slurm`."""
    nodes: list[str]

    def launches(self, env: Mapping[str, str]) -> list[Launch]:
        return [local_launch(env)]


def find_site(options: SiteOptions, environment: Mapping[str, str]) -> Site:
    return Site("local", [local_node_name()])
