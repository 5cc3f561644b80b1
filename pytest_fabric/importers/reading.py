"""Finds every tool's output in a file, in one pass, by its content."""

import re
import stat
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_fabric.importers import documents
from pytest_fabric.importers.formats import perftest, step_logs
from pytest_fabric.importers.formats.ibstat import IbstatReader
from pytest_fabric.importers.formats.nccl_tests import text_output as nccl_tests
from pytest_fabric.importers.formats.nvbandwidth import text_output as nvbandwidth
from pytest_fabric.importers.formats.nvidia_smi_topo import TopoReader
from pytest_fabric.importers.model import Content, CopyRun, Hardware, PerftestRun, Unreadable
from pytest_fabric.importers.text import HOST_PREFIX, LONGEST_LINE, HashedFile, decoded_lines, numbered, without_prefix

_HARDWARE_OPENING = r"\s*(?:\[4m)?GPU0\s|\s*CA '|\s*ibpanic:"
_OPENS = re.compile(
    "|".join([nccl_tests.OPENING, nvbandwidth.OPENING, perftest.OPENING, documents.OPENING, _HARDWARE_OPENING])
).match
_HAS_FAILED = re.compile(f"{nccl_tests.FAILURE}|{step_logs.FAILURE}|found NaN in local").search
_EXPECTED = (
    "expected the output of nccl-tests, nvbandwidth, perftest, `nvidia-smi topo -m`, `nvidia-smi -q -x` or ibstat, "
    "or the steps of Megatron or NeMo"
)
_LOOKALIKES = {
    "this is Slurm's topology.conf, which describes a cluster and measures nothing": r"\s*(?:Switch|Block)Name=",
    "this is a copy of /sys/class/infiniband, whose ports `ibstat` prints": r'.{0,200}"[^"/]+/ports/\d+/',
}
_LINES_SEARCHED_FOR_LOOKALIKES = 200


@dataclass(frozen=True)
class ReadFile:
    sha256: str
    size: int
    contents: list[Content]
    notes: list[str]
    """What was recognised and passed over, each with its line."""


def read_file(path: Path) -> ReadFile:
    """Raises Unreadable, and nothing else."""
    notes: list[str] = []
    try:
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise Unreadable("it is not a plain file")
        with path.open("rb") as file:
            hashed = HashedFile(file)
            contents = _read(decoded_lines(hashed), notes)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise Unreadable(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return ReadFile(hashed.hash.hexdigest(), hashed.size, contents, notes)


def read_lines(lines: Iterable[str]) -> list[Content]:
    """For a live tool's output. The lines may have their newlines; a last line without one may be cut short."""
    return _read(lines, [])


class _Writer:
    """One process's lines. Under a launcher those of several are mixed, and must not fill each other's tables."""

    def __init__(self, host: str | None, notes: list[str]) -> None:
        self._host = host
        self._documents = documents.DocumentReader(notes)
        self._collectives = nccl_tests.NcclTestsReader(notes)
        self._steps = step_logs.StepLogReader(notes)
        self._readers = (
            self._collectives,
            self._steps,
            nvbandwidth.NvbandwidthReader(notes),
            perftest.PerftestReader(notes),
        )
        self._hardware = (TopoReader(), IbstatReader())

    def speaks_for_a_job(self) -> bool:
        return bool(self._collectives.runs or self._steps.logs)

    def overhear(self, number: int, failure: str) -> None:
        """One rank prints a job's figures, and any may print why they stopped."""
        self._collectives.overhear(failure)
        self._steps.feed(number, failure)

    def feed(self, number: int, line: str, is_whole: bool) -> None:
        self._documents.feed(number, line)
        if len(line) > LONGEST_LINE:
            line, is_whole = line[:LONGEST_LINE], False
        for reader in self._readers:
            reader.feed(number, line, is_whole)
        for hardware in self._hardware:
            hardware.feed(number, line)

    def finish(self) -> list[Content]:
        contents = [content for reader in (self._documents, *self._readers) for content in reader.finish()]
        contents += [content for hardware in self._hardware for content in hardware.finish()]
        for content in contents:
            if isinstance(content, Hardware | PerftestRun):
                content.host = self._host
            elif isinstance(content, CopyRun):
                content.devices = [replace(device, host=device.host or self._host) for device in content.devices]
        return contents


def _opens(line: str) -> bool:
    return bool(_OPENS(line, 0, LONGEST_LINE)) or any(map(line.__contains__, step_logs.MARKS.values()))


def _names_a_host(prefix: re.Match[str]) -> bool:
    """`word: ` does once some tool's first line has followed it, unless the word is part of that line."""
    return prefix[1] != "global_step" and _opens(without_prefix(prefix.string[prefix.end() :])[1])


def _read(lines: Iterable[str], notes: list[str]) -> list[Content]:
    writers: dict[str, _Writer] = {}
    hosts: set[str] = set()
    latest = None
    refusal = None
    for number, whole_line, is_whole in numbered(lines):
        name, line = without_prefix(whole_line)
        host = None
        if (match := HOST_PREFIX.match(line)) and (match[1] in hosts or _names_a_host(match)):
            hosts.add(host := match[1])
            inner, line = without_prefix(line[match.end() :])
            name += f"{host} {inner}"
        if name not in writers and _opens(line):
            writers[name] = _Writer(host, notes)
        if writer := writers.get(name):
            writer.feed(number, line, is_whole)
        if writer and writer.speaks_for_a_job():
            latest = writer
        elif latest and _HAS_FAILED(line, 0, LONGEST_LINE):
            latest.overhear(number, line[:LONGEST_LINE])
        if number <= _LINES_SEARCHED_FOR_LOOKALIKES and refusal is None:
            refusal = _lookalike(number, line[:LONGEST_LINE])
    contents = [content for writer in writers.values() for content in writer.finish()]
    if not contents:
        raise refusal or Unreadable(f"nothing in it is recognised: {_EXPECTED}", 1)
    return sorted(contents, key=lambda content: content.line)


def _lookalike(number: int, line: str) -> Unreadable | None:
    what = next((what for what, pattern in _LOOKALIKES.items() if re.match(pattern, line)), None)
    return Unreadable(f"{what}: {_EXPECTED}", number) if what else None
