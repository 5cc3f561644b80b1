"""The output of `nvidia-smi nvlink -s`, and of `nvidia-smi -L`, which is the same list of GPUs without the links."""

import math
import re
from dataclasses import dataclass, field

from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import Content, Hardware, Unreadable
from pytest_fabric.importers.text import NUMBER, add_note, quoted

NAME = "nvidia-smi-nvlink"
LIST_NAME = "nvidia-smi-list"

_OPENING = r"\s*GPU \d{1,3}: (?:(?:NVIDIA|Tesla) |[^(]{1,100}\(UUID)"
_OPENS = re.compile(_OPENING).match
_GPU = re.compile(r"\s*GPU (\d+): ([^(]*)(?:\(UUID: (GPU-[0-9a-f-]{36})\))?")
_LINK = re.compile(rf"\s*Link (\d{{1,3}}): (?:({NUMBER}) GB/s|\\?<inactive\\?>|&lt;inactive&gt;)\s*$")
# A page that takes <inactive> for a tag shows nothing after the colon.
_DAMAGED_LINK = re.compile(r"\s*Link \d+:(?:\s*$| \S+ GB/s| [\d.]+\s*$)")
_NO_ACTIVE_LINK = re.compile(r"\s*NVML: Unable to retrieve NVLink information as all links are inactive", re.IGNORECASE)
_NO_NVLINK = re.compile(r"\s*(?:NVML: )?Device does not have or support NVLink", re.IGNORECASE)
_MIG_DEVICE = re.compile(r"\s*MIG \S+\s+Device\s+\d+:")


@dataclass
class _Entry:
    gpu: Gpu
    links: dict[int, float | None] | None = None
    """Each link's rate, or None for one that is inactive. The field is None if the output says nothing of links."""
    is_shortened: bool = False
    """Whether a line such as `...` is among its links, or follows them."""


@dataclass
class _Dump:
    line: int
    entries: dict[int, _Entry] = field(default_factory=dict)


class NvlinkReader(Reader):
    def __init__(self, notes: list[str] | None = None) -> None:
        super().__init__(notes)
        self._dumps: list[_Dump] = []
        self._entry: _Entry | None = None

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if "GPU " in line and _OPENS(line) and (match := _GPU.match(line)):
            index = int(match[1])
            if not self._dumps or index <= max(self._dumps[-1].entries):
                self._dumps.append(_Dump(number))
            name = quoted(match[2]) if is_whole or match[3] else None
            self._entry = self._dumps[-1].entries[index] = _Entry(Gpu(name=name, uuid=match[3]))
            return True
        if (entry := self._entry) is None:
            return False
        if link := _LINK.match(line):
            entry.links = entry.links or {}
            if int(link[1]) in entry.links:
                raise Unreadable(f"link {link[1]} is listed twice for one GPU: a `GPU` line is missing", number)
            entry.links[int(link[1])] = float(link[2]) * 1e9 if link[2] else None
        elif _NO_ACTIVE_LINK.match(line) or _NO_NVLINK.match(line):
            entry.links = {}
        elif _MIG_DEVICE.match(line):
            entry.gpu.mig = True
        elif is_whole and entry.links is not None and _DAMAGED_LINK.match(line):
            raise Unreadable(f"a damaged line of `nvidia-smi nvlink -s`: {quoted(line)}", number)
        else:
            return False
        return True

    def feed_omission(self, number: int) -> None:
        if self._entry:
            self._entry.is_shortened = True

    def finish(self) -> list[Content]:
        contents: list[Content] = []
        for dump in self._dumps:
            # Training programs print such lists too, of only the GPUs that they were given.
            if any(entry.gpu.uuid or entry.links is not None for entry in dump.entries.values()):
                contents.append(_hardware(dump))
            else:
                add_note(self._notes, dump.line, "the list of GPUs that starts here was not read")
        return contents


def _hardware(dump: _Dump) -> Hardware:
    entries, notes = dump.entries, []
    is_whole = list(entries) == list(range(len(entries)))
    last = entries[max(entries)]
    if _seems_cut_off(last, [len(entry.links or ()) for entry in entries.values() if entry is not last]):
        notes.append(f"the output may be cut off among the NVLinks of GPU {max(entries)}")
        last.links, is_whole = None, False
    if shortened := [entry for entry in entries.values() if entry.is_shortened]:
        notes.append("the list of GPUs or NVLinks was shortened")
        is_whole = False
        for entry in shortened:
            if entry.links and all(entry.links.values()):
                entry.links = None
    gpus = [_with_links(entries[index]) if index in entries else Gpu() for index in range(max(entries) + 1)]
    has_links = any(entry.links is not None for entry in entries.values())
    inventory = Inventory(gpus=gpus, gpus_observed=is_whole, ports_observed=False)
    return Hardware(dump.line, NAME if has_links else LIST_NAME, inventory, notes, has_last_line=False)


def _seems_cut_off(last: _Entry, others: list[int]) -> bool:
    """Whether the last GPU's list may stop early and shows no dead link. Such a list must not blame the GPU.

    `others` has each other GPU's number of links. Without them, nothing shows how long the list should be.
    """
    if last.links is None:
        return any(others)
    most = max(others, default=math.inf)
    is_in_order = list(last.links) == list(range(len(last.links)))
    return 0 < len(last.links) < most and is_in_order and all(last.links.values())


def _with_links(entry: _Entry) -> Gpu:
    if entry.links is None:
        return entry.gpu
    rates = [rate for rate in entry.links.values() if rate]
    down = [link for link, rate in entry.links.items() if not rate]
    return entry.gpu.model_copy(
        update={"nvlinks": len(rates), "nvlinks_down": down, "nvlink_speed": min(rates, default=None)}
    )


FORMAT = Format("`nvidia-smi nvlink -s`", text=TextOutput(NvlinkReader, _OPENING))
