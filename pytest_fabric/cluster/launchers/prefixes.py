"""Reaching a host by putting arguments before the command: ssh's, or those of `--fabric-exec`."""

import math
import shlex
from collections.abc import Sequence
from pathlib import PurePath

HOST = "{host}"

# BatchMode does not reach the ssh that goes to a jump host. That one has no terminal, so it could only ask in a window.
SSH_VARIABLES = {"SSH_ASKPASS_REQUIRE": "never"}


def ssh_template(connect_timeout: float) -> list[str]:
    settings = {
        "BatchMode": "yes",
        # Meant for the user's own logins.
        "RemoteCommand": "none",
        "ClearAllForwardings": "yes",
        # The controller keeps the deadlines. These end an ssh whose controller was killed.
        "ConnectTimeout": math.ceil(connect_timeout) + 1,
        "ServerAliveInterval": 30,
    }
    return ["ssh", "-T", "-x", *(f"-o{name}={value}" for name, value in settings.items()), "--", HOST]


def is_ssh(template: Sequence[str]) -> bool:
    return PurePath(template[0]).name == "ssh"


def prefixed(template: Sequence[str], host: str, command: Sequence[str]) -> list[str]:
    prefix = [word.replace(HOST, host) for word in template]
    # ssh hands its arguments to the login shell as one string.
    return [*prefix, shlex.join(command)] if is_ssh(template) else [*prefix, *command]
