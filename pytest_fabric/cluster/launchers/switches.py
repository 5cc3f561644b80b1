"""Reads which switches each node is connected to, from Slurm's topology.conf or from the running Slurm."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from pytest_fabric.cluster.launchers import Site, slurm
from pytest_fabric.cluster.launchers.hosts import excerpt, expand
from pytest_fabric.cluster.launchers.listings import located, numbered_lines, read_listing
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError

MAX_NAMES = 1_000_000

# Spaces may stand around `=`. If the next key follows them, the value is empty.
_SETTING = re.compile(r'\s*(\w+)\s*=(?:\s+(?!\w+\s*=))?("[^"]*"|\S*)')
_KEYS_OF_AN_EMPTY_SWITCH = {"switchname", "linkspeed", "level"}
_IGNORED_LINES = {"blocksizes", "aggregatedblock"}


@dataclass(frozen=True)
class _Switch:
    line: int
    nodes: list[str]
    children: list[str]


def read_switches(path: Path, nodes: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return each node's switches, from root to leaf. Nodes that the file does not name are left out."""
    return _switches_in(read_listing(path), str(path), nodes)


def discover_switches(
    site: Site, environment: Mapping[str, str], on_problem: Callable[[str], None] | None = None
) -> dict[str, tuple[str, ...]]:
    """Ask Slurm for each node's switches.

    The result is empty outside Slurm. It is also empty if Slurm has no usable map, and `on_problem` is then told why.
    """
    if not slurm.in_allocation(environment):
        return {}
    try:
        return _switches_in(slurm.job_topology(environment, StopRequest()), "scontrol's topology", site.nodes)
    except InputError as error:
        if on_problem:
            on_problem(str(error).rstrip("."))
        return {}


def _switches_in(text: str, source: str, nodes: Sequence[str]) -> dict[str, tuple[str, ...]]:
    switches = _parse(text, source)
    if not (leaves := _leaves(switches, nodes)):
        named = next((switch.nodes[0] for switch in switches.values() if switch.nodes), None)
        example = f"It has names such as {excerpt(named)}" if named else "It lists no nodes"
        raise InputError(f"{source} names none of this run's nodes, such as `{', '.join(nodes[:1])}`. {example}.")
    return _paths(switches, leaves, source)


def _parse(text: str, source: str) -> dict[str, _Switch]:
    switches: dict[str, _Switch] = {}
    names = 0
    for number, line in _joined_lines(text):
        with located(f"{source}:{number}"):
            settings = _settings(line)
            if next(iter(settings)) in _IGNORED_LINES:
                continue
            name = _name(settings)
            if name in switches:
                raise InputError(f"{excerpt(name)} was already defined on line {switches[name].line}")
            children = _names(settings.get("switches"))
            # scontrol also lists, for an upper switch, every node below it.
            nodes = [] if children and "level" in settings else _names(settings.get("nodes"))
            if nodes and children:
                raise InputError(f"{excerpt(name)} has both Nodes and Switches")
            if (names := names + len(nodes) + len(children)) > MAX_NAMES:
                raise InputError(f"there are more than the limit of {MAX_NAMES:,} names")
            switches[name] = _Switch(number, nodes, children)
    return switches


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. A backslash at the end of a line joins it to the next."""
    first, parts = 0, []
    for number, line in numbered_lines(text):
        first = first or number
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield first, "".join(parts)
            first, parts = 0, []
    if "".join(parts):
        yield first, "".join(parts)


def _settings(line: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    position, line = 0, line.rstrip()
    while position < len(line):
        if not (match := _SETTING.match(line, position)):
            raise InputError(f"expected KEY=VALUE, as in `SwitchName=s1 Nodes=n[1-4]`, at {excerpt(line[position:])}")
        if match[1].lower() in settings:
            raise InputError(f"{match[1]} is given twice")
        settings[match[1].lower()], position = match[2].strip('"'), match.end()
    return settings


def _name(settings: Mapping[str, str]) -> str:
    if not (name := settings.get("switchname") or settings.get("blockname")):
        raise InputError("the line has no SwitchName or BlockName")
    # A switch may be empty, but a misspelt `Nodes` must not make it so.
    unknown = sorted(settings.keys() - _KEYS_OF_AN_EMPTY_SWITCH)
    if "switchname" in settings and unknown and not settings.keys() & {"nodes", "switches"}:
        raise InputError(f"{excerpt(name)} has neither Nodes nor Switches, but the unknown key {excerpt(unknown[0])}")
    return name


def _names(text: str | None) -> list[str]:
    return expand(text.rstrip(","), MAX_NAMES) if text and text != "(null)" else []


def _check_tree(switches: Mapping[str, _Switch], source: str) -> None:
    for switch in switches.values():
        for child in switch.children:
            if child not in switches:
                raise InputError(f"{source}:{switch.line}: the switch {excerpt(child)} is not defined")
    try:
        TopologicalSorter({name: switch.children for name, switch in switches.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        line = switches[cycle[0]].line
        raise InputError(f"{source}:{line}: the switches form a cycle: {excerpt(' > '.join(cycle))}") from None


def _leaves(switches: Mapping[str, _Switch], nodes: Sequence[str]) -> dict[str, str]:
    """Return each node's leaf switch. If a node has one for each rail, the first that is listed is used."""
    listed = {node: name for name, switch in reversed(list(switches.items())) for node in switch.nodes}
    leaves = {}
    for node in nodes:
        short_name = node.partition(".")[0]
        if leaf := listed.get(node) or (None if short_name.isdigit() else listed.get(short_name)):
            leaves[node] = leaf
    return leaves


def _paths(switches: Mapping[str, _Switch], leaves: Mapping[str, str], source: str) -> dict[str, tuple[str, ...]]:
    """Return each node's switches from root to leaf. Of a switch's parents, the first that is listed is used."""
    _check_tree(switches, source)
    parents = {child: name for name, switch in reversed(list(switches.items())) for child in switch.children}
    paths = {}
    for node, leaf in leaves.items():
        upward = [leaf]
        while upward[-1] in parents:
            upward.append(parents[upward[-1]])
        paths[node] = tuple(reversed(upward))
    return paths
