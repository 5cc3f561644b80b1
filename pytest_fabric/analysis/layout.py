"""Tells which flows of a measurement take like paths, and so should be equally fast.

A path's kind comes from the layout that most nodes have. A node whose link has failed is therefore still compared with
the nodes on which that link works.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeVar

from pytest_fabric.checks.flows import HOST, Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.topology import closeness
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory

T = TypeVar("T", bound=Hashable)
Links = tuple[tuple[str | None, ...], ...]

_SAME_SWITCH = closeness("PXB")
"""NCCL takes PIX and PXB as equally near."""


def kind_of(flow_name: str, measurement: Measurement, evidence: Evidence) -> Hashable:
    """Returns a value that is equal for flows which are equally fast on healthy hardware."""
    flow = Flow.parse(flow_name)
    if flow.rail is not None:
        # Rails that share a port by design are slower together, and so is a GPU that is far from every port.
        nearness = evidence.derive("usual nearness", lambda: _usual(map(_nearness, evidence.inventories.values())))
        # Where only the slow rails were timed singly, they are compared with all the rails that were timed together.
        trials = evidence.trials_of(measurement)
        is_together = flow.together or bool(trials and trials[0].start.together_first)
        return is_together, nearness[flow.rail] if flow.rail < len(nearness) else None
    if measurement.between == HOST:
        return flow.source is None
    if flow.source is None or flow.destination is None or flow.is_on_one_rank:
        return None
    links = evidence.derive("usual links", lambda: _usual(map(designed_links, evidence.inventories.values())))
    link = links[flow.source][flow.destination] if max(flow.ranks) < len(links) else None
    return "PXB" if link == "PIX" else link


def nvlinks_in(link: str | None) -> int:
    return max(0, closeness(link)) if link else 0


def designed_links(inventory: Inventory) -> Links:
    """Returns the links between the node's GPUs, or nothing if some GPUs have fewer NVLinks than others.

    No board is built that way, so such a table shows a fault and not a design.
    """
    totals = {sum(map(nvlinks_in, row)) for row in inventory.gpu_links}
    return tuple(map(tuple, inventory.gpu_links)) if len(totals) == 1 else ()


def _nearness(inventory: Inventory) -> tuple[int | None, ...]:
    """Returns how close each GPU is to its nearest port, whether or not that port works."""
    by_gpu = zip(*(port.distances for port in inventory.ports), strict=True)
    return tuple(max((min(closeness(each), _SAME_SWITCH) for each in row if each), default=None) for row in by_gpu)


def _usual(layouts: Iterable[tuple[T, ...]]) -> tuple[T, ...]:
    """Returns the layout that more than half of the nodes have, or an empty one, which makes all flows alike."""
    counts = Counter(layouts)
    return next((layout for layout, count in counts.items() if 2 * count > counts.total()), ())
