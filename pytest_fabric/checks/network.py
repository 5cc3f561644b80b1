"""Decides which limits are about the NICs, and which may be met over NVLink between nodes.

NCCL uses multi-node NVLink (MNNVL) wherever it finds it, as between the trays of an NVL72 rack. No NIC carries data
then. It reads the variable that turns this off once in each process, so the variable applies to a whole run.
"""

from pytest_fabric.checks.entries import Bandwidth, MeasuredEntry
from pytest_fabric.checks.schema import Thresholds

MNNVL = "MNNVL"
"""The transport's name, in NCCL's log and in `transport`."""
MNNVL_VARIABLE = "NCCL_MNNVL_ENABLE"

_MOST_PORTS_PER_GPU = 4
"""The most ports that can serve one GPU. An AWS p5 has 32 for 8 GPUs."""


def describes_nics(thresholds: Thresholds) -> bool:
    """Whether the thresholds say which ports a node has, even if that is only advisory."""
    nics = thresholds.topology.nics if thresholds.topology else None
    return bool(nics and (nics.rate or nics.count or nics.distance)) and thresholds.device_type.uses_nccl


def is_about_nics(entry: MeasuredEntry, thresholds: Thresholds) -> bool:
    """Whether the entry limits bandwidth between nodes to a share of the NICs' speed, or to what they could give."""
    if not isinstance(entry, Bandwidth) or entry.is_local or not thresholds.device_type.uses_nccl:
        return False
    if entry.has_rated_floor:
        return True
    if not describes_nics(thresholds) or MNNVL in map(str.upper, entry.transport or ()):
        return False
    assert thresholds.topology
    assert thresholds.topology.nics
    rate = thresholds.topology.nics.rate
    return rate is None or entry.floor is None or entry.floor.value <= _MOST_PORTS_PER_GPU * rate.value


def entries_that_may_need_mnnvl(thresholds: Thresholds) -> list[MeasuredEntry]:
    """Returns the entries between nodes that are not about the NICs. Turning MNNVL off would change their meaning."""
    entries = (entry for _, _, entry in thresholds.measured_entries())
    return [entry for entry in entries if not entry.is_local and not is_about_nics(entry, thresholds)]
