"""Draws the GPUs and NICs of each kind of node, if the evidence shows how they are connected."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean

from pytest_fabric.checks.fields import PCI_DISTANCES
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory, Port
from pytest_fabric.report.hosts import fold
from pytest_fabric.report.html.drawing import Drawing, Picture, abridged, line_key
from pytest_fabric.text import counted, listing

_ROW, _WIDTH = 28, 540
_GPU_LEFT, _GPU_RIGHT, _NIC_LEFT = 130, 200, 270
_NEAR = {"PIX": "wire", "PXB": "wire dashed", "PHB": "wire dotted"}
"""The line style for each distance that gets a wire. A NIC that is further away is equally near to many GPUs."""
_MAX_PORTS = 40


def topology_pictures(evidence: Evidence) -> Iterator[Picture]:
    alike = defaultdict(list)
    for node, inventory in evidence.inventories.items():
        if inventory.ports or any(map(any, inventory.gpu_links)):
            ports = tuple((_describe(port), *port.distances) for port in inventory.ports)
            gpus = tuple((gpu.name, *links) for gpu, links in zip(inventory.gpus, inventory.gpu_links, strict=True))
            alike[gpus, ports].append(node)
    for nodes in sorted(alike.values(), key=len, reverse=True):
        yield _picture(nodes, evidence.inventories[nodes[0]])


def _describe(port: Port) -> str:
    rate = f"{port.rate * 8 / 1e9:g} Gb/s" if port.rate else None
    state = port.state if port.state != "ACTIVE" else None
    return " ".join(filter(None, (abridged(port.name, 14), state, rate, port.link_layer)))


def _nearest(port: Port) -> tuple[str | None, list[int]]:
    distance = min(filter(None, port.distances), key=PCI_DISTANCES.index, default=None)
    return distance, [gpu for gpu, each in enumerate(port.distances) if each == distance and each in _NEAR]


def _picture(nodes: Sequence[str], inventory: Inventory) -> Picture:
    gpus = inventory.gpus
    ports = sorted(inventory.ports, key=lambda port: fmean(_nearest(port)[1] or [len(gpus)]))[:_MAX_PORTS]
    # The GPUs are drawn opposite the ports that are near them. The other ports go below, where no wire crosses them.
    wired = sum(bool(_nearest(port)[1]) for port in ports)
    span = _ROW * max(len(gpus), wired)
    heights = _spread(len(gpus), span)
    below = span if wired else 0
    places = _spread(wired, span) + [below + y for y in _spread(len(ports) - wired, _ROW * (len(ports) - wired))]
    drawing = Drawing(_WIDTH, max(heights + places) + _ROW / 2)
    links = _draw_links(drawing, inventory, heights)
    for port, y in zip(ports, places, strict=True):
        _draw_port(drawing, port, y, heights)
    for number, (gpu, y) in enumerate(zip(gpus, heights, strict=True)):
        drawing.box("gpu", _GPU_LEFT, y - 11, _GPU_RIGHT - _GPU_LEFT, 22, gpu.name or "")
        drawing.text("gpu middle", (_GPU_LEFT + _GPU_RIGHT) / 2, y, f"GPU {number}")

    models = listing(list(dict.fromkeys(gpu.name for gpu in gpus if gpu.name)))
    count = f"{counted(len(gpus), 'GPU')} ({models})" if models else counted(len(gpus), "GPU")
    sentences = [count if gpus else "No GPU is shown", links]
    sentences.append(counted(len(inventory.ports), "RDMA port") if ports else "No RDMA port is shown")
    if any(distance and not near for distance, near in map(_nearest, ports)):
        sentences.append("A port without a wire has its distance to the nearest GPU beside it")
    if len(inventory.ports) > _MAX_PORTS:
        sentences.append(f"Only the first {_MAX_PORTS} are drawn")
    used = {_nearest(port)[0] for port in ports} | {link for row in inventory.gpu_links for link in row}
    legend = [line_key(kind, distance) for distance, kind in _NEAR.items() if distance in used]
    title = nodes[0] if len(nodes) == 1 else f"{len(nodes):,} nodes alike: {abridged(fold(nodes), 90)}"
    return Picture(title, f"{'. '.join(filter(None, sentences))}.", drawing, legend)


def _spread(count: int, span: float) -> list[float]:
    return [span * (place + 0.5) / count for place in range(count)]


def _draw_port(drawing: Drawing, port: Port, y: float, gpu_heights: Sequence[float]) -> None:
    distance, near = _nearest(port)
    for gpu in near:
        drawing.line(_NEAR[distance or ""], _GPU_RIGHT, gpu_heights[gpu], _NIC_LEFT, y, f"{port.name} to GPU {gpu}")
    kind = "nic" if port.state in (None, "ACTIVE") else "nic down"
    drawing.box(kind, _NIC_LEFT, y - 11, _WIDTH - _NIC_LEFT - 1, 22)
    drawing.text("name", _NIC_LEFT + 7, y, _describe(port))
    if distance and not near:
        drawing.text("tick end", _NIC_LEFT - 5, y, distance)


def _draw_links(drawing: Drawing, inventory: Inventory, heights: Sequence[float]) -> str:
    """Draws the links between the GPUs, and returns a sentence that describes them."""
    pairs = defaultdict(list)
    for a, b in combinations(range(len(heights)), 2):
        pairs[inventory.gpu_links[a][b]].append((a, b))
    if set(pairs) <= {None}:
        return "The links between them are unknown" if pairs else ""
    if len(pairs) == 1 and (link := next(iter(pairs))):
        kind, bus = "nvlink" if link.startswith("NV") else _NEAR.get(link, "wire"), _GPU_LEFT - 40
        for y in heights:
            drawing.line(kind, bus, y, _GPU_LEFT, y)
        drawing.line(kind, bus, heights[0], bus, heights[-1], link)
        drawing.text("name end", bus - 8, fmean(heights), link)
        return f"Every pair is joined by {link}"
    widest = max((int(link[2:]) for link in pairs if link and link.startswith("NV")), default=1)
    for link, ends in pairs.items():
        if link and (link.startswith("NV") or link in _NEAR):
            kind = _NEAR.get(link) or ("nvlink" if int(link[2:]) == widest else "nvlink fewer")
            for a, b in ends:
                bulge = _GPU_LEFT - 20 - 140 * (b - a) / len(heights)
                curve = f"M{_GPU_LEFT} {heights[a]:.1f}C{bulge:.1f} {heights[a]:.1f} {bulge:.1f} {heights[b]:.1f} "
                drawing.add("path", kind, f"GPU {a} and {b}: {link}", d=f"{curve}{_GPU_LEFT} {heights[b]:.1f}")
    counts = ", ".join(f"{len(ends)} {link or 'unknown'}" for link, ends in pairs.items())
    if any(str(link).startswith("NV") for link in pairs):
        return f"Pairs: {counts}. Blue arcs are NVLinks, thin where a pair has fewer"
    return f"Pairs: {counts}"
