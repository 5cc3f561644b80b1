"""The launcher that tests this machine alone."""

import os
import socket
import sys
from collections.abc import Mapping

from pytest_fabric.cluster.launchers.base import Launch, Launcher, SiteOptions, is_program
from pytest_fabric.cluster.launchers.shipping import python_command
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError


class LocalLauncher(Launcher):
    """Starts the agent as a child of the controller."""

    name = "local"

    def __init__(self, nodes: list[str], options: SiteOptions, environment: Mapping[str, str]) -> None:
        if options.python and not is_program(options.python, environment):
            raise InputError(f"--fabric-python: `{options.python}` is not a program on this machine")
        super().__init__(nodes, options, environment)

    @classmethod
    def choose(cls, options: SiteOptions, environment: Mapping[str, str]) -> Launcher | None:
        return cls([local_node_name()], options, environment)

    def launches(self, env: Mapping[str, str], serve_order: bytes, stop: StopRequest) -> list[Launch]:
        return [self._launch(node, env, serve_order) for node in self.nodes]

    def _launch(self, node: str, env: Mapping[str, str], serve_order: bytes) -> Launch:
        variables = self.default_variables() | self._variables(node, env)
        return Launch(node, python_command(self._python or sys.executable), variables, [serve_order])

    def _variables(self, node: str, env: Mapping[str, str]) -> dict[str, str]:
        return {**os.environ, **env}


def local_node_name() -> str:
    first_label = socket.gethostname().split(".")[0]
    return first_label if first_label and not first_label.isdigit() else socket.gethostname() or "localhost"
