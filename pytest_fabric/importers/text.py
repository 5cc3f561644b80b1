"""Lines, numbers and JSON values."""

import codecs
import gzip
import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeVar

from pytest_fabric.importers.model import Content, Unreadable
from pytest_fabric.node.step_log import plain

LONGEST_DOCUMENT = 32 * 2**20
"""In characters, for JSON and XML, which may be all on one line."""
LONGEST_LINE = 8192
"""The readers of text see no more of a line. No tool's rows come near it."""

_MPI_TAG = r"\[(?P<mpi>\d+(?:,\d+)?)\](?:\[[^\]\s]+\])?<std(?:out|err)>:"
_MPI_TAGS = re.compile(_MPI_TAG)
_PREFIX = re.compile(
    rf"""(?:{_MPI_TAG}
    | [ ]{{0,6}}(?P<srun>\d{{1,6}}):(?:[ ]|$)
    | \[(?P<bracketed>pod/[^\]\s]+|(?:rank|default)?\d+)\](?::|[ ]|$)
    | \((?P<ray>[\w.-]+,?[ ]pid=\d+)[^)]*\)[ ]?
    | (?:\d{{4}}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?(?:[ ]std(?:out|err)[ ]F)?
       | \[(?:\d{{4}}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?Z?\]
       | [A-Z][a-z]{{2}}[ ][ \d]\d[ ]\d\d:\d\d:\d\d(?:[.]\d+)?
       | (?:[A-Z][a-z]{{2}}[ ]){{2}}[ \d]\d[ ]\d\d:\d\d:\d\d[ ]\d{{4}}(?=\[)
      )(?:[ ]|$|(?=\[))
    )""",
    re.VERBOSE,
)
HOST_PREFIX = re.compile(r"([A-Za-z0-9][\w.-]{0,252}):(?: |$)")
"""As pdsh and clush write it. Many an ordinary line starts that way too."""


class HashedFile(io.RawIOBase):
    """Hashes the bytes as they are read, so the hash holds even if the file then changes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.hash = hashlib.sha256()
        self.size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self.hash.update(data)
        self.size += len(data)
        return len(data)


def decoded_lines(file: HashedFile) -> Iterator[str]:
    """With their newlines, whichever kind the file has. A line is cut short after LONGEST_DOCUMENT."""
    buffered = io.BufferedReader(file, 2**16)
    stream: Any = gzip.GzipFile(fileobj=buffered) if buffered.peek(2).startswith(b"\x1f\x8b") else buffered
    with io.TextIOWrapper(stream, _encoding(stream.peek(8)[:8]), errors="replace") as text:
        while line := text.readline(LONGEST_DOCUMENT):
            rest = line
            while len(rest) >= LONGEST_LINE and not rest.endswith("\n"):
                rest = text.readline(LONGEST_LINE)
            yield line


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high, low in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if any(low) and not any(high) and len(start) > 1:
            return encoding
    return "utf-8"


def numbered(lines: Iterable[str]) -> Iterator[tuple[int, str, bool]]:
    """Each line's number, its plain text, and whether it surely is whole: the last needs its newline for that."""
    number, held = 0, ""
    for line in lines:
        if number:
            yield number, _cleaned(held), True
        number, held = number + 1, line
    if number:
        yield number, _cleaned(held), held.endswith(("\n", "\r"))


def _cleaned(line: str) -> str:
    line = line.rstrip("\r\n")
    if "\x1b" in line:
        line = plain(line)
    if not line.isascii():
        line = line.replace("\N{BYTE ORDER MARK}", "").replace("\N{NO-BREAK SPACE}", " ")
    return line


def without_prefix(line: str) -> tuple[str, str]:
    """Who wrote the line, as far as a launcher says, and what they wrote."""
    writer = ""
    for _ in range(4):  # Launchers nest: kubectl's name and time, then mpirun's tag.
        if not (match := _PREFIX.match(line)):
            break
        line = line[match.end() :]
        if match.lastgroup:
            writer += f"{match[match.lastgroup]} "
        if match.lastgroup == "mpi" and "<std" in line:
            line = _MPI_TAGS.sub("", line)  # It tags each write, and a row takes several.
    return writer, line


NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?(?:e[+-]?[0-9]{1,2})?"
IS_NUMBER = re.compile(NUMBER).fullmatch

T = TypeVar("T")


class Reader:
    """Takes one writer's lines in turn. `is_whole` is false for a last line that may have been cut short."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes

    def feed(self, number: int, line: str, is_whole: bool = True) -> None:
        raise NotImplementedError

    def finish(self) -> list[Content]:
        raise NotImplementedError


def note(notes: list[str], number: int, text: str) -> None:
    most = 100
    if len(notes) <= most:
        notes.append(f"line {number}: {text if len(notes) < most else 'further notes are left out'}")


def bounds(printed: str) -> tuple[float, float]:
    """The least and the most that a number may have been before it was rounded."""
    digits, _, exponent = printed.partition("e")
    half = 0.5001 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return max(float(printed) - half, 0.0), float(printed) + half


def quoted(line: str) -> str:
    """Short, and safe to print."""
    return "".join(each if each.isprintable() else "?" for each in " ".join(line[:2000].split())[:200])


def member(parent: object, key: str, kind: type[T], line: int) -> T:
    """The message never shows the value, which may be a secret from the environment."""
    if (value := optional(parent, key, kind, line)) is None:
        raise Unreadable(f"the JSON has no `{key}` where one belongs", line)
    return value


def optional(parent: object, key: str, kind: type[T], line: int) -> T | None:
    if not isinstance(parent, dict):
        raise Unreadable(f"the JSON has no object where `{key}` belongs", line)
    value: Any = parent.get(key)
    if value is None:
        return None
    if kind is float and type(value) is int and abs(value) < 1e19:
        value = float(value)
    if type(value) is not kind or (isinstance(value, int | float) and not 0 <= value < 1e19):
        names: dict[type, str] = {str: "text", list: "a list", dict: "an object", int: "a count"}
        raise Unreadable(f"the JSON's `{key}` is not {names.get(kind, 'a number of zero or more')}", line)
    found: T = quoted(value) if isinstance(value, str) else value  # type: ignore[assignment]
    return found
