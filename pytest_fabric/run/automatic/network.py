"""Chooses the limits between nodes, from the ports of the best node."""

import math
from collections.abc import Sequence

from pytest_fabric.analysis.rated import Ports, compute_ports, pcie_rate
from pytest_fabric.checks.network import MNNVL_VARIABLE
from pytest_fabric.checks.units import BIT_RATE, PERCENTAGE
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.run.automatic.choice import Choice, Content
from pytest_fabric.run.automatic.gpus import RATED_SHARE, gpu_count
from pytest_fabric.text import counted

_LAYERS = {(1, 200): "network-200g", (1, 400): "network-400g", (1, 800): "network-800g", (2, 400): "network-800g"}
"""The layer for each number of ports that a GPU has, and their rate in Gb/s."""
_OVER_TCP = {"size": "32 MiB"}
"""At the usual 512 MiB, eight ranks that share 10 Gb/s would need minutes for each pair of nodes."""
_ON_CPU = {"size": "512 KiB"}
_FEWEST_NODES = 3
"""With two nodes there is one pair, and a slow node slows all of its flows."""


def best_ports(inventories: Sequence[Inventory]) -> Ports | None:
    found = filter(None, map(compute_ports, inventories))
    return max(found, key=lambda ports: ports.rate * ports.number, default=None)


def add_layer(choice: Choice, inventories: Sequence[Inventory]) -> bool:
    """Adds the network layer that the ports call for. Returns whether there is one."""
    ports = best_ports(inventories)
    if ports is None or ports.per_gpu < 1:
        return False
    per_gpu = int(ports.per_gpu)
    if not (layer := _LAYERS.get((per_gpu, round(ports.rate * 8 / 1e9)))):
        return False
    choice.extend(layer, f"each GPU has {counted(per_gpu, 'port')} of {BIT_RATE.format(ports.rate)}")
    if per_gpu > 1:
        choice.put("topology.nics.count", per_gpu * gpu_count(inventories))
    return True


def add_between_gpu_nodes(choice: Choice, inventories: Sequence[Inventory], nodes: int, *, may_use_layer: bool) -> None:
    rails: Content = {"between": "nodes"}
    ports = best_ports(inventories)
    if may_use_layer and add_layer(choice, inventories):
        _compare_pairs(choice, rails, nodes)
        return
    if ports:
        found = f"{counted(ports.number, 'port')} of {BIT_RATE.format(ports.rate)}"
        share = _share_of(ports, inventories)
        choice.put("bandwidth.rails", rails | {"floor": share})
        choice.reasons.append(f"{share} of the rated speed of a node's {found}")
        if may_use_layer:
            choice.limit_to_smoke(f"no network layer is for {found} and {counted(ports.gpus, 'GPU')}")
        choice.propose("topology.nics", {"count": ports.number, "rate": BIT_RATE.format(ports.rate)})
    else:
        rails |= _OVER_TCP
        _without_a_floor(
            choice, "no node has an active RDMA port, so nothing says how fast the network should be", nodes
        )
    if any(gpu.fabric and (gpu.fabric.cluster or "").strip("0-") for each in inventories for gpu in each.gpus):
        # Pairs inside one NVLink rack would otherwise be the peers of pairs that use the NICs.
        choice.put(f"env.{MNNVL_VARIABLE}", 0)
        choice.reasons.append(f"{MNNVL_VARIABLE}=0, so that traffic between nodes takes the network and not NVLink")
    _compare_pairs(choice, rails, nodes)


def _share_of(ports: Ports, inventories: Sequence[Inventory]) -> str:
    """Returns the floor for ports without a layer. It is lower if a GPU's PCIe link is slower than its ports."""
    pcie = max((pcie_rate(gpu) or math.inf for each in inventories for gpu in each.gpus), default=math.inf)
    reachable = min(1, pcie / max(ports.rate, ports.rate_per_gpu))
    return PERCENTAGE.format_as_limit(PERCENTAGE.parse(RATED_SHARE).value * reachable, is_floor=True)


def add_between_cpu_nodes(choice: Choice, nodes: int, interfaces: int) -> None:
    if interfaces > 2:  # The profile has two ranks, and each interface needs one.
        choice.content["ranks_per_node"] = interfaces
    _without_a_floor(choice, "nothing says how fast the network should be", nodes)
    _compare_pairs(choice, {"between": "nodes", **_ON_CPU}, nodes)


def _without_a_floor(choice: Choice, doubt: str, nodes: int) -> None:
    choice.limit_to_smoke(doubt)
    choice.lacks_network_floor = True
    if nodes < _FEWEST_NODES:
        choice.acceptance = None


def _compare_pairs(choice: Choice, entry: Content, nodes: int) -> None:
    is_enough = nodes >= _FEWEST_NODES
    peers = (
        "nodes, rails and pairs" if is_enough else "rails and directions (two nodes are too few to show a slow node)"
    )
    choice.compare("bandwidth", "nodes", entry, peers, has_enough_peers=is_enough)
