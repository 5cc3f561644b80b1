"""Where the scheduler says that this node is."""

import os


def kubernetes_node() -> str | None:
    """A pod cannot see its node's name unless its manifest passes that in."""
    return _name_in("PYTEST_FABRIC_KUBERNETES_NODE")


def slurm_node() -> str | None:
    return _name_in("SLURMD_NODENAME")


def _name_in(variable: str) -> str | None:
    return os.environ.get(variable, "").strip().encode(errors="replace").decode()[:253] or None


def slurm_switches() -> list[str]:
    """Return the switches above this node from the root down, as slurmd gives them to each task."""
    levels = os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").count(".")
    address, node = os.environ.get("SLURM_TOPOLOGY_ADDR", ""), slurm_node()
    above = address.removesuffix(f".{node}") if address.endswith(f".{node}") else address.rpartition(".")[0]
    if not (levels and above.isprintable()):
        return []
    names = above.split(".")
    # Dots inside the switches' names hide where each ends. The whole text still tells the leaves apart.
    return [name for name in (names if len(names) == levels else [above]) if name]
