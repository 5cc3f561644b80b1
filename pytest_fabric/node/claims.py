"""Keeps two runs from measuring the same devices at once, which would make a healthy node look slow.

A claim is a socket in Linux's abstract namespace. It needs no writable folder, holds against other users' runs too,
and ends with the agent, however that ends. Containers with separate network namespaces do not see each other's claims.
"""

import errno
import hashlib
import os
import socket
import struct
import time
from collections.abc import Iterable
from contextlib import suppress

from .protocol import Failure
from .settings import SYSFS_VARIABLE

_PATIENCE_SECONDS = 2
"""A claim is retried for this long, since the agent of a run that has just ended may still be exiting."""
_CREDENTIALS = struct.Struct("iII")


class DeviceClaims:
    def __init__(self) -> None:
        self._held: dict[str, list[socket.socket]] = {}

    def take(self, resources: Iterable[str], run: str) -> None:
        """Claim the resources for this run. Raise Failure if a run with another id holds one of them."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for resource in (each for each in resources if each not in self._held):
            # One run has several agents on a machine in a rehearsal, or when two host names lead to it.
            if (first_of_its_run := _bind(f"{resource} for {run}")) is None:
                continue
            while (claim := _bind(resource)) is None:
                if time.monotonic() > deadline:
                    first_of_its_run.close()
                    raise Failure("busy", f"another run of pytest-fabric is using it{_holder_of(resource)}")
                time.sleep(0.1)
            self._held[resource] = [first_of_its_run, claim]


def _address(resource: str) -> str:
    # A sysfs in another place describes another machine.
    name = os.fsencode(f"{os.environ.get(SYSFS_VARIABLE, '')} {resource}")
    return f"\0pytest-fabric-{hashlib.sha256(name).hexdigest()}"


def _bind(resource: str) -> socket.socket | None:
    """Return the claim, or None if another process has it. If a sandbox forbids the socket, the run goes on anyway."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(_address(resource))
        claim.listen()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            claim.close()
            return None
    return claim


def _holder_of(resource: str) -> str:
    """Name the process that holds a claim. The kernel tells whoever connects which process is listening."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(_address(resource))
        pid, uid, _ = _CREDENTIALS.unpack(
            connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        return f" (its agent is process {pid} of user {uid})"
    return ""
