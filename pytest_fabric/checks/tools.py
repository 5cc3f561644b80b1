"""The command of a `tool`, and the placeholders in it."""

import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_fabric.checks.measurements import Measurement

NVBANDWIDTH_SIZE = 512 * 2**20
"""nvbandwidth's default buffer size. Its output does not show the size that it used."""
PLACEHOLDERS = ("hosts", "slots", "nodes", "ranks", "ranks_per_node", "op", "size", "size_mib")
PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z_]+)\}")


def placeholders_in(command: str) -> list[str]:
    return PLACEHOLDER.findall(command)


def nccl_tests_name(op: str) -> str:
    return {"all_to_all": "alltoall"}.get(op, op)


def tool_arguments(measurement: "Measurement", nodes: Sequence[str], ranks: int) -> list[str]:
    """Returns the tool's argv. Placeholders are filled in after splitting, so a host name cannot add an argument."""
    size = measurement.size or 0
    values = {
        "hosts": ",".join(nodes),
        "slots": ",".join(f"{node}:{ranks}" for node in nodes),
        "nodes": len(nodes),
        "ranks": len(nodes) * ranks,
        "ranks_per_node": ranks,
        "op": nccl_tests_name(measurement.op or ""),
        "size": size,
        "size_mib": size // 2**20,
    }
    return [PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in shlex.split(measurement.tool or "")]
