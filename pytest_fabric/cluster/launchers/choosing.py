"""From the user's options and environment to a site. Nothing is started, and no network is touched."""

import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.cluster.launchers import slurm
from pytest_fabric.cluster.launchers.descriptors import check_descriptors
from pytest_fabric.cluster.launchers.hosts import read_hosts
from pytest_fabric.cluster.launchers.prefixes import HOST
from pytest_fabric.cluster.launchers.site import CONNECT_SECONDS, Site, local_node_name
from pytest_fabric.cluster.launchers.tasks import refuse_many_tasks
from pytest_fabric.errors import InputError

_SLURM_CONNECT_SECONDS = 600  # A step may first pull a container image.
_MAX_CONNECT_SECONDS = 86400


@dataclass(frozen=True)
class SiteOptions:
    """The launcher options as the user wrote them. Relative paths start from their `folder`."""

    hosts: str | None = None
    hosts_folder: Path = Path()
    exec_template: str | None = None
    python: str | None = None
    srun_args: str | None = None
    connect_timeout: float | None = None
    pretend_nodes: int | None = None
    """How many a rehearsal has."""


def find_site(options: SiteOptions, environment: Mapping[str, str]) -> Site:
    refuse_many_tasks(environment, slurm.in_allocation(environment))
    _check(options, environment)
    launcher, nodes, arguments = _choose(options, environment)
    if launcher != "local":
        check_descriptors(len(nodes))
    elif options.python and not _exists(options.python, environment):
        raise InputError(f"--fabric-python: `{options.python}` is not a program on this machine")
    timeout = options.connect_timeout or (_SLURM_CONNECT_SECONDS if launcher == "slurm" else CONNECT_SECONDS)
    return Site(
        launcher, nodes, arguments, options.python, dict(environment), timeout, is_rehearsal=bool(options.pretend_nodes)
    )


def _check(options: SiteOptions, environment: Mapping[str, str]) -> None:
    if options.exec_template is not None and options.hosts is None:
        raise InputError("--fabric-exec needs --fabric-hosts, to name the nodes")
    if options.srun_args is not None and options.hosts is not None:
        raise InputError("--fabric-srun-args cannot go with --fabric-hosts, whose nodes are not reached by srun")
    if options.srun_args is not None and not slurm.in_allocation(environment):
        raise InputError("--fabric-srun-args needs a Slurm allocation. Run pytest in an sbatch script or under salloc.")
    if options.python is not None and (not options.python.strip() or options.python.startswith("-")):
        raise InputError(f"--fabric-python needs the path or name of an interpreter, not `{options.python}`")
    if options.connect_timeout is not None and not 0 < options.connect_timeout <= _MAX_CONNECT_SECONDS:
        raise InputError("--fabric-connect-timeout must be more than 0 s and at most 24 h")


def _choose(options: SiteOptions, environment: Mapping[str, str]) -> tuple[str, list[str], list[str]]:
    """The launcher, the nodes, and the user's arguments for the launcher."""
    if options.pretend_nodes:
        return "local", [f"pretend{number + 1}" for number in range(options.pretend_nodes)], []
    if options.hosts is not None:
        nodes = read_hosts(options.hosts, options.hosts_folder)
        if options.exec_template is not None:
            return "exec", nodes, _template(options.exec_template, nodes, environment)
        if not _exists("ssh", environment):
            raise InputError("--fabric-hosts needs ssh, which is not on PATH. Install it, or use --fabric-exec.")
        return "ssh", nodes, []
    if not slurm.in_allocation(environment):
        return "local", [local_node_name()], []
    nodes = slurm.allocated_nodes(environment)
    arguments = _words("--fabric-srun-args", options.srun_args or "")
    slurm.check_arguments(arguments)
    if _exists("srun", environment):
        return "slurm", nodes, arguments
    if nodes == [environment.get("SLURMD_NODENAME")] and not arguments:
        return "local", nodes, []  # In a container, on the job's only node.
    raise InputError(
        f"this is Slurm job {slurm.job_id(environment)}, but srun is not on PATH. Run pytest outside the container, "
        "and give the image with --fabric-srun-args; or name the nodes with --fabric-hosts."
    )


def _template(text: str, nodes: list[str], environment: Mapping[str, str]) -> list[str]:
    words = _words("--fabric-exec", text)
    if not words or (len(nodes) > 1 and not any(HOST in word for word in words)):
        raise InputError(f"--fabric-exec needs {HOST} where each node's name goes, as in `kubectl exec -i {HOST} --`")
    if HOST not in words[0] and not _exists(words[0], environment):
        raise InputError(f"--fabric-exec: `{words[0]}` is not a program on this machine")
    return words


def _words(option: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{option} cannot be split into arguments: {str(error).lower()}") from None


def _exists(program: str, environment: Mapping[str, str]) -> bool:
    return shutil.which(program, path=environment.get("PATH", os.defpath)) is not None
