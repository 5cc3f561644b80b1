"""Reads a file in one pass, and finds the output of every known tool in it."""

import re
import stat
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.importers import documents
from pytest_fabric.importers.formats import FORMATS
from pytest_fabric.importers.model import Content, Unreadable
from pytest_fabric.importers.text import (
    HOST_PREFIX,
    MAX_LINE_LENGTH,
    HashingReader,
    clean_lines,
    decoded_lines,
    split_prefix,
)

_TEXT_OUTPUTS = [each.text for each in FORMATS if each.text]
_OPENS = re.compile("|".join([documents.OPENING, *(each.opening for each in _TEXT_OUTPUTS if each.opening)])).match
_MARKS = [mark for each in _TEXT_OUTPUTS for mark in each.marks]
_HAS_FAILED = re.compile("|".join(each.failure for each in _TEXT_OUTPUTS if each.failure)).search
_EXPECTED = f"expected the output of {', '.join(each.title for each in FORMATS[:-1])} or {FORMATS[-1].title}"

# Files that people import by mistake. If nothing in a file is recognised, the error says which of these it is.
_UNSUPPORTED = {
    "this is a binary file": r".*\0",
    "this is Slurm's topology.conf, which describes a cluster and measures nothing": r"\s*(?:Switch|Block)Name=",
    "this is a copy of /sys/class/infiniband, whose ports `ibstat` prints": r'.{0,200}"[^"/]+/ports/\d+/',
}
_LINES_SEARCHED_FOR_UNSUPPORTED = 200


@dataclass(frozen=True)
class ParsedFile:
    sha256: str
    size: int
    contents: list[Content]
    notes: list[str]
    """Remarks about what was recognised but not used, each with its line."""


def read_file(path: Path) -> ParsedFile:
    """Raises Unreadable for any file that cannot be used, and no other error."""
    notes: list[str] = []
    try:
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise Unreadable("it is not a plain file")
        with path.open("rb") as file:
            hashed = HashingReader(file)
            contents = _read(decoded_lines(hashed), notes)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise Unreadable(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return ParsedFile(hashed.hash.hexdigest(), hashed.size, contents, notes)


def read_lines(lines: Iterable[str]) -> list[Content]:
    """Reads the output of a tool that a live run started. A last line without its newline may have been cut short."""
    return _read(lines, [])


class _ProcessOutput:
    """The readers for one process's lines.

    A launcher mixes the lines of many processes. They are read apart, so that one's rows never enter another's table.
    """

    def __init__(self, host: str | None, notes: list[str]) -> None:
        self._host = host
        self._documents = documents.DocumentReader(notes)
        self._readers = [each.reader(notes) for each in _TEXT_OUTPUTS]
        self.has_found_job = False

    def feed(self, number: int, line: str, is_whole: bool) -> None:
        self._documents.feed(number, line)
        if len(line) > MAX_LINE_LENGTH:
            line, is_whole = line[:MAX_LINE_LENGTH], False
        for reader in self._readers:
            reader.feed(number, line, is_whole)
        self.has_found_job = self.has_found_job or any(reader.has_found_job() for reader in self._readers)

    def feed_failure_of_other_rank(self, number: int, line: str) -> None:
        for reader in self._readers:
            reader.feed_failure_of_other_rank(number, line)

    def finish(self) -> list[Content]:
        contents = [content for reader in (self._documents, *self._readers) for content in reader.finish()]
        for content in contents:
            content.resolve_hosts(self._host)
        return contents


def _starts_known_output(line: str) -> bool:
    return bool(_OPENS(line, 0, MAX_LINE_LENGTH)) or any(map(line.__contains__, _MARKS))


def _is_host_prefix(prefix: re.Match[str]) -> bool:
    """`word: ` is taken for a host if a tool's first line follows it. NeMo's own lines start with `global_step: `."""
    return prefix[1] != "global_step" and _starts_known_output(split_prefix(prefix.string[prefix.end() :])[1])


def _read(lines: Iterable[str], notes: list[str]) -> list[Content]:
    processes: dict[str, _ProcessOutput] = {}
    hosts: set[str] = set()
    latest_job = None
    refusal = None
    for number, prefixed_line, is_whole in clean_lines(lines):
        name, line = split_prefix(prefixed_line)
        host = None
        if (match := HOST_PREFIX.match(line)) and (match[1] in hosts or _is_host_prefix(match)):
            hosts.add(host := match[1])
            inner, line = split_prefix(line[match.end() :])
            name += f"{host} {inner}"
        if name not in processes and _starts_known_output(line):
            processes[name] = _ProcessOutput(host, notes)
        if process := processes.get(name):
            process.feed(number, line, is_whole)
        # One rank prints a job's figures, but any rank may print why the job stopped.
        if process and process.has_found_job:
            latest_job = process
        elif latest_job and _HAS_FAILED(line, 0, MAX_LINE_LENGTH):
            latest_job.feed_failure_of_other_rank(number, line[:MAX_LINE_LENGTH])
        if number <= _LINES_SEARCHED_FOR_UNSUPPORTED and refusal is None:
            refusal = _unsupported_format(number, line[:MAX_LINE_LENGTH])
    contents = [content for process in processes.values() for content in process.finish()]
    if not contents:
        raise refusal or Unreadable(f"nothing in it is recognised: {_EXPECTED}", 1)
    return sorted(contents, key=lambda content: content.line)


def _unsupported_format(number: int, line: str) -> Unreadable | None:
    what = next((what for what, pattern in _UNSUPPORTED.items() if re.match(pattern, line)), None)
    return Unreadable(f"{what}: {_EXPECTED}", number) if what else None
