"""Reads a file in one pass, and finds the output of every known tool in it."""

import re
import stat
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.importers import documents
from pytest_fabric.importers.commands import Captions, Command, heading_hosts, read_command
from pytest_fabric.importers.formats import FORMATS
from pytest_fabric.importers.formats.base import Reader
from pytest_fabric.importers.formats.dcgm_diag import diagnostics_without_result
from pytest_fabric.importers.model import Content, Unreadable
from pytest_fabric.importers.text import (
    HOST_PREFIX,
    IS_OMISSION,
    MAX_LINE_LENGTH,
    HashingReader,
    clean_lines,
    decoded_lines,
    split_prefix,
)
from pytest_fabric.importers.unread import IS_UNREAD_DIAGNOSTIC, UnreadParts

_TEXT_OUTPUTS = [each.text for each in FORMATS if each.text]
_OPENS = re.compile("|".join([documents.OPENING, *(each.opening for each in _TEXT_OUTPUTS if each.opening)])).match
_MARKS = [mark for each in _TEXT_OUTPUTS for mark in each.marks]
_HAS_FAILED = re.compile("|".join(each.failure for each in _TEXT_OUTPUTS if each.failure)).search
_STARTS_WITH_LABEL = re.compile("|".join(each.labels for each in _TEXT_OUTPUTS if each.labels)).match
_EXPECTED = f"expected the output of {', '.join(each.title for each in FORMATS[:-1])} or {FORMATS[-1].title}"

# Files that people import by mistake. If nothing in a file is recognised, the error says which of these it is.
_UNSUPPORTED = {
    "this is a binary file": r".*\0",
    "this is NCCL's debug log, which is read only in one file with the output of nccl-tests": r".{0,300} NCCL INFO ",
    "this is Slurm's topology.conf, which describes a cluster and measures nothing": r"\s*(?:Switch|Block)Name=",
    "this is a copy of /sys/class/infiniband, whose ports `ibstat` prints": r'.{0,200}"[^"/]+/ports/\d+/',
}
_LINES_SEARCHED_FOR_UNSUPPORTED = 200
_ASK_FOR_UNFOLDED = "Ask for it with each node's name before its lines, without `dshbak -c` or `clush -b`"


@dataclass(frozen=True)
class ParsedFile:
    sha256: str
    size: int
    contents: list[Content]
    """It is empty only if the file is in a known format that is not read."""
    notes: list[str]
    """Remarks about what was recognised but not used, each with its line."""
    unread: UnreadParts


def read_file(path: Path) -> ParsedFile:
    """Raises Unreadable for any file that cannot be used, and no other error."""
    parser = _Parser()
    try:
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise Unreadable("it is not a plain file")
        with path.open("rb") as file:
            hashed = HashingReader(file)
            contents = parser.parse(decoded_lines(hashed))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise Unreadable(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return ParsedFile(hashed.hash.hexdigest(), hashed.size, contents, parser.notes, parser.unread)


def read_lines(lines: Iterable[str]) -> list[Content]:
    """Reads the output of a tool that a live run started. A last line without its newline may have been cut short."""
    parser = _Parser()
    if not (contents := parser.parse(lines)):
        raise refusal_of_unread_format(parser.unread)
    return contents


def refusal_of_unread_format(unread: UnreadParts) -> Unreadable:
    """Returns the error for a file that has nothing but a known format that is not read."""
    return next(Unreadable(part.format.description, part.first) for part in unread.parts if part.format)


class _ProcessOutput:
    """The readers for one process's lines.

    A launcher mixes the lines of many processes. They are read apart, so that one's rows never enter another's table.
    """

    def __init__(self, host: str | None, notes: list[str]) -> None:
        self._host = host
        self._documents = documents.DocumentReader(notes)
        self._readers = [each.reader(notes) for each in _TEXT_OUTPUTS]
        self._last_readers: list[Reader] = []
        """The readers that claimed the last line that was not blank."""

    def feed_prefix(self, number: int, prefix: str) -> None:
        for reader in self._readers:
            reader.feed_prefix(number, prefix)

    def job_formats(self) -> list[str]:
        return [name for reader in self._readers for name in reader.job_formats()]

    def feed(self, number: int, line: str, is_whole: bool) -> bool:
        """Returns whether any reader claimed the line."""
        is_read = self._documents.feed(number, line)
        if len(line) > MAX_LINE_LENGTH:
            line, is_whole = line[:MAX_LINE_LENGTH], False
        if self._last_readers and IS_OMISSION(line):
            for reader in self._last_readers:
                reader.feed_omission(number)
        claimed = [reader for reader in self._readers if reader.feed(number, line, is_whole)]
        if line.strip():
            self._last_readers = claimed
        return is_read or bool(claimed) or _has_mark(line)

    def feed_failure_of_other_rank(self, number: int, line: str) -> bool:
        answers = [reader.feed_failure_of_other_rank(number, line) for reader in self._readers]
        return any(answers)

    def finish(self, commands: list[Command]) -> list[Content]:
        contents = [content for reader in (self._documents, *self._readers) for content in reader.finish()]
        for content in contents:
            if above := bisect_right(commands, content.line, key=lambda command: command.line):
                content.command = commands[above - 1]
            content.resolve_hosts(self._host)
        return contents


def _has_mark(line: str) -> bool:
    return any(map(line.__contains__, _MARKS))


def _starts_known_output(line: str) -> bool:
    return bool(_OPENS(line, 0, MAX_LINE_LENGTH)) or _has_mark(line)


def _is_host_prefix(prefix: re.Match[str]) -> bool:
    """`word: ` is taken for a host if a tool's first line follows it, unless the tool prints that word itself."""
    if _STARTS_WITH_LABEL(prefix.string):
        return False
    return _starts_known_output(split_prefix(prefix.string[prefix.end() :])[1])


class _Parser:
    """Gives each line of one file to the readers of the process that printed it."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.unread = UnreadParts()
        self._processes: dict[str, _ProcessOutput] = {}
        self._ended: list[_ProcessOutput] = []
        self._prompt_host: str | None = None
        self._file_readers = [each.file_reader() for each in _TEXT_OUTPUTS if each.file_reader]
        self._hosts: set[str] = set()
        self._commands: list[Command] = []
        self._captions = Captions()
        self._last_command_line = 0
        self._last_lines: deque[str] = deque(maxlen=3)
        self._latest_jobs: dict[str, _ProcessOutput] = {}
        """For each format, the process that printed last among those with a job in it."""

    def parse(self, lines: Iterable[str]) -> list[Content]:
        refusal, number = None, 0
        for number, prefixed_line, is_whole in clean_lines(lines):
            writer, host, line = self._split(prefixed_line)
            is_read = self._feed(writer, host, number, prefixed_line.removesuffix(line), line, is_whole)
            line = line[:MAX_LINE_LENGTH]
            if self._feed_command(number, line):
                self.unread.add_command(self._commands[-1])
                self._captions.add(number, self._commands[-1].host or line)
            # A reader may claim any line that looks like its own, such as a row of another tool's table.
            elif is_read and not IS_UNREAD_DIAGNOSTIC(line):
                self.unread.add_read_line()
                self._captions.add_read_line()
            else:
                self._captions.add(number, line)
                self.unread.add_unread_line(number, line)
            if number <= _LINES_SEARCHED_FOR_UNSUPPORTED and refusal is None:
                refusal = _unsupported_format(number, line)
        processes = [*self._ended, *self._processes.values()]
        contents = [content for process in processes for content in process.finish(self._commands)]
        if not (contents or any(part.format for part in self.unread.parts)):
            what = "nothing in it is recognised" if number else "it is empty, which shows nothing"
            raise refusal or Unreadable(f"{what}: {_EXPECTED}", 1)
        contents += diagnostics_without_result(self._commands, contents)
        contents.sort(key=lambda content: content.line)
        for content in contents:
            content.captions = self._captions.above(content.line)
        for reader in self._file_readers:
            reader.add_to(contents)
        return contents

    def _split(self, prefixed_line: str) -> tuple[str, str | None, str]:
        """Returns the process that the line's prefixes name, the host among them, and the text after them."""
        writer, line = split_prefix(prefixed_line)
        if not ((match := HOST_PREFIX.match(line)) and (match[1] in self._hosts or _is_host_prefix(match))):
            return writer, None, line
        self._hosts.add(host := match[1])
        inner, line = split_prefix(line[match.end() :])
        return f"{writer}{host} {inner}", host, line

    def _feed(self, writer: str, host: str | None, number: int, prefix: str, line: str, is_whole: bool) -> bool:
        if writer not in self._processes and _starts_known_output(line):
            self._processes[writer] = _ProcessOutput(host, self.notes)
        process = self._processes.get(writer)
        if process and prefix:
            process.feed_prefix(number, prefix)
        is_read = bool(process and process.feed(number, line, is_whole))
        line = line[:MAX_LINE_LENGTH]
        # One rank prints a job's figures, but any rank may print why the job stopped.
        if process:
            self._latest_jobs.update(dict.fromkeys(process.job_formats(), process))
        others = dict.fromkeys(job for job in self._latest_jobs.values() if job is not process)
        if others and _HAS_FAILED(line):
            for job in others:
                if job.feed_failure_of_other_rank(number, line):
                    is_read = True
        for reader in self._file_readers:
            if is_whole and reader.feed(number, line):
                is_read = True
        return is_read

    def _feed_command(self, number: int, line: str) -> bool:
        """Keeps the line if it is a command line or continues one, and returns whether it is."""
        self._last_lines.append(line)
        if hosts := heading_hosts(self._last_lines):
            if "[" in hosts or "," in hosts:
                raise Unreadable(f"this output is folded for several nodes. {_ASK_FOR_UNFOLDED}", number - 1)
            self._commands.append(Command(number, "", hosts, is_host_heading=True))
        elif self._commands and self._commands[-1].is_continued and number == self._last_command_line + 1:
            self._commands[-1] = self._commands[-1].continued_with(line)
        elif command := read_command(number, line):
            self._commands.append(command)
        else:
            return False
        self._last_command_line = number
        if (host := self._commands[-1].prompt_host) and host != self._prompt_host:
            # Another host's output gets new readers, or its devices could be added to the list above it.
            if self._prompt_host:
                self._ended += self._processes.values()
                self._processes, self._latest_jobs = {}, {}
            self._prompt_host = host
        return True


def _unsupported_format(number: int, line: str) -> Unreadable | None:
    what = next((what for what, pattern in _UNSUPPORTED.items() if re.match(pattern, line)), None)
    return Unreadable(f"{what}: {_EXPECTED}", number) if what else None
