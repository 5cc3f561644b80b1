"""Slurm's topology.yaml, which lists several named topologies."""

from pathlib import Path

from pytest_fabric.checks.document import Tree, read_document
from pytest_fabric.cluster.launchers.hosts import excerpt
from pytest_fabric.cluster.launchers.listings import located
from pytest_fabric.cluster.launchers.switches.tree import Switch, SwitchMap, names_in
from pytest_fabric.errors import InputError
from pytest_fabric.text import listing

MAX_MIB = 1

_KINDS = {"tree": ("switches", "switch"), "block": ("blocks", "block")}
"""For each kind of topology that groups nodes, the key of its list and the key that names an entry."""


def parse(text: str, path: Path) -> SwitchMap:
    document = read_document(path, "\n".join(line.rstrip() for line in text.splitlines()))
    topology = _topology_to_use(_mappings(document, "topologies, each starting with `- topology: NAME`"), path)
    kind = next(kind for kind in _KINDS if _child(topology, kind))
    list_key, name_key = _KINDS[kind]
    entries = _child(_child(topology, kind), list_key) or topology
    found = SwitchMap(str(path))
    for entry in _mappings(entries, f"{list_key} under `{kind}: {list_key}:`"):
        with located(str(entry.place)):
            if not (name := _text(entry, name_key)):
                raise InputError(f"the entry has no `{name_key}` to name it")
            nodes, children = names_in(_text(entry, "nodes")), names_in(_text(entry, "children"))
            # A switch may be empty, but a misspelt `nodes` must not make it so.
            unknown = sorted(entry.plain().keys() - {name_key, "nodes", "children"})
            if unknown and not (nodes or children):
                raise InputError(f"{excerpt(name)} has no nodes or children, but the unknown key {excerpt(unknown[0])}")
            found.add(name, Switch(entry.place.line, nodes, children))
    return found


def _topology_to_use(topologies: list[Tree], path: Path) -> Tree:
    """Return the cluster's default if it is a tree or blocks, and otherwise the only topology that is."""
    usable = [each for each in topologies if any(_child(each, kind) for kind in _KINDS)]
    defaults = [each for each in topologies if _text(each, "cluster_default").lower() in ("true", "yes", "on")]
    if defaults and defaults[0] in usable:
        return defaults[0]
    if len(usable) == 1:
        return usable[0]
    if not usable:
        raise InputError(f"{path} has no `tree` or `block` topology, so it names no switches")
    names = listing([excerpt(_text(each, "topology")) for each in usable], " and ")
    raise InputError(f"{path}: any of {names} could apply. In a copy, give only one `cluster_default: true`.")


def _mappings(tree: Tree, what: str) -> list[Tree]:
    if not (isinstance(tree.content, list) and all(isinstance(each.content, dict) for each in tree.content)):
        raise InputError(f"{tree.place}: expected a list of {what}")
    return tree.content


def _child(tree: Tree | None, key: str) -> Tree | None:
    return tree.content.get(key) if tree and isinstance(tree.content, dict) else None


def _text(tree: Tree, key: str) -> str:
    """Return a key's text, or its list of texts joined by commas. An absent key gives an empty string."""
    value = child.plain() if (child := _child(tree, key)) else None
    items = value if isinstance(value, list) else [value or ""]
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"`{key}` must be text, such as `gpu[01-08]`")
    return ",".join(items)
