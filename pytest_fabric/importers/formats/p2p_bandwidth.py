"""The output of p2pBandwidthLatencyTest, from the CUDA samples.

Only the one-way matrices with P2P enabled are used, and not their diagonal, which is a copy inside one GPU. The two-way
matrices give the sum of both directions, which does not show that each direction reaches a floor.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations

from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.checks.probes import COPY
from pytest_fabric.checks.tools import NVBANDWIDTH_SIZE
from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.importers.commands import option_value
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import Content, FileEvidence, Hardware, LoggedTrial, OneHostContent, Unreadable
from pytest_fabric.importers.text import IS_NUMBER, quoted
from pytest_fabric.text import listing

NAME = "p2pBandwidthLatencyTest"

_BANNER = r"\[P2P \(Peer-to-Peer\) GPU Bandwidth Latency Test\]"
_DEVICE = r"Device: (\d{1,3}), (.{1,100}), pciBusID: (\w+), pciDeviceID: (\w+), pciDomainID: ?(\w+)"
_ACCESS = r"Device=(\d{1,3}) (CAN|CANNOT) Access Peer Device=(\d{1,3})"
_TITLE = r"P2P Connectivity Matrix|(?:(?:Uni|Bi)directional )?P2P=(?:En|Dis)abled (?:Bandwidth|Latency) .*Matrix"
_OPENING = rf"\s*(?:{_BANNER}|{_DEVICE}|{_ACCESS}|{_TITLE})"

_OPENS = re.compile(_OPENING).match
_COLUMNS = re.compile(r"(?:D\\*D|GPU|CPU)((?:\s+\d+)+)")
_REMARK = re.compile(r"\**NOTE: (?:In case a device|The CUDA Samples)|So you can see lesser|Test passed")
_CONNECTIVITY, _ONE_WAY = "P2P Connectivity", "Unidirectional P2P=Enabled"
_BYTES_PER_ELEMENT = 4


@dataclass
class PeerMatrix:
    line: int
    title: str
    width: int = 0
    rows: list[list[float]] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return 0 < self.width == len(self.rows)


@dataclass
class PeerCopyRun(OneHostContent):
    gpus: list[Gpu] = field(default_factory=list)
    """In CUDA's order, as the matrices are."""
    access: dict[tuple[int, int], bool] = field(default_factory=dict)
    matrices: list[PeerMatrix] = field(default_factory=list)
    """Only the one-way matrices with P2P enabled: that of writes, and with --p2p_read that of reads."""
    problem: str | None = None

    def add_to(self, file: FileEvidence) -> None:
        problem = self.problem
        if not (self.matrices and all(matrix.is_complete for matrix in self.matrices)):
            problem = problem or "the one-way matrix with P2P enabled is missing or cut off"
        file.add_run(NAME, self.line, problem, variables={})
        count = len(self.gpus) or max((matrix.width for matrix in self.matrices), default=0)
        if not count:
            file.add_run_without_nodes(self.line, problem)
            return
        node = file.node_of(self, self.host)
        file.partial_trials += self._trials(node, count, problem)
        file.add_hardware(node, Hardware(self.line, NAME, self._inventory(count)))
        file.add_note(self.line, f"checks use only the one-way bandwidth with P2P enabled from {NAME}")

    def _trials(self, node: str, count: int, problem: str | None) -> Iterator[LoggedTrial]:
        size, caveat = self._size()
        kind = Measurement(
            probe=COPY.name, scope="node", under=QUIET, size=size, between="peers", direction="one", tool=NAME
        )
        blank = LoggedTrial(kind, (node,), count, self.line, caveat=caveat)
        for matrix in (matrix for matrix in self.matrices if matrix.is_complete):
            if matrix.width != count:
                raise Unreadable(f"the matrix has {matrix.width} columns, but {count} GPUs are listed", matrix.line)
            flows, lacking = {}, []
            for row, column in permutations(range(count), 2):
                flow = str(Flow(column, row) if "Reads" in matrix.title else Flow(row, column))
                # Without peer access the program copies through the host, and still prints a figure.
                if matrix.rows[row][column] and self.access.get((row, column)) is not False:
                    flows[flow] = [size / matrix.rows[row][column] / 1e9]
                else:
                    lacking.append(flow)
            yield replace(blank, line=matrix.line, flows=flows)
            if lacking:
                yield replace(blank, line=matrix.line, problem=f"{NAME} made no peer copy for {listing(lacking)}")
        if problem:
            yield replace(blank, problem=problem)

    def _size(self) -> tuple[int, str]:
        """Returns the size that the figures count for, and their caveat."""
        for invocation in self.command.invocations(NAME) if self.command else []:
            elements = option_value(invocation.arguments, "--numElems", "-numElems") or ""
            if elements.isdecimal() and len(elements) < 12 and int(elements):
                return int(elements) * _BYTES_PER_ELEMENT, f"{NAME} does not check the data"
        return NVBANDWIDTH_SIZE, f"{NAME} does not check the data or print its size, which by default is at most 160 MB"

    def _inventory(self, count: int) -> Inventory:
        gpus = self.gpus or [Gpu() for _ in range(count)]
        order = sorted(range(count), key=lambda index: gpus[index].bus_id or "")
        p2p = [[self.access.get((row, column)) if row != column else None for column in order] for row in order]
        # The list of devices may be cut off if nothing follows it.
        has_all = bool(self.access or self.matrices) and not (self.command and self.command.hides_gpus)
        return Inventory(gpus=[gpus[index] for index in order], p2p=p2p, gpus_observed=has_all, ports_observed=False)


class PeerCopyReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._runs: list[PeerCopyRun] = []
        self._titles: set[str] = set()
        self._matrix: PeerMatrix | None = None

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if not (self._runs or _OPENS(line)):
            return False
        text = line.strip()
        if re.match(_BANNER, text):
            self._start(number)
        elif device := re.match(_DEVICE, text):
            self._read_device(number, device)
        elif access := re.match(_ACCESS, text):
            run = self._runs[-1] if self._runs and not self._titles else self._start(number)
            run.access[int(access[1]), int(access[3])] = access[2] == "CAN"
        elif re.match(_TITLE, text):
            run = self._runs[-1] if self._runs and text not in self._titles else self._start(number)
            self._titles.add(text)
            self._matrix = PeerMatrix(number, text)
            if text.startswith(_ONE_WAY):
                run.matrices.append(self._matrix)
        elif text.startswith("Cuda failure"):
            self._runs[-1].problem = self._runs[-1].problem or quoted(text)
        else:
            return bool(_REMARK.match(text)) or self._read_matrix_line(number, text, is_whole)
        return True

    def finish(self) -> list[Content]:
        return list(self._runs)

    def _start(self, number: int) -> PeerCopyRun:
        self._runs.append(PeerCopyRun(number))
        self._titles, self._matrix = set(), None
        return self._runs[-1]

    def _read_device(self, number: int, device: re.Match[str]) -> None:
        index = int(device[1])
        is_new = not self._runs or self._titles or (index == 0 and self._runs[-1].gpus)
        run = self._start(number) if is_new else self._runs[-1]
        if index != len(run.gpus):
            raise Unreadable(f"the list of devices has device {index} where device {len(run.gpus)} belongs", number)
        bus, slot, domain = (part.lower() for part in device.groups()[2:])
        run.gpus.append(Gpu(name=quoted(device[2]), bus_id=f"{domain:0>4}:{bus:0>2}:{slot:0>2}"))

    def _read_matrix_line(self, number: int, text: str, is_whole: bool) -> bool:
        if (matrix := self._matrix) is None:
            return False
        if columns := _COLUMNS.fullmatch(text):
            # A latency matrix has a second part, for the CPU.
            if matrix.width and not matrix.title.startswith(_ONE_WAY):
                matrix.rows = []
            matrix.width = matrix.width or len(columns[1].split())
            return True
        words = text.split()
        if matrix.is_complete or not (words and words[0].isdecimal()):
            return False
        if matrix.title.startswith((_ONE_WAY, _CONNECTIVITY)):
            if not (is_whole or (len(words) == matrix.width + 1 and re.search(r"\.\d\d$", text))):
                return True
            if words[0] != str(len(matrix.rows)) or len(words) != matrix.width + 1 or not all(map(IS_NUMBER, words)):
                raise Unreadable(
                    f"expected row {len(matrix.rows)} of {NAME}'s matrix, with {matrix.width} numbers", number
                )
            cells = [float(word) for word in words[1:]]
            if matrix.title.startswith(_CONNECTIVITY):
                self._runs[-1].access |= {(len(matrix.rows), column): bool(cell) for column, cell in enumerate(cells)}
        matrix.rows.append([float(word) for word in words[1:] if IS_NUMBER(word)])
        return True


FORMAT = Format(NAME, text=TextOutput(PeerCopyReader, _OPENING))
