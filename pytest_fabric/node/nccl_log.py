"""Reads from one rank's NCCL log how it is connected to other nodes. Only `via` lines prove that a path is used."""

import re
from collections.abc import Collection
from typing import NamedTuple, TypedDict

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


class NetworkPath(TypedDict):
    """One way in which a rank reaches other nodes. The evidence stores these as `channels`."""

    transport: str
    nic: str | None
    gpudirect: bool


class _Connection(NamedTuple):
    ranks: frozenset[int]
    """Empty for CollNet, whose far end is a switch."""
    transport: str
    nic: str | None
    gpudirect: bool


class NcclLog:
    """Takes a log piece by piece. It must see the start: NICs are listed once, and later known only by index."""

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
        """The distinct ones. NCCL logs those between the ranks in `own_node` in the same words, so it takes them."""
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
