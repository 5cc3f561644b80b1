"""What ssh, srun, kubectl and docker print when they fail to start an agent.

They report only through text. This module turns that text into a failure kind, and no later code reads the wording.
"""

import re
from typing import NamedTuple

from pytest_fabric.node.protocol import NoAgentKind
from pytest_fabric.node.step_log import plain
from pytest_fabric.text import printable


class Refusal(NamedTuple):
    kind: NoAgentKind
    retries: float
    """How many more attempts are worth making, within the connect timeout."""


_UNTIL_THE_TIMEOUT = float("inf")
_COMMAND_NOT_FOUND = 127
"""A shell, `env` and `docker exec` all use this status. 126 is left out, since it can mean a broken node."""

# The first pattern that matches decides. A node is blamed only for the kind `lost`, and only if other nodes work.
_REFUSALS = {
    r"(?m)Host key verification failed|You must be logged in|Unauthorized\)?\s*$": Refusal("launcher_login", 0),
    r"Error from server \(Forbidden\)|is forbidden: User": Refusal("launcher_rights", 0),
    r"srun: .*(Address already in use|all ports in range)": Refusal("launcher_ports", 0),
    r"executable file not found|execve\(\): |exec of \".*\" failed|exec: \".*\": stat ": Refusal("python", 0),
    # The host is absent or refuses the key. Repeating a failed login could get the user locked out.
    r"Permission denied \(|ssh: (connect to host|Could not resolve)|open failed: |\(NotFound\)": Refusal("lost", 0),
    # The API server cannot reach this one node's kubelet.
    r"error dialing backend|:10250: ": Refusal("lost", 2),
    # The first line is about a jump host. ssh calls the host behind it UNKNOWN.
    r"Connection (closed|reset) by (?!UNKNOWN)\S+ port[\s\S]*by UNKNOWN": Refusal("launcher_busy", _UNTIL_THE_TIMEOUT),
    r"_exchange_identification|Connection (closed|reset) by \S+ port": Refusal("lost", _UNTIL_THE_TIMEOUT),
    (
        r"\((TooManyRequests|ServiceUnavailable|ServerTimeout|Timeout)\)|(?i:too many requests)|etcdserver: "
        r"|Unable to connect to the server|The connection to the server .* was refused"
        r"|Unable to contact slurm controller|Unable to confirm allocation.*Socket timed out"
    ): Refusal("launcher_busy", _UNTIL_THE_TIMEOUT),
}
_UNKNOWN = Refusal("lost", 2)

# The launchers print these lines after the one that names the cause.
_EPILOGUE = re.compile(
    r"srun: error: .*: (Exited with exit code|Terminated|Killed)|srun: (Job step aborted|Terminating |Force Terminated)"
    r'|srun: error: Timed out waiting for job step|\*\*\* STEP .* CANCELLED|Try "srun --help"'
    r"|srun: launch/slurm: _step_signal: Terminating |srun: error: Application launch failed"
    r"|Failed to invoke spank plugin stack|spank: required plugin|pyxis: couldn't start container"
    r"|pyxis: if the image has an unusual entrypoint"
    r"|^command terminated with exit code|^See '.*(-h|--help)'"
    r"|^Connection closed by UNKNOWN|^kex_exchange_identification: Connection closed|^stdio forwarding failed"
)
_LONGEST_REASON = 300


def refusal_in(output: str, status: int | None) -> Refusal:
    if status == _COMMAND_NOT_FOUND:
        return Refusal("python", 0)
    return next((refusal for pattern, refusal in _REFUSALS.items() if re.search(pattern, output)), _UNKNOWN)


def reason_in(output: str) -> str:
    """Return the line of a launcher's output that names the cause, as plain text."""
    lines = [line.strip() for line in plain(output).splitlines() if line.strip()]
    line = next((line for line in reversed(lines) if not _EPILOGUE.search(line)), "".join(lines[-1:]))
    return printable(line)[:_LONGEST_REASON]
