"""Finds which switches each node is connected to: from a file, from scontrol, or from each node's Slurm variables.

`topology_conf`, `topology_yaml` and `node_labels` each read one kind of file into a `tree.SwitchMap`.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_fabric.cluster.launchers import Site, slurm
from pytest_fabric.cluster.launchers.listings import MAX_MIB, read_listing
from pytest_fabric.cluster.launchers.switches import node_labels, topology_conf, topology_yaml
from pytest_fabric.cluster.launchers.switches.tree import Paths, SwitchMap
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.errors import InputError

__all__ = ["Paths", "SwitchMap", "discover_switches", "load_switches", "read_switches"]


def load_switches(path: Path, labels: Sequence[str] = ()) -> SwitchMap:
    """Read a file of any of the three kinds. `labels` are the node labels that name switches, nearest first."""
    text = read_listing(path, node_labels.MAX_MIB)
    start = _first_word(text)
    if start.startswith("{"):
        return node_labels.parse(text, str(path), labels)
    if start in ("apiVersion:", "NAME"):
        raise InputError(f"{path} is kubectl's YAML or table. Save the nodes with `{node_labels.COMMAND}`.")
    if labels:
        raise InputError(f"{path} has no node labels to name switches by. They come from `{node_labels.COMMAND}`.")
    is_yaml = start.startswith(("-", "[", "%YAML"))
    if len(text) > (most := topology_yaml.MAX_MIB if is_yaml else MAX_MIB) << 20:
        raise InputError(f"{path} is larger than the limit of {most} MiB")
    return topology_yaml.parse(text, path) if is_yaml else topology_conf.parse(text, str(path))


def _first_word(text: str) -> str:
    lines = (line.split() for line in text[: 1 << 20].splitlines())
    return next((words[0] for words in lines if words and not words[0].startswith("#")), "")


def read_switches(path: Path, nodes: Sequence[str]) -> Paths:
    """Return each node's switches, from root to leaf. Nodes that the file does not name are left out."""
    return load_switches(path).paths(nodes)


def discover_switches(
    site: Site, environment: Mapping[str, str], on_problem: Callable[[str], None] | None = None
) -> Paths:
    """Ask Slurm for each node's switches.

    The result is empty outside Slurm. It is also empty if Slurm has no usable map, and `on_problem` is then told why.
    """
    if not slurm.in_allocation(environment):
        return {}
    try:
        listed = slurm.job_topology(environment, StopRequest())
        return topology_conf.parse(listed, "scontrol's topology").paths(site.nodes)
    except InputError as error:
        if on_problem:
            on_problem(str(error).rstrip("."))
        return {}
