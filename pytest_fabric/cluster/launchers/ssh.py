"""The launcher for `--fabric-hosts`."""

import math
import shlex
from collections.abc import Mapping

from pytest_fabric.cluster.launchers.base import Launcher, RemoteLauncher, SiteOptions, is_program
from pytest_fabric.cluster.launchers.hosts import read_hosts
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError


class SshLauncher(RemoteLauncher):
    """Runs one ssh for each node, with the user's own ssh config."""

    name = "ssh"
    client: str | None = "ssh"
    fan_out = 8
    """By default, the sshd of a jump host starts to drop connections once ten have yet to log in."""

    @classmethod
    def choose(cls, options: SiteOptions, environment: Mapping[str, str]) -> Launcher | None:
        if not options.hosts:
            return None
        nodes = read_hosts(options.hosts, options.hosts_folder)
        if not is_program("ssh", environment):
            raise InputError("--fabric-hosts needs ssh, which is not on PATH. Install it, or use --fabric-exec.")
        return cls(nodes, options, environment)

    def client_environment(self) -> dict[str, str]:
        # BatchMode does not reach the ssh that goes to a jump host, which could otherwise open a password window.
        return super().client_environment() | {"SSH_ASKPASS_REQUIRE": "never"}

    def commands(self, python: list[str], stop: StopRequest) -> dict[str, list[str]]:
        # ssh hands its arguments to the login shell as one string.
        return {node: [*self.prefix(node), shlex.join(python)] for node in self.nodes}

    def prefix(self, node: str) -> list[str]:
        settings = {
            "BatchMode": "yes",
            # The user's config may set these two for interactive logins.
            "RemoteCommand": "none",
            "ClearAllForwardings": "yes",
            # The controller keeps the deadlines. These two end an ssh whose controller was killed.
            "ConnectTimeout": math.ceil(self.connect_timeout) + 1,
            "ServerAliveInterval": 30,
        }
        return ["ssh", "-T", "-x", *(f"-o{name}={value}" for name, value in settings.items()), "--", node]
