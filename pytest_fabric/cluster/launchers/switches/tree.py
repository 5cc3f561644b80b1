"""A switch map, whichever kind of file it came from, and how its names are matched to a run's nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from pytest_fabric.cluster.launchers.hosts import excerpt, expand
from pytest_fabric.errors import InputError

MAX_NAMES = 1_000_000

Paths = dict[str, tuple[str, ...]]
"""Each node's switches, from the root to the leaf."""


@dataclass(frozen=True)
class Switch:
    line: int
    nodes: list[str]
    children: list[str]


@dataclass
class SwitchMap:
    source: str
    """The file or command, for messages."""
    is_of_kubernetes_nodes: bool = False
    switches: dict[str, Switch] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """The listed node that each other name or address stands for."""
    _names: int = 0

    def add(self, name: str, switch: Switch) -> None:
        if name in self.switches:
            raise InputError(f"{excerpt(name)} was already defined on line {self.switches[name].line}")
        if switch.nodes and switch.children:
            raise InputError(f"{excerpt(name)} has both nodes and switches below it")
        self._names += len(switch.nodes) + len(switch.children)
        if self._names > MAX_NAMES:
            raise InputError(f"there are more than the limit of {MAX_NAMES:,} names")
        self.switches[name] = switch

    def paths(self, nodes: Sequence[str], kubernetes_nodes: Mapping[str, str] | None = None) -> Paths:
        """Return the switches of each node that the map names. A pod is looked up by its Kubernetes node.

        Where a node or a switch has several parents, the first that is listed is used.
        """
        names = {node: (kubernetes_nodes or {}).get(node, node) for node in nodes}
        if not (leaves := self._leaves(names)):
            raise self._names_none_of(next(iter(names.values()), ""))
        self.check_tree()
        parents = {child: name for name, switch in reversed(self.switches.items()) for child in switch.children}
        paths = {}
        for node, leaf in leaves.items():
            upward = [leaf]
            while upward[-1] in parents:
                upward.append(parents[upward[-1]])
            paths[node] = tuple(reversed(upward))
        return paths

    def _leaves(self, names: Mapping[str, str]) -> dict[str, str]:
        listed = {node: name for name, switch in reversed(self.switches.items()) for node in switch.nodes}
        listed = {alias: listed[node] for alias, node in self.aliases.items() if node in listed} | listed
        found = {
            node: listed.get(name) or listed.get(short_name(name)) or listed.get(node) for node, name in names.items()
        }
        return {node: leaf for node, leaf in found.items() if leaf}

    def _names_none_of(self, node: str) -> InputError:
        named = next((switch.nodes[0] for switch in self.switches.values() if switch.nodes), None)
        example = f"It has names such as {excerpt(named)}" if named else "It lists no nodes"
        if self.is_of_kubernetes_nodes:
            example += ". A pod is found by PYTEST_FABRIC_KUBERNETES_NODE, which it must set from `spec.nodeName`"
        return InputError(f"{self.source} names none of this run's nodes, such as `{node}`. {example}.")

    def check_tree(self) -> None:
        for switch in self.switches.values():
            for child in switch.children:
                if child not in self.switches:
                    raise InputError(f"{self.source}:{switch.line}: the switch {excerpt(child)} is not defined")
        try:
            TopologicalSorter({name: switch.children for name, switch in self.switches.items()}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            place = f"{self.source}:{self.switches[cycle[0]].line}"
            raise InputError(f"{place}: the switches form a cycle: {excerpt(' > '.join(cycle))}") from None


def short_name(name: str) -> str:
    """Return a host name without its domain. An IPv4 address stays whole."""
    first = name.partition(".")[0]
    return name if first.isdigit() else first


def names_in(text: str | None) -> list[str]:
    """Return the names in one of Slurm's lists, such as `gpu[01-08],login`."""
    return expand(text.rstrip(","), MAX_NAMES) if text and text != "(null)" else []
