"""The table that `nvidia-smi` prints without options. Each GPU has two or three lines in it."""

import re
from dataclasses import dataclass, field

from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import Content, Hardware, Unreadable
from pytest_fabric.importers.text import pci_address, quoted

NAME = "nvidia-smi"

_BANNER = r"\s*\|\s*NVIDIA-SMI \d"
_BUS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d"
_FIRST_LINE = rf"\s*\|\s*(\d{{1,3}}) ([^|]{{1,80}})\|\s*({_BUS}) +\S+\s*\|"
_LOST = r"\s*Unable to determine the device handle for (?:GPU|gpu) ?(.*)"

_IS_BANNER = re.compile(_BANNER).match
_FIRST = re.compile(rf"{_FIRST_LINE}(?:\s*(\S+)\s*\|)?")
_IS_LOST = re.compile(_LOST).match
# From driver 610 on they are called KMD and CUDA UMD.
_DRIVER = re.compile(r"(?:Driver|KMD) Version: (\d[\d.]*)\s")
_CUDA = re.compile(r"CUDA (?:UMD )?Version: (\d[\d.]*)\s")
_MEMORY = re.compile(r"/\s*(\d{1,9}) ?MiB")
_RULE = re.compile(r"[+|][-=+]+[+|]")
_LATER_BOX = re.compile(r"\|\s*(?:Processes|MIG devices|Compute processes):")
_MIG = {"Enabled": True, "Disabled": False, "N/A": False}
_ERROR = "ERR!"


@dataclass
class _Table:
    line: int
    driver: str | None = None
    cuda: str | None = None
    gpus: dict[int, Gpu] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_closed: bool = False
    """Whether a rule follows the last GPU."""
    has_later_box: bool = False


class SmiTableReader(Reader):
    def __init__(self, notes: list[str] | None = None) -> None:
        super().__init__(notes)
        self._tables: list[_Table] = []
        self._is_in_table = False
        self._index: int | None = None
        """The GPU whose lines are being read."""
        self._lines_of_gpu = 0

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if "Unable to" in line and (lost := _IS_LOST(line)):
            # nvidia-smi prints this above its table, or in place of it.
            self._tables.append(_Table(number, lost=[f"nvidia-smi cannot reach GPU {quoted(lost[1])[:80]}"]))
            self._is_in_table = False
            return True
        text = line.strip()
        if not text.startswith(("|", "+")):
            if text:
                self._is_in_table, self._index = False, None
            return False
        if _IS_BANNER(text):
            driver, cuda = _DRIVER.search(text), _CUDA.search(text)
            self._tables.append(_Table(number, driver[1] if driver else None, cuda[1] if cuda else None))
            self._is_in_table, self._index = True, None
        elif first := _FIRST.match(text):
            self._read_first_line(number, first)
        elif not self._is_in_table:
            return False
        elif _RULE.fullmatch(text) or _LATER_BOX.match(text):
            table = self._tables[-1]
            table.is_closed, self._index = table.is_closed or self._index is not None, None
            table.has_later_box = table.has_later_box or bool(_LATER_BOX.match(text))
        elif self._index is not None:
            self._read_later_line(self._tables[-1], self._index, number, text.split("|")[1:-1])
        return True

    def feed_omission(self, number: int) -> None:
        if not self._tables[-1].has_later_box:
            self._tables[-1].is_closed, self._index = False, None

    def finish(self) -> list[Content]:
        return [_hardware(table) for table in self._tables]

    def _read_first_line(self, number: int, first: re.Match[str]) -> None:
        index = int(first[1])
        if not self._tables or index in self._tables[-1].gpus or self._is_only_lost():
            self._tables.append(_Table(number))
        table = self._tables[-1]
        # The cell ends with the persistence mode, or on Windows with the driver model.
        name, ecc = quoted(first[2]).rpartition(" ")[0], first[4] or ""
        if _ERROR in (name, ecc):
            table.lost.append(f"nvidia-smi shows {_ERROR} for GPU {index}")
        if is_cut := name.endswith("..."):
            table.notes[:1] = ["nvidia-smi cut the GPUs' names short. `nvidia-smi -q -x` has them in full"]
        errors = int(ecc) if ecc.isdecimal() and len(ecc) < 19 else None
        table.gpus[index] = Gpu(
            name=None if is_cut or name in ("", _ERROR) else name,
            bus_id=pci_address(first[3]),
            ecc=True if errors is not None else False if ecc == "Off" else None,
            ecc_errors=errors,
        )
        table.is_closed, self._is_in_table, self._index, self._lines_of_gpu = False, True, index, 1

    def _is_only_lost(self) -> bool:
        table = self._tables[-1]
        return bool(table.lost) and not table.gpus

    def _read_later_line(self, table: _Table, index: int, number: int, cells: list[str]) -> None:
        if len(cells) != 3:
            return
        self._lines_of_gpu += 1
        gpu = table.gpus[index]
        if memory := _MEMORY.search(cells[1]):
            if gpu.memory is not None:
                raise Unreadable("this table of nvidia-smi lacks the first line of a GPU", number)
            gpu.memory = int(memory[1]) * 2**20
        elif self._lines_of_gpu == 3:
            gpu.mig = _MIG.get(cells[2].strip(" *"))
        # ERR! for the fan alone is a broken sensor. For the temperature and state too, the GPU does not answer.
        if (
            cells[0].split()[:3] == [_ERROR] * 3
            and (problem := f"nvidia-smi shows {_ERROR} for GPU {index}") not in table.lost
        ):
            table.lost.append(problem)


def _hardware(table: _Table) -> Hardware:
    indices = list(table.gpus)
    is_whole = table.is_closed and indices == list(range(len(indices)))
    if not (is_whole or table.lost):
        table.notes.append("the table of nvidia-smi is cut off or leaves out some GPUs")
    inventory = Inventory(
        gpus=[table.gpus.get(index) or Gpu() for index in range(max(indices, default=-1) + 1)],
        gpus_observed=is_whole,
        lost_gpus=table.lost,
        driver=table.driver,
        cuda=table.cuda,
        driver_installed=True,
        ports_observed=False,
    )
    return Hardware(table.line, NAME, inventory, table.notes, has_last_line=False)


FORMAT = Format("`nvidia-smi`", text=TextOutput(SmiTableReader, opening=f"{_BANNER}|{_FIRST_LINE}|{_LOST}"))
