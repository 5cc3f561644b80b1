"""The site of a run: its nodes, and the launcher that the user's options and environment call for."""

import resource
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_fabric.cluster.launchers.base import Launch, Launcher, RemoteLauncher, SiteOptions
from pytest_fabric.cluster.launchers.exec import ExecLauncher
from pytest_fabric.cluster.launchers.host_lists import LsfLauncher, MpiHostfileLauncher, PbsLauncher
from pytest_fabric.cluster.launchers.join import JoinLauncher, refuse_many_controllers
from pytest_fabric.cluster.launchers.local import LocalLauncher
from pytest_fabric.cluster.launchers.rehearsal import RehearsalLauncher
from pytest_fabric.cluster.launchers.shipping import serve_order
from pytest_fabric.cluster.launchers.slurm import SlurmLauncher, in_allocation
from pytest_fabric.cluster.launchers.ssh import SshLauncher
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError
from pytest_fabric.node.protocol import SILENCE_LIMIT

LAUNCHERS: list[type[Launcher]] = [
    RehearsalLauncher,
    ExecLauncher,
    SshLauncher,
    JoinLauncher,
    SlurmLauncher,
    PbsLauncher,
    LsfLauncher,
    MpiHostfileLauncher,
    LocalLauncher,
]
"""The first one that applies is used. The last one always applies."""

_MAX_CONNECT_SECONDS = 86400
_OPEN_FILES_PER_NODE, _SPARE_OPEN_FILES = 3, 256


@dataclass(frozen=True)
class Site:
    """What other packages know of a run's nodes. They never need to know which launcher it holds."""

    chosen: Launcher
    silence_limit: int = SILENCE_LIMIT
    """An agent ends itself when it has heard nothing from the controller for this many seconds."""

    @property
    def launcher(self) -> str:
        """The launcher's name, for the evidence and for messages."""
        return self.chosen.name

    @property
    def nodes(self) -> list[str]:
        return self.chosen.nodes

    @property
    def is_rehearsal(self) -> bool:
        """Whether the nodes are pretend ones, which all run on this machine."""
        return self.chosen.is_rehearsal

    @property
    def connect_timeout(self) -> float:
        return self.chosen.connect_timeout

    @property
    def fan_out(self) -> int:
        return self.chosen.fan_out

    def launches(self, env: Mapping[str, str], stop: StopRequest | None = None) -> list[Launch]:
        return self.chosen.launches(env, serve_order(self.silence_limit), stop or StopRequest())


def find_site(options: SiteOptions, environment: Mapping[str, str]) -> Site:
    """Choose the launcher and find the nodes. This starts no process and touches no network."""
    refuse_many_controllers(options, environment)
    _check_options(options, environment)
    kinds = [RehearsalLauncher, LocalLauncher] if options.is_local else LAUNCHERS
    launcher = next(filter(None, (kind.choose(options, environment) for kind in kinds)))
    if isinstance(launcher, JoinLauncher) and options.srun_args is not None:
        raise InputError("--fabric-srun-args has no effect where pytest itself was started on every node")
    if isinstance(launcher, RemoteLauncher):
        _check_open_files(len(launcher.nodes))
    return Site(launcher)


def _check_options(options: SiteOptions, environment: Mapping[str, str]) -> None:
    """Refuse bad values, and options that the chosen launcher would silently ignore."""
    if options.exec_template is not None and not options.hosts:
        raise InputError("--fabric-exec needs --fabric-hosts, to name the nodes")
    if options.asks_to_join and options.hosts:
        raise InputError(
            "--fabric-hosts has one pytest start the agents, so it cannot go with --fabric-join, --fabric-node-rank "
            "or --fabric-node-count, which are for a pytest on every node"
        )
    if options.srun_args is not None and options.hosts:
        raise InputError("--fabric-srun-args cannot go with --fabric-hosts, whose nodes are not reached by srun")
    if options.srun_args is not None and not in_allocation(environment):
        raise InputError("--fabric-srun-args needs a Slurm allocation. Run pytest in an sbatch script or under salloc.")
    if options.python is not None and (not options.python.strip() or options.python.startswith("-")):
        raise InputError(f"--fabric-python needs the path or name of an interpreter, not `{options.python}`")
    if options.connect_timeout is not None and not 0 < options.connect_timeout <= _MAX_CONNECT_SECONDS:
        raise InputError("--fabric-connect-timeout must be more than 0 s and at most 24 h")


def _check_open_files(nodes: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _is_below(hard, needed := _open_files_for(nodes)):
        raise InputError(f"{nodes} nodes need {needed} open files, but the limit (`ulimit -Hn`) is {hard}")


def allow_open_files(nodes: int) -> None:
    """Raise the controller's limit on open files, since the usual 1,024 is too few for some hundred nodes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _is_below(soft, needed := _open_files_for(nodes)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if _is_below(hard, needed) else needed, hard))


def _open_files_for(nodes: int) -> int:
    return nodes * _OPEN_FILES_PER_NODE + _SPARE_OPEN_FILES


def _is_below(limit: int, needed: int) -> bool:
    return limit != resource.RLIM_INFINITY and limit < needed
