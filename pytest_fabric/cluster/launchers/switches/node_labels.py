"""Switches from the labels of Kubernetes nodes, in the output of `kubectl get nodes -o json`."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytest_fabric.cluster.launchers.hosts import NAME, excerpt
from pytest_fabric.cluster.launchers.listings import located
from pytest_fabric.cluster.launchers.switches.tree import Paths, Switch, SwitchMap, short_name
from pytest_fabric.errors import InputError
from pytest_fabric.text import listing

COMMAND = "kubectl get nodes -o json"
MAX_MIB = 128
"""kubectl prints some 10 to 30 KiB for each node."""
MAX_LABELS = 8
_UNLABELLED = "(unlabelled)"

LABEL_KEY = re.compile(r"(?:[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?/)?[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)
LABEL_VALUE = re.compile(r"(?:[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?)?", re.ASCII)

# Kubernetes has no standard label for a switch. Labels of NVLink domains and of single machines name none.
PROVIDERS_LABELS = [
    [f"fabric.topograph.run/tier-{tier}" for tier in range(MAX_LABELS)],
    [f"network.topology.nvidia.com/{tier}" for tier in ("leaf", "spine", "core")],
    [f"topology.k8s.aws/network-node-layer-{layer}" for layer in (3, 2, 1)],
    [f"cloud.google.com/gce-topology-{tier}" for tier in ("subblock", "block")],
    [f"oci.oraclecloud.com/rdma.{tier}_id" for tier in ("local_block", "network_block", "hpc_island")],
    [f"ib.coreweave.cloud/{tier}" for tier in ("leafgroup", "superpod", "fabric")],
    [f"backend.coreweave.cloud/{tier}" for tier in ("leafgroup", "superpod", "fabric")],
    [f"topology.nebius.com/{tier}" for tier in ("tier-1", "tier-2", "gpu-cluster-id")],
]
"""Each provider's keys, nearest switch first."""


class _Node(NamedTuple):
    name: str
    labels: dict[str, str]
    addresses: list[str]


def read_label_keys(option: str, text: str) -> list[str]:
    keys = [key.strip() for key in text.split(",")]
    if not all(map(LABEL_KEY.fullmatch, keys)) or not len(set(keys)) == len(keys) <= MAX_LABELS:
        raise InputError(
            f"{option} takes up to {MAX_LABELS} different label keys, nearest switch first, "
            f"as in `example.com/leaf,example.com/spine`, not {excerpt(text)}"
        )
    return keys


def parse(text: str, source: str, keys: Sequence[str]) -> SwitchMap:
    """Return the map that these labels give, or by default those of the provider that has labelled most nodes."""
    nodes = _nodes(text, source)
    if unused := [key for key in keys if not any(node.labels.get(key) for node in nodes)]:
        raise InputError(f"no node in {source} has the label `{unused[0]}`.{_likely_keys(nodes)}")
    keys = keys or max(PROVIDERS_LABELS, key=lambda each: len(_paths(nodes, each)))
    if not (paths := _paths(nodes, keys)):
        raise InputError(
            f"no node in {source} has a known provider's switch labels. Name yours with --fabric-switch-labels, "
            f"or --switch-labels for `manifest`.{_likely_keys(nodes)}"
        )
    with located(source):
        return _tree(paths, SwitchMap(source, is_of_kubernetes_nodes=True, aliases=_aliases(nodes)))


def _nodes(text: str, source: str) -> list[_Node]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{source}:{error.lineno}: not valid JSON ({error.msg}). Save `{COMMAND}` again.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{source} is not the output of `{COMMAND}`") from None
    try:
        items = document.get("items", [document])
        nodes = [_node(item) for item in items]
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"{source} is not the output of `{COMMAND}`") from None
    if not nodes:
        raise InputError(f"{source} lists no nodes. Save the output of `{COMMAND}`.")
    return nodes


def _node(item: Any) -> _Node:
    name, labels = item["metadata"]["name"], item["metadata"].get("labels") or {}
    addresses = [each["address"].strip() for each in (item.get("status") or {}).get("addresses") or ()]
    if item.get("kind", "Node") != "Node":
        raise TypeError("it is not a node")
    if not (NAME.fullmatch(name) and all(map(LABEL_VALUE.fullmatch, labels.values()))):
        raise TypeError("Kubernetes allows no such name or label")
    return _Node(name, labels, addresses)


def _paths(nodes: Sequence[_Node], keys: Sequence[str]) -> Paths:
    """Return each node's label values from the root down. A node without the nearest label in use is left out."""
    used = [key for key in reversed(keys) if any(node.labels.get(key) for node in nodes)]
    placed = [node for node in nodes if used and node.labels.get(used[-1])]
    return {node.name: tuple(node.labels.get(key) or _UNLABELLED for key in used) for node in placed}


def _tree(paths: Paths, found: SwitchMap) -> SwitchMap:
    """Add the switches. A value that is used in several places, such as leaf `1` of each spine, gets its full path."""
    nodes: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for node, path in paths.items():
        nodes[path].append(node)
    places = dict.fromkeys(path[:depth] for path in nodes for depth in range(1, len(path) + 1))
    uses = Counter(place[-1] for place in places)
    names = {place: place[-1] if uses[place[-1]] == 1 else "/".join(place) for place in places}
    children: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for place, name in names.items():
        children[place[:-1]].append(name)
    for place, name in names.items():
        found.add(name, Switch(1, nodes[place], children[place]))
    return found


def _aliases(nodes: Sequence[_Node]) -> dict[str, str]:
    """Return the addresses and short names that stand for exactly one node."""
    owners: dict[str, set[str]] = defaultdict(set)
    for node in nodes:
        for alias in (short_name(node.name), *node.addresses):
            owners[alias].add(node.name)
    return {alias: next(iter(names)) for alias, names in owners.items() if len(names) == 1}


def _likely_keys(nodes: Sequence[_Node]) -> str:
    """Return a sentence that lists the labels that divide the nodes into groups, as a switch's label would."""
    values: dict[str, set[str]] = defaultdict(set)
    for node in nodes:
        for key, value in node.labels.items():
            values[key].add(value)
    keys = [excerpt(key) for key in sorted(values) if 1 < len(values[key]) < len(nodes)]
    return f" These labels divide the nodes into groups: {listing(keys)}." if keys else ""
