"""One run of nvbandwidth."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pytest_fabric.checks.measurements import HOST, QUIET, WHOLE_GROUP, Measurement
from pytest_fabric.checks.tools import NVBANDWIDTH_SIZE
from pytest_fabric.importers.model import WAIVED, CopyRun, Figures, LoggedDevice, Matrix, Unreadable, caveat_of
from pytest_fabric.importers.text import IS_NUMBER, quoted
from pytest_fabric.text import listing

_NAME_AND_BUS = re.compile(r"(.*?) \(([0-9a-fA-F]+:[0-9a-fA-F:.]+)\)")


def device(host: str | None, index: int, text: str) -> LoggedDevice:
    match = _NAME_AND_BUS.fullmatch(text := quoted(text))
    return LoggedDevice(host, index, *((match[1], match[2]) if match else (text, None)))


def cell(text: object, line: int) -> float | None:
    if text == "N/A":
        return None
    if not isinstance(text, str) or not IS_NUMBER(text):
        raise Unreadable(f"a cell of nvbandwidth's matrix is not a number: {quoted(str(text))[:40]}", line)
    return float(text)


def height(description: str, width: int) -> int:
    return width if "GPU(row)" in description else 1


def part(description: str) -> Literal["one_way", "total"] | None:
    if re.search(r"\b(?:Read|Write)[12] ", description):
        return "one_way"
    return "total" if "GPU(row) <-> GPU(column) Total" in description.replace("CPU(", "GPU(") else None


def check_width(run: CopyRun, matrix: Matrix) -> None:
    width = len(matrix.cells[0])
    # Some multinode tests have a column for each pair or group.
    if run.devices and width != len(run.devices) and not matrix.test.startswith("multinode"):
        raise Unreadable(f"{matrix.test} has {width} columns, but {len(run.devices)} GPUs are listed", matrix.line)


def check_sum(matrix: Matrix, printed: float, line: int) -> None:
    values = [value for row in matrix.cells for value in row if value is not None]
    # Text has two decimals, and JSON six digits.
    if abs(sum(values) - printed) > 0.00501 * (len(values) + 1) + 1e-5 * printed:
        raise Unreadable(f"the cells of {matrix.test} add up to {sum(values):.2f}, not to {printed:.2f}", line)


NVBANDWIDTH = "nvbandwidth"
# Copy-engine tests only, which is how the probe copies.
_COPY_TEST = re.compile(
    r"(?:multinode_)?(?P<source>host|device|all)_to_(?P<sink>host|device|all)"
    r"(?P<both>_bidirectional)?_memcpy(?:_read|_write)?_ce(?:_(?:read|write)[12])?"
)


def copy_figures(run: CopyRun, unnamed: str, size: int = NVBANDWIDTH_SIZE) -> Iterator[Figures]:
    """For each node, the copies that stay inside it."""
    places: dict[str, list[int]] = {}
    for place, device in enumerate(run.devices):
        places.setdefault(device.host or unnamed, []).append(place)
    fault = f"wrong data: {run.wrong_data}" if run.wrong_data else None
    caveat = caveat_of("nvbandwidth does not print its buffer size", run.problem)
    for node, own in places.items():
        sizeless = Measurement(probe="copy", scope="node", under=QUIET, tool=NVBANDWIDTH)
        blank = Figures(sizeless, (node,), len(own), run.line, fault=fault, caveat=caveat)
        for matrix in run.matrices:
            if (kind := _copy_kind(matrix.test, size)) and matrix.part != "total":
                rates = list(_rates(matrix, kind, own, len(run.devices)))
                flows: dict[str, list[float]] = {}
                for flow, rate in rates:
                    if rate:
                        flows.setdefault(flow, []).append(size / rate / 1e9)
                yield replace(blank, measurement=kind, line=matrix.line, flows=flows)
                if lacking := [flow for flow, rate in rates if not rate]:
                    problem = f"{matrix.test} has no figure for {listing(lacking)}, as where GPUs have no peer access"
                    yield replace(blank, measurement=kind, line=matrix.line, problem=problem)
        for test, why in run.without_figures.items():
            if kind := _copy_kind(test, size):
                yield replace(blank, measurement=kind, problem=f"{test} has no figure: {why}", is_waived=why == WAIVED)
        if fault:
            yield replace(blank, flows={WHOLE_GROUP: []})


def _copy_kind(test: str, size: int) -> Measurement | None:
    match = _COPY_TEST.fullmatch(test)
    ends = {match["source"], match["sink"]} if match else set()
    if match is None or ends not in ({"device"}, {HOST, "device"}, {HOST, "all"}):
        return None
    return Measurement(
        probe="copy",
        scope="node",
        under=QUIET,
        size=size,
        between=HOST if HOST in ends else "peers",
        direction="both" if match["both"] else "one",
        at_once="all" in ends,
        tool=NVBANDWIDTH,
    )


def is_used(test: str) -> bool:
    return _copy_kind(test, NVBANDWIDTH_SIZE) is not None


def _rates(matrix: Matrix, kind: Measurement, own: list[int], devices: int) -> Iterator[tuple[str, float | None]]:
    is_square = len(matrix.cells) == devices
    if any(len(row) != devices for row in matrix.cells) or not (is_square or kind.between == HOST):
        raise Unreadable(f"the matrix of {matrix.test} does not fit the {devices} devices listed", matrix.line)
    cells: list[tuple[object, object, float | None]]
    if kind.between == HOST:
        cells = [(HOST, gpu, row[place]) for row in matrix.cells for gpu, place in enumerate(own)]
        is_reversed = not matrix.test.removeprefix("multinode_").startswith(HOST)
    else:
        cells = [(a, b, matrix.cells[row][column]) for a, row in enumerate(own) for b, column in enumerate(own)]
        is_reversed = bool(re.search(r" <- |(Read|Write)2", matrix.description))
    return ((f"{b}>{a}" if is_reversed else f"{a}>{b}", gigabytes) for a, b, gigabytes in cells if a != b)
