"""One run of nvbandwidth: what it holds, the checks that its matrices are intact, and its conversion to trials."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_fabric.checks.flows import HOST, WHOLE_GROUP, Flow
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.checks.probes import COPY
from pytest_fabric.checks.tools import NVBANDWIDTH_SIZE
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.importers.model import (
    Content,
    FileEvidence,
    Hardware,
    LoggedDevice,
    LoggedTrial,
    Unreadable,
    caveat_of,
    gpus_by_node,
)
from pytest_fabric.importers.text import (
    IS_NUMBER,
    quoted,
)
from pytest_fabric.text import counted, listing

NAME = "nvbandwidth"
WAIVED = "waived"
"""The reason in `without_figures` for a test that nvbandwidth skipped, because the hardware does not support it."""

_NAME_AND_BUS = re.compile(r"(.*?) \(([0-9a-fA-F]+:[0-9a-fA-F:.]+)\)")
# Only the copy-engine tests are used, because the built-in probe copies that way.
_COPY_TEST = re.compile(
    r"(?:multinode_)?(?P<source>host|device|all)_to_(?P<sink>host|device|all)"
    r"(?P<both>_bidirectional)?_memcpy(?:_read|_write)?_ce(?:_(?:read|write)[12])?"
)


@dataclass(frozen=True)
class Matrix:
    line: int
    test: str
    description: str
    cells: list[list[float | None]]
    """The rows, in the unit that the description names. None stands for N/A."""
    part: Literal["one_way", "total"] | None = None
    """Newer bidirectional tests print three matrices: one for each way, and their sum."""


@dataclass
class CopyRun(Content):
    version: str | None = None
    devices: list[LoggedDevice] = field(default_factory=list)
    driver: str | None = None
    matrices: list[Matrix] = field(default_factory=list)
    without_figures: dict[str, str] = field(default_factory=dict)
    """For each test that has no matrix, the reason: it was waived, it failed or it was cut off."""
    wrong_data: str | None = None
    problem: str | None = None
    """Why the run did not finish."""
    lists_every_gpu: bool = True

    def resolve_hosts(self, prefix_host: str | None) -> None:
        # The text of v0.10.0 lists no devices. A matrix for one node has a column for each.
        if not self.devices and (
            widths := [len(each.cells[0]) for each in self.matrices if "multinode" not in each.test]
        ):
            self.devices = [LoggedDevice(None, index, None, None) for index in range(widths[0])]
        elif not self.devices and self.wrong_data:
            self.devices, self.lists_every_gpu = [LoggedDevice(None, 0, None, None)], False
        self.devices = [device.with_resolved_host(prefix_host) for device in self.devices]

    def named_hosts(self) -> list[str]:
        return [device.host for device in self.devices if device.host]

    def add_to(self, file: FileEvidence) -> None:
        file.add_run(NAME, self.line, self.problem, variables={})
        if not (self.matrices or self.without_figures or self.wrong_data):
            file.add_run_without_nodes(self.line, self.problem)
            return
        if not self.devices:
            if self.matrices:
                raise Unreadable("this run across nodes lists no devices, so its columns cannot be placed", self.line)
            reasons = [f"{test} has no figure: {why}" for test, why in self.without_figures.items()]
            file.add_run_without_nodes(self.line, self.problem or listing(reasons, "; "))
            return
        devices = file.placed(self, self.devices)
        file.partial_trials += copy_trials(replace(self, devices=devices), default_node="")
        by_node = gpus_by_node(devices)
        is_whole = self.lists_every_gpu and len(by_node) == 1 and not (self.command and self.command.hides_gpus)
        for node, gpus in by_node.items():
            # A run on one node lists all of its GPUs. A run across nodes lists only those that the launcher chose.
            inventory = Inventory(gpus=gpus, gpus_observed=is_whole, ports_observed=False, driver=self.driver)
            file.add_hardware(node, Hardware(self.line, NAME, inventory))
        if unused := [test for test in dict.fromkeys(each.test for each in self.matrices) if not _is_used(test)]:
            file.add_note(self.line, f"no check uses {counted(len(unused), 'test')}: {listing(unused)}")
        for test, why in self.without_figures.items():
            if _is_used(test) or why != WAIVED:
                file.add_note(self.line, f"{test} has no figure: {why}")
        if len(by_node) > 1:
            file.add_note(self.line, "no check uses the copies between nodes")


def read_device(host: str | None, index: int, text: str) -> LoggedDevice:
    match = _NAME_AND_BUS.fullmatch(text := quoted(text))
    return LoggedDevice(host, index, *((match[1], match[2]) if match else (text, None)))


def read_cell(text: object, line: int) -> float | None:
    if text == "N/A":
        return None
    if not isinstance(text, str) or not IS_NUMBER(text):
        raise Unreadable(f"a cell of nvbandwidth's matrix is not a number: {quoted(str(text))[:40]}", line)
    return float(text)


def row_count(description: str, width: int) -> int:
    return width if "GPU(row)" in description else 1


def matrix_part(description: str) -> Literal["one_way", "total"] | None:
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
    # The tolerance covers rounding: text has two decimals, and JSON has six significant digits.
    if abs(sum(values) - printed) > 0.00501 * (len(values) + 1) + 1e-5 * printed:
        raise Unreadable(f"the cells of {matrix.test} add up to {sum(values):.2f}, not to {printed:.2f}", line)


def copy_trials(run: CopyRun, default_node: str, size: int = NVBANDWIDTH_SIZE) -> Iterator[LoggedTrial]:
    """Yields the copies inside each node. `default_node` is the node of the devices that have no host."""
    places: dict[str, list[int]] = {}
    for place, device in enumerate(run.devices):
        places.setdefault(device.host or default_node, []).append(place)
    fault = f"wrong data: {run.wrong_data}" if run.wrong_data else None
    caveat = caveat_of("nvbandwidth does not print its buffer size", run.problem)
    for node, own in places.items():
        sizeless = Measurement(probe=COPY.name, scope="node", under=QUIET, tool=NAME)
        blank = LoggedTrial(sizeless, (node,), len(own), run.line, fault=fault, caveat=caveat)
        for matrix in run.matrices:
            if (kind := _copy_kind(matrix.test, size)) and matrix.part != "total":
                rates = list(_rates(matrix, kind, own, len(run.devices)))
                flows: dict[str, list[float]] = {}
                for flow, rate in rates:
                    if rate:
                        flows.setdefault(flow, []).append(size / rate / 1e9)
                yield replace(blank, measurement=kind, line=matrix.line, flows=flows)
                if lacking := [flow for flow, rate in rates if not rate]:
                    problem = f"{matrix.test} has no figure for {listing(lacking)}: the GPUs may have no peer access"
                    yield replace(blank, measurement=kind, line=matrix.line, problem=problem)
        for test, why in run.without_figures.items():
            if kind := _copy_kind(test, size):
                yield replace(blank, measurement=kind, problem=f"{test} has no figure: {why}", is_waived=why == WAIVED)
        if fault:
            yield replace(blank, flows={WHOLE_GROUP: []})


def _copy_kind(test: str, size: int) -> Measurement | None:
    """The measurement that an nvbandwidth test stands for, or None if no check uses the test."""
    match = _COPY_TEST.fullmatch(test)
    ends = {match["source"], match["sink"]} if match else set()
    if match is None or ends not in ({"device"}, {HOST, "device"}, {HOST, "all"}):
        return None
    return Measurement(
        probe=COPY.name,
        scope="node",
        under=QUIET,
        size=size,
        between=HOST if HOST in ends else "peers",
        direction="both" if match["both"] else "one",
        at_once="all" in ends,
        tool=NAME,
    )


def _is_used(test: str) -> bool:
    return _copy_kind(test, NVBANDWIDTH_SIZE) is not None


def _rates(matrix: Matrix, kind: Measurement, own: list[int], devices: int) -> Iterator[tuple[str, float | None]]:
    """Each flow inside one node, with its rate in GB/s. `own` holds the columns of that node's GPUs."""
    is_square = len(matrix.cells) == devices
    if any(len(row) != devices for row in matrix.cells) or not (is_square or kind.between == HOST):
        raise Unreadable(f"the matrix of {matrix.test} does not fit the {devices} devices listed", matrix.line)
    cells: list[tuple[int | None, int, float | None]]
    if kind.between == HOST:
        cells = [(None, gpu, row[place]) for row in matrix.cells for gpu, place in enumerate(own)]
        is_reversed = not matrix.test.removeprefix("multinode_").startswith(HOST)
    else:
        cells = [(a, b, matrix.cells[row][column]) for a, row in enumerate(own) for b, column in enumerate(own)]
        is_reversed = bool(re.search(r" <- |(Read|Write)2", matrix.description))
    return ((str(Flow(b, a) if is_reversed else Flow(a, b)), gigabytes) for a, b, gigabytes in cells if a != b)
