"""Draws the weak links that the cuts located, each with the nodes behind it."""

import math
from collections.abc import Iterator, Sequence

from pytest_fabric.analysis.cuts import WeakLink
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.measured.cuts import weak_links
from pytest_fabric.report.hosts import fold
from pytest_fabric.report.html.drawing import LETTER, Drawing, Picture, abridged, line_key
from pytest_fabric.report.html.limits import Timed
from pytest_fabric.text import counted

_WIDTH, _SPINE, _LEAF_LEFT = 540, 22, 170
_ROW, _PADDING, _GAP = 24, 8, 14
_MAX_ROWS = 6


def leaf_pictures(limits: Sequence[Timed], evidence: Evidence) -> Iterator[Picture]:
    for timed in limits:
        if links := weak_links(timed.check.measurement, timed.check.limit, evidence):
            yield _picture(timed, links, evidence)


def _picture(timed: Timed, links: Sequence[WeakLink], evidence: Evidence) -> Picture:
    nodes, limit = timed.check.measurement.nodes_among(evidence.run.nodes), timed.check.limit
    behind = {node for link in links for node in link.behind}
    others = [node for node in nodes if node not in behind]
    cell = LETTER * max(len(abridged(node, 16)) for node in nodes) + 2 * _PADDING
    columns = int((_WIDTH - _LEAF_LEFT - 2 * _PADDING) // cell)
    groups = [*((link, link.behind) for link in links), *([(None, others)] if others else [])]
    heights = [_ROW * (1 + min(_MAX_ROWS, math.ceil(len(group) / columns))) + _PADDING for _, group in groups]
    drawing, top = Drawing(_WIDTH, sum(heights) + _GAP * (len(groups) - 1) + 2), 1.0
    drawing.box("nic", 1, 1, _SPINE, drawing.height - 2)
    drawing.text("tick middle", 1 + _SPINE / 2, drawing.height / 2, "spine", upright=True)
    for (link, group), height in zip(groups, heights, strict=True):
        x, y = (_SPINE + _LEAF_LEFT) / 2, top + height / 2
        drawing.line("weak" if link else "wire", 1 + _SPINE, y, _LEAF_LEFT, y)
        if link:
            drawing.text("note middle", x, y - 12, f"carries {limit.dimension.format(link.capacity)}")
            drawing.text(
                "tick middle", x, y + 13, f"needs {limit.dimension.format(len(link.pairs) * limit.quantity.value)}"
            )
        title = f"{counted(len(group), 'node')} behind it" if link else f"The other {counted(len(group), 'node')}"
        drawing.box("nic" if link else "nic down", _LEAF_LEFT, top, _WIDTH - _LEAF_LEFT - 1, height, fold(group))
        drawing.text("title", _LEAF_LEFT + _PADDING, top + _ROW / 2, title)
        _draw_nodes(drawing, group, top + _ROW, cell, columns)
        top += height + _GAP
    caption = (
        f"{counted(len(links), 'link')} cannot give {limit.quantity.text} to all of the nodes behind it at once. "
        "The nodes behind a link slowed down together. The others may be under several leaves."
    )
    return Picture(f"Weak links of {timed.check.name}", caption, drawing, [line_key("weak", "too slow")], timed.results)


def _draw_nodes(drawing: Drawing, nodes: Sequence[str], top: float, cell: float, columns: int) -> None:
    room = columns * _MAX_ROWS
    names = [*nodes[: room - 1], f"+{len(nodes) - room + 1}"] if len(nodes) > room else nodes
    for place, name in enumerate(names):
        x, y = _LEAF_LEFT + _PADDING + place % columns * cell, top + place // columns * _ROW
        drawing.box("gpu", x, y, cell - 4, _ROW - 4, name)
        drawing.text("gpu middle", x + cell / 2 - 2, y + _ROW / 2 - 2, abridged(name, 16))
