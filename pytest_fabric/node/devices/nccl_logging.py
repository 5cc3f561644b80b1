"""NCCL's log: sending it to a file, and reading it.

The worker reads its own log to learn which network paths NCCL used. The agent reads the warnings in it after a worker
has hung or died, so this module must not import torch.
"""

import os
import re
import socket
import weakref
from collections import ChainMap
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, TypedDict

from ..scratch import scratch_file
from ..settings import nccl_conf_files

AGENTS_FILE = "PYTEST_FABRIC_NCCL_LOG_FD"
"""In a worker, this variable holds the descriptor of a file for the log that the agent keeps open too."""

_WARNING = re.compile(rb"NCCL WARN ([^\r\n]*)")
_SEARCHED_BYTES = 4 << 20
_MOST_WARNINGS = 3
_LONGEST_WARNING = 400

_ENDS = r"(?P<source>\d+)\[\w+\] -> (?P<destination>\d+)\[\w+\]"
# After the device's index may come, in brackets, the rank that sends on this one's behalf.
_PATH = r"(?P<transport>.+?)/(?P<index>\d+)(?:\(\d+\))?(?P<gpudirect>/GDRDMA)?"
_NET = re.compile(rf"{_ENDS} \[(?:send|receive)\] via NET/{_PATH}")
_COLLNET = re.compile(rf" via COLLNET/{_PATH}")
_MNNVL = re.compile(rf"{_ENDS} via P2P/MNNVL")

_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_TABLE = re.compile(r"NET/(IB|Socket) : Using( \[.*)")
_TABLE_ENTRIES = {
    "IB": re.compile(r" \[(\d+)\](?:([^\s:={]+:\d+)|=\{(.*?)\})"),
    # The name, which may be an alias such as `eth0:1`, ends where an IPv4 or IPv6 address starts.
    "Socket": re.compile(r" \[(\d+)\]([^\s:]+(?::\w+(?=:\d+\.))?)()"),
}
_MERGED_PART = re.compile(r"\] ([^\s:]+):")
# From NCCL 2.24 on, merged devices are named only here, and only under the subsystem NET.
_MERGED = re.compile(r"NET/IB : Made virtual device \[(\d+)\] name=(\S+\+\S+)")
# Plugins that are built on the verbs transport print its table, under a network name of their own.
_VERBS_NETWORK = re.compile(r"IB|RDMA Plugin")


class NcclLogFile:
    """Makes NCCL log to a file. Create it before NCCL's first use, since NCCL reads its settings only once."""

    def __init__(self) -> None:
        settings = _effective_settings()
        if settings.get("NCCL_DEBUG", "").upper() != "TRACE":
            os.environ["NCCL_DEBUG"] = "INFO"
        if "NCCL_DEBUG_SUBSYS" in settings:
            os.environ["NCCL_DEBUG_SUBSYS"] = _with_init(settings["NCCL_DEBUG_SUBSYS"])
        self._file, path = _users_file() or _nameless_file()
        weakref.finalize(self, self._file.close)
        os.environ["NCCL_DEBUG_FILE"] = path.replace("%", "%%")

    def read(self) -> str:
        """Return what is new since the last call. NCCL writes each line out at once."""
        return self._file.read().decode(errors="replace")


def last_warnings(pid: int, agents_file: int) -> list[str]:
    """Return the last distinct WARN lines of the worker with that process id, oldest first. The agent calls this."""
    end = _end_of(agents_file)
    if not end and (path := _users_path(pid)):
        with suppress(OSError), path.open("rb") as file:
            end = _end_of(file.fileno())
    lines = (line.decode(errors="replace").strip()[:_LONGEST_WARNING] for line in reversed(_WARNING.findall(end)))
    return list(dict.fromkeys(lines))[:_MOST_WARNINGS][::-1]


def _end_of(fd: int) -> bytes:
    return os.pread(fd, _SEARCHED_BYTES, max(0, os.fstat(fd).st_size - _SEARCHED_BYTES))


def _effective_settings() -> Mapping[str, str]:
    """Return the settings as NCCL sees them: from the environment, or else from its config files."""
    return ChainMap(os.environ, *nccl_conf_files().values())


def _with_init(subsystems: str) -> str:
    """Add INIT, under which NCCL logs its connections, to a value of NCCL_DEBUG_SUBSYS."""
    names = [name for name in subsystems.removeprefix("^").upper().split(",") if name]
    if not subsystems.startswith("^"):
        return subsystems if {"INIT", "ALL"}.intersection(names) else ",".join([*names, "INIT"])
    if "ALL" in names:
        return "INIT"
    left_out = [name for name in names if name != "INIT"]
    return f"^{','.join(left_out)}" if left_out else "ALL"


def _users_file() -> tuple[IO[bytes], str] | None:
    with suppress(OSError):
        if path := _users_path(os.getpid()):
            return path.open("w+b", buffering=0), str(path)
    return None


def _users_path(pid: int) -> Path | None:
    """Return where NCCL_DEBUG_FILE puts that process's log, or None if it is unset or names a pipe or a device."""
    pattern = _effective_settings().get("NCCL_DEBUG_FILE")
    if not pattern or pattern.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return None
    # Ranks that shared a file would write over each other's lines.
    own = pattern + "".join(f".{field}" for field in ("%h", "%p") if field not in re.findall("%.", pattern))
    with suppress(OSError):
        named = Path(_expanded(pattern, pid))
        if named.is_file() or not named.exists():
            return Path(_expanded(own, pid)).absolute()
    return None


def _expanded(pattern: str, pid: int) -> str:
    fields = {"%%": "%", "%h": socket.gethostname().partition(".")[0], "%p": str(pid)}
    return re.sub("%.", lambda field: fields.get(field[0], field[0]), pattern)


def _nameless_file() -> tuple[IO[bytes], str]:
    inherited = os.environ.get(AGENTS_FILE)
    file = os.fdopen(os.dup(int(inherited)), "rb", buffering=0) if inherited else scratch_file()
    return file, f"/proc/self/fd/{file.fileno()}"


class NetworkPath(TypedDict):
    """One way in which a rank reaches other nodes. The evidence stores these as `channels`."""

    transport: str
    nic: str | None
    gpudirect: bool


class _Connection(NamedTuple):
    ranks: frozenset[int]
    """The ranks at both ends. The set is empty for CollNet, whose far end is a switch."""
    transport: str
    nic: str | None
    gpudirect: bool


class NcclLog:
    """Reads from one rank's log how it is connected to other nodes. Only `via` lines prove that a path is used.

    The log is fed in pieces, from its start: NCCL lists the NICs once, and later names them only by index.
    """

    def __init__(self) -> None:
        self._unfinished_line = ""
        self._network: str | None = None
        self._nics: dict[tuple[str, str], str] = {}
        self._connections: set[_Connection] = set()

    def feed(self, text: str) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in lines:
            if " via " in line:
                self._read_connection(line)
            else:
                self._read_names(line.rstrip())

    def forget_connections(self) -> None:
        self._connections.clear()

    def channels(self, own_node: Collection[int] = ()) -> list[NetworkPath]:
        """Return the distinct paths. Those among the ranks in `own_node` are logged alike, and are left out."""
        paths = {each[1:] for each in self._connections if not (each.ranks and each.ranks.issubset(own_node))}
        return [NetworkPath(transport=name, nic=nic, gpudirect=direct) for name, nic, direct in sorted(paths, key=str)]

    def _read_connection(self, line: str) -> None:
        if found := _MNNVL.search(line):
            self._connections.add(_Connection(_ranks(found), "MNNVL", None, gpudirect=True))
        elif found := _NET.search(line):
            self._add(found, _ranks(found), found["transport"])
        elif found := _COLLNET.search(line):
            # CollNet has its own name, such as SHARP, and the devices of the network under it.
            self._add(found, frozenset(), self._network or found["transport"])

    def _add(self, path: re.Match[str], ranks: frozenset[int], network: str) -> None:
        table = "IB" if _VERBS_NETWORK.search(network) else network
        nic = self._nics.get((table, path["index"]), f"{network}/{path['index']}")
        self._connections.add(_Connection(ranks, path["transport"], nic, bool(path["gpudirect"])))

    def _read_names(self, line: str) -> None:
        if found := _NETWORK.search(line):
            self._network = found[1]
        elif found := _MERGED.search(line):
            self._nics["IB", found[1]] = found[2]
        elif found := _TABLE.search(line):
            for index, name, parts in _TABLE_ENTRIES[found[1]].findall(found[2]):
                self._nics[found[1], index] = name or "+".join(_MERGED_PART.findall(parts))


def _ranks(ends: re.Match[str]) -> frozenset[int]:
    return frozenset({int(ends["source"]), int(ends["destination"])})
