"""The matrix of `nvidia-smi topo -m`."""

import re
from dataclasses import dataclass, field

from pytest_fabric.checks.fields import PCI_DISTANCES
from pytest_fabric.checks.topology import closeness
from pytest_fabric.evidence.inventory import Gpu, Inventory, Port
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import (
    Content,
    Hardware,
    Unreadable,
)
from pytest_fabric.importers.text import (
    quoted,
)

NAME = "nvidia-smi-topo"
PCI_ONLY_NAME = "nvidia-smi-topo-pci"

# The header is underlined. Pasted text can lose the escape character and keep the rest of that code.
_HEADER = re.compile(r"\s*(?:\[4m)?(GPU0\s.*?)(?:\[0m)?$")
_AFFINITY = re.compile(r"\s(?:CPU|NUMA) Affinity|\sGPU NUMA ID")
_GPU = re.compile(r"GPU\d+")
_NIC_ALIAS = re.compile(r"NIC\d+")
_LEGEND_ENTRY = re.compile(r"\s*(NIC\d+): (\S+)\s*$")
_LEGEND_LINE = re.compile(r"\s*(?:(?:NIC )?Legend:|(X|SYS|SOC|NODE|PHB|PXB|PIX|NV\\?#?|C2C)\s+= )")
_NVLINKS = re.compile(r"NV[1-9][0-9]?")
_P2P_CELLS = {"OK", "NS", "CNS", "GNS", "TNS", "DR", "U"}
_OLD_NAMES = {"SOC": "SYS"}


@dataclass
class _Matrix:
    line: int
    columns: list[str]
    has_affinity: bool
    rows: dict[str, list[str | None]] = field(default_factory=dict)
    """Each row's cells in the GPU columns."""
    nic_names: dict[str, str] = field(default_factory=dict)
    is_open: bool = True
    legend: set[str] = field(default_factory=set)
    """The symbols that its legend explains."""

    @property
    def gpus(self) -> list[str]:
        return [column for column in self.columns if _GPU.fullmatch(column)]


@dataclass
class TopoMatrix(Hardware):
    """`nvidia-smi topo -mp` prints the same matrix with NVLink left out, so only its distances to NICs are used."""

    is_pci_only: bool = False

    def resolve_hosts(self, prefix_host: str | None) -> None:
        super().resolve_hosts(prefix_host)
        uses = self.command.invocations("nvidia-smi") if self.command else []
        is_asked = bool(uses) and all({"-mp", "--matrix_pci"} & set(each.arguments) for each in uses)
        has_nvlink = any(_NVLINKS.fullmatch(link or "") for row in self.inventory.gpu_links for link in row)
        if (self.is_pci_only or is_asked) and not has_nvlink:
            self.format = PCI_ONLY_NAME
            self.inventory.gpu_links = [[None for _ in row] for row in self.inventory.gpu_links]
            self.notes.append(
                f"line {self.line}: this is `nvidia-smi topo -mp`, which leaves NVLink out, so the links between GPUs "
                "are not shown. Ask for the output of `nvidia-smi topo -m`"
            )


class TopoReader(Reader):
    def __init__(self, notes: list[str] | None = None) -> None:
        super().__init__(notes)
        self._matrices: list[_Matrix] = []

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if "GPU0" in line and (header := _HEADER.match(line)) and _is_header(header[1]):
            columns, *affinity = _AFFINITY.split(header[1])
            self._drop_other_programs_table()
            self._matrices.append(_Matrix(number, columns.split(), bool(affinity)))
            return True
        if not self._matrices:
            return False
        matrix = self._matrices[-1]
        rows = len(matrix.rows)
        if matrix.is_open:
            _read_row(matrix, number, line.split())
            if not matrix.is_open:
                self._drop_other_programs_table()
        elif "NIC" in line and (entry := _LEGEND_ENTRY.match(line)):
            matrix.nic_names.setdefault(entry[1], entry[2])
            return True
        if legend := _LEGEND_LINE.match(line):
            matrix.legend.add((legend[1] or "").rstrip("\\#"))
        return bool(legend) or len(matrix.rows) > rows

    def finish(self) -> list[Content]:
        self._drop_other_programs_table()
        return [_hardware(matrix) for matrix in self._matrices]

    def _drop_other_programs_table(self) -> None:
        """Other programs print tables with a column for each GPU too."""
        if self._matrices and not (self._matrices[-1].rows or self._matrices[-1].has_affinity):
            self._matrices.pop()


def is_alias(nic: str) -> bool:
    """Whether the name is a label like NIC0, which needs the legend to give the device's name."""
    return bool(_NIC_ALIAS.fullmatch(nic))


def _is_header(text: str) -> bool:
    second = [*text.split(), ""][1]
    return second != "X" and (second == "GPU1" or bool(_AFFINITY.search(text)))


def _read_row(matrix: _Matrix, number: int, words: list[str]) -> None:
    """Cells are found by counting words, because people realign these tables and change their tabs and spaces."""
    gpus = matrix.gpus
    if not matrix.rows and words[:2] != ["GPU0", "X"]:
        matrix.is_open = not words
        return
    if not words or not (words[0] in matrix.columns or is_alias(words[0]) or _GPU.fullmatch(words[0])):
        # Blank lines and other programs' lines may come between the rows.
        matrix.is_open = "Legend:" not in words and any(column not in matrix.rows for column in matrix.columns)
        return
    name, cells = words[0], words[1 : 1 + len(gpus)]
    if _P2P_CELLS.intersection(cells):
        raise Unreadable(
            "this is the peer capability matrix of `nvidia-smi topo -p2p`, which does not show the links. "
            "Use `nvidia-smi topo -m`",
            matrix.line,
        )
    if name in matrix.rows or (_GPU.fullmatch(name) and name not in gpus):
        raise Unreadable(f"the row {name} of this `nvidia-smi topo -m` matrix is repeated, or has no column", number)
    if len(cells) < len(gpus):
        raise Unreadable(f"the row {name} of `nvidia-smi topo -m` is cut off", number)
    matrix.rows[name] = [_link(name, gpu, cell, number) for gpu, cell in zip(gpus, cells, strict=True)]


def _link(row: str, column: str, cell: str, number: int) -> str | None:
    cell = _OLD_NAMES.get(cell, cell)
    if row == column and cell == "X":
        return None
    if row != column and (cell in PCI_DISTANCES or (_GPU.fullmatch(row) and _NVLINKS.fullmatch(cell))):
        return cell
    raise Unreadable(
        f"`{quoted(cell[:20])}` is not what `nvidia-smi topo -m` prints between {row} and {column}", number
    )


def _hardware(matrix: _Matrix) -> Hardware:
    gpus = matrix.gpus
    if missing := [column for column in matrix.columns if column not in matrix.rows]:
        raise Unreadable(f"the `nvidia-smi topo -m` matrix is cut off: it has no row {missing[0][:20]}", matrix.line)
    if gpus != [f"GPU{index}" for index in range(len(gpus))]:
        raise Unreadable("some GPU columns of this `nvidia-smi topo -m` matrix are missing or repeated", matrix.line)
    nics = [name for name in matrix.rows if name not in gpus]
    devices = [matrix.nic_names.get(nic, nic) for nic in nics]
    if len(set(devices)) < len(devices):
        raise Unreadable("the NIC legend of `nvidia-smi topo -m` names a device twice", matrix.line)
    notes = []
    if any(map(is_alias, devices)):
        notes.append("the NIC legend is missing or cut off, so some NICs cannot be matched with ibstat's ports")
    if any(nic not in matrix.columns for nic in nics):
        notes.append("the NIC columns were removed, so the distances come from the NIC rows")
    links = [[_weaker(matrix.rows[a][j], matrix.rows[b][i]) for j, b in enumerate(gpus)] for i, a in enumerate(gpus)]
    inventory = Inventory(
        gpus=[Gpu() for _ in gpus],
        gpu_links=links,
        ports=[
            Port(name=device, physical=device, distances=matrix.rows[nic])
            for nic, device in zip(nics, devices, strict=True)
        ],
        # The matrix leaves out some kinds of NIC, such as EFA.
        ports_observed=False,
    )
    # The legend of -m goes on from PIX to NV#, even on a machine without NVLink.
    is_pci_only = "PIX" in matrix.legend and "NV" not in matrix.legend
    return TopoMatrix(matrix.line, NAME, inventory, notes, is_pci_only=is_pci_only)


def _weaker(one: str | None, other: str | None) -> str | None:
    """The worse of a pair's two cells. A GPU with a dead link shows that only in its own row."""
    return min(one, other, key=closeness) if one and other else None


FORMAT = Format("`nvidia-smi topo -m`", text=TextOutput(TopoReader, opening=r"\s*(?:\[4m)?GPU0\s"))
