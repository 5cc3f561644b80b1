"""The launcher for `--fabric-exec`."""

from collections.abc import Mapping
from pathlib import PurePath

from pytest_fabric.cluster.launchers.base import Launcher, RemoteLauncher, SiteOptions, is_program, split_arguments
from pytest_fabric.cluster.launchers.hosts import read_hosts
from pytest_fabric.cluster.launchers.ssh import SshLauncher
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError

_HOST = "{host}"


class ExecLauncher(RemoteLauncher):
    """Puts the user's template, such as `kubectl exec -i {host} --`, before each node's command."""

    name = "exec"

    def __init__(
        self, nodes: list[str], options: SiteOptions, environment: Mapping[str, str], template: list[str]
    ) -> None:
        super().__init__(nodes, options, environment)
        self._template = template

    @classmethod
    def choose(cls, options: SiteOptions, environment: Mapping[str, str]) -> Launcher | None:
        if not options.hosts or options.exec_template is None:
            return None
        nodes = read_hosts(options.hosts, options.hosts_folder)
        words = split_arguments("--fabric-exec", options.exec_template)
        if not words or (len(nodes) > 1 and not any(_HOST in word for word in words)):
            raise InputError(
                f"--fabric-exec needs {_HOST} where each node's name goes, as in `kubectl exec -i {_HOST} --`"
            )
        if _HOST not in words[0] and not is_program(words[0], environment):
            raise InputError(f"--fabric-exec: `{words[0]}` is not a program on this machine")
        launcher = _SshExecLauncher if PurePath(words[0]).name == "ssh" else cls
        return launcher(nodes, options, environment, words)

    def commands(self, python: list[str], stop: StopRequest) -> dict[str, list[str]]:
        return {node: [*self.prefix(node), *python] for node in self.nodes}

    def prefix(self, node: str) -> list[str]:
        return [word.replace(_HOST, node) for word in self._template]


class _SshExecLauncher(SshLauncher, ExecLauncher):
    """A template that starts with ssh needs ssh's quoting, fan-out and environment, but keeps the user's arguments."""

    name = ExecLauncher.name

    def prefix(self, node: str) -> list[str]:
        return ExecLauncher.prefix(self, node)
