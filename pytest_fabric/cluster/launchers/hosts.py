"""The nodes that `--fabric-hosts` names."""

import os
import re
from pathlib import Path

from pytest_fabric.cluster.launchers.listings import located, numbered_lines, read_listing
from pytest_fabric.cluster.launchers.ranges import excerpt, expand
from pytest_fabric.errors import InputError

MAX_HOSTS = 4096

# A name goes into commands, where it must not look like an option, and into test ids.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_MPI_SETTING = re.compile(r"(slots|max[-_]slots|count|cpu)=[0-9]+")
_MPICH_SLOTS = re.compile(r"([^:]+):[0-9]+")


def read_hosts(text: str, folder: Path) -> list[str]:
    """`text` is a list of names and ranges, or `@FILE`."""
    text = text.strip()
    path = None
    if text.startswith("@"):
        path = folder / os.path.expanduser(text[1:])  # noqa: PTH111 - Path's raises for an unknown user
        with located("--fabric-hosts"):
            text = read_listing(path)
    hosts: dict[str, str] = {}
    for number, line in numbered_lines(text):
        with located(f"{path}:{number}" if path else "--fabric-hosts"):
            for name in expand(_without_slots(line) if path else line, MAX_HOSTS):
                _add(name, hosts)
    if not hosts:
        raise InputError(f"{path or '--fabric-hosts'} names no host")
    return list(hosts.values())


def _without_slots(line: str) -> str:
    words = line.split()
    while len(words) > 1 and _MPI_SETTING.fullmatch(words[-1]):
        words.pop()
    names = " ".join(words)
    return match[1] if (match := _MPICH_SLOTS.fullmatch(names)) else names


def _add(name: str, hosts: dict[str, str]) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(f"{excerpt(name)} cannot be a node's name. {_advice(name)}")
    if name.lower() in hosts:
        raise InputError(f"{excerpt(name)} is named twice")
    if len(hosts) == MAX_HOSTS:
        raise InputError(f"there are more than the limit of {MAX_HOSTS:,} names")
    hosts[name.lower()] = name


def _advice(name: str) -> str:
    if len(name.split()) > 1:
        return "Separate names with commas or line breaks."
    if "@" in name or ":" in name:
        return "Give a user, a port or an IPv6 address in your ssh config, under a Host name."
    if "/" in name:
        return "For a file of hosts, write --fabric-hosts=@FILE."
    return "Use up to 253 letters, digits, `_`, `.` and `-`, and start with neither `.` nor `-`."
