"""Slurm's topology.conf, which is also the form in which scontrol lists a topology."""

import re
from collections.abc import Iterator, Mapping

from pytest_fabric.cluster.launchers.hosts import excerpt
from pytest_fabric.cluster.launchers.listings import located, numbered_lines
from pytest_fabric.cluster.launchers.switches.tree import Switch, SwitchMap, names_in
from pytest_fabric.errors import InputError

# Spaces may stand around `=`. If the next key follows them, the value is empty.
_SETTING = re.compile(r'\s*(\w+)\s*=(?:\s+(?!\w+\s*=))?("[^"]*"|\S*)')
_KEYS_OF_AN_EMPTY_SWITCH = {"switchname", "linkspeed", "level"}
_IGNORED_LINES = {"blocksizes", "aggregatedblock"}


def parse(text: str, source: str) -> SwitchMap:
    found = SwitchMap(source)
    for number, line in _joined_lines(text):
        with located(f"{source}:{number}"):
            settings = _settings(line)
            if next(iter(settings)) in _IGNORED_LINES:
                continue
            name, children = _name(settings), names_in(settings.get("switches"))
            # scontrol also lists, for an upper switch, every node below it.
            nodes = [] if children and "level" in settings else names_in(settings.get("nodes"))
            found.add(name, Switch(number, nodes, children))
    return found


def written(switch_map: SwitchMap) -> str:
    """Return the map as a topology.conf."""
    lines = (
        f"SwitchName={name} {'Switches' if each.children else 'Nodes'}={','.join(each.children or each.nodes)}\n"
        for name, each in switch_map.switches.items()
    )
    return "".join(lines)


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
