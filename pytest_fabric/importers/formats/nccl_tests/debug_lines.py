"""Reads, from the lines that NCCL_DEBUG=INFO prints, how each rank of a run reached the other nodes."""

import re
import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from typing import NamedTuple

from pytest_fabric.evidence.records import NcclChannel
from pytest_fabric.importers.formats.base import FileReader
from pytest_fabric.importers.formats.nccl_tests.run import CollectiveRun
from pytest_fabric.importers.model import Content, LoggedDevice
from pytest_fabric.node.devices.nccl_logging import NcclLog

_WRITER = re.compile(r":(\d{1,10}):\d+ \[(-?\d{1,6})\] (?=NCCL INFO )")
_IS_ABOUT_PATHS = re.compile(r" via |Using network|NET/(?:IB|Socket) : ").search
_CELL = re.compile(r"N/A|-?[\d.]+")

_Process = tuple[str, int | None]
"""A host, without its domain, and a process id."""


class _Line(NamedTuple):
    number: int
    device: int
    message: str


class DebugLinesReader(FileReader):
    """Every rank prints these lines, under its own prefix, and buffering can put them before or after the table.

    They are therefore kept until the end of the file, and then matched with the ranks by host and process id.
    """

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int], list[_Line]] = defaultdict(list)
        """By the word that ends with the host, and by process id."""

    def feed(self, number: int, line: str) -> bool:
        if "NCCL INFO " not in line or not (writer := _WRITER.search(line)):
            return False
        if _IS_ABOUT_PATHS(message := line[writer.end() :]):
            host = line[: writer.start()].rpartition(" ")[2]
            self._lines[host, int(writer[1])].append(_Line(number, int(writer[2]), sys.intern(f"{message}\n")))
        return True

    def add_to(self, contents: list[Content]) -> None:
        runs = [content for content in contents if isinstance(content, CollectiveRun)] if self._lines else []
        lines_of_runs: list[dict[_Process, list[_Line]]] = [defaultdict(list) for _ in runs]
        runs_of: dict[_Process, list[int]] = defaultdict(list)
        for place, run in enumerate(runs):
            for process in {_process_of(rank) for rank in run.ranks}:
                runs_of[process].append(place)
        for (text, pid), lines in self._lines.items():
            if found := next(((host, pid) for host in _possible_hosts(text) if (host, pid) in runs_of), None):
                places = runs_of[found]
                for line in lines:
                    # In a container, every run can have the same process ids. A line is the latest such run's.
                    started = bisect_right(places, line.number, key=lambda place: runs[place].line)
                    lines_of_runs[places[max(started - 1, 0)]][found].append(line)
        for run, by_process in zip(runs, lines_of_runs, strict=True):
            _add_channels(run, by_process)


def _add_channels(run: CollectiveRun, by_process: dict[_Process, list[_Line]]) -> None:
    on_host: dict[str | None, set[int]] = defaultdict(set)
    for number, rank in enumerate(run.ranks):
        on_host[rank.host].add(number)
    ranks_in = Counter(map(_process_of, run.ranks))
    for number, rank in enumerate(run.ranks):
        process, log, has_connection = _process_of(rank), NcclLog(), False
        for line in sorted(by_process[process]):
            is_connection = " via " in line.message
            # A process with several GPUs lists its NICs once, and each GPU's connections under that GPU's number.
            if not is_connection or ranks_in[process] == 1 or line.device == rank.index:
                log.feed(line.message)
                has_connection = has_connection or is_connection
        if has_connection:
            run.channels[number] = [NcclChannel(**path) for path in log.channels(on_host[rank.host])]


def _process_of(rank: LoggedDevice) -> _Process:
    return (rank.host or "localhost").partition(".")[0], rank.pid


def _possible_hosts(text: str) -> list[str]:
    """A message that interrupts a row follows the row's last cell without a space, as in `0gpu07`."""
    cell = _CELL.match(text)
    return [text[at:].partition(".")[0] for at in range(cell.end() + 1 if cell else 1)]
