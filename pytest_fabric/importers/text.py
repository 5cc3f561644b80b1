"""Turns a file's bytes into clean, numbered lines, and reads the numbers and JSON values that tools print."""

import gzip
import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeVar

from pytest_fabric.importers.files import GZIP_MAGIC
from pytest_fabric.importers.model import Unreadable
from pytest_fabric.node.step_log import plain
from pytest_fabric.text import encoding_of, printable, shortened

T = TypeVar("T")

NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?(?:e[+-]?[0-9]{1,2})?"
IS_NUMBER = re.compile(NUMBER).fullmatch

IS_OMISSION = re.compile(
    r"[\s#|(\[<*]{0,80}(?:(?:\. ?){3}|[\N{HORIZONTAL ELLIPSIS}\N{VERTICAL ELLIPSIS}]"
    r"|(?:output |lines )?(?:snip(?:ped)?|truncated|omitted|trimmed|etc)\b)",
    re.IGNORECASE,
).match
"""Whether a line stands for lines that someone left out of a paste, as `...` and `<snip>` do."""

MAX_DOCUMENT_LENGTH = 32 * 2**20
"""The most characters of JSON or XML in one document, which may be all on one line."""
MAX_LINE_LENGTH = 8192
"""Readers of text see only this many characters of a line. No tool's rows come near it."""

_BUFFER_BYTES = 2**16
_MAX_NOTES = 100

_MPI_TAG = r"\[(?:[\w.-]+@)?(?P<mpi>\d+(?:,\d+)?)\](?:\[[^\]\s]+\])?<std(?:out|err)>:"
_MPI_TAGS = re.compile(_MPI_TAG)
# What mpirun, srun, kubectl, torchrun and Ray write before each line, the usual timestamps, and a mail's quote mark.
_PREFIX = re.compile(
    rf"""[ \t]{{0,16}}(?![ \t])(?:{_MPI_TAG}
    | >(?:[ ]|$)
    | (?P<srun>\d{{1,6}}):(?:[ ]|$)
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
HOST_PREFIX = re.compile(r"[ \t]{0,16}(?![ \t])([A-Za-z0-9][\w.-]{0,252}):(?: |$)")
"""The `host: ` that pdsh and clush write before each line. Many ordinary lines match it too."""


class HashingReader(io.RawIOBase):
    """Hashes the bytes as they are read, so the hash is of what was read even if the file then changes."""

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


def decoded_lines(file: HashingReader) -> Iterator[str]:
    """Streams a plain or gzipped file's lines, with their newlines. A line is cut short at MAX_DOCUMENT_LENGTH."""
    stream = io.BufferedReader(file, _BUFFER_BYTES)
    if stream.peek(2).startswith(GZIP_MAGIC):
        unzipped: Any = gzip.GzipFile(fileobj=stream)
        stream = io.BufferedReader(unzipped, _BUFFER_BYTES)
    with io.TextIOWrapper(stream, encoding_of(stream.peek()), errors="replace") as text:
        while line := text.readline(MAX_DOCUMENT_LENGTH):
            rest = line
            while len(rest) >= MAX_LINE_LENGTH and not rest.endswith("\n"):
                rest = text.readline(MAX_LINE_LENGTH)
            yield line


def clean_lines(lines: Iterable[str]) -> Iterator[tuple[int, str, bool]]:
    """Yields each line's number, its text without colours, and whether it is whole.

    A last line without a newline may have been cut short, so it does not count as whole.
    """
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


def split_prefix(line: str) -> tuple[str, str]:
    """Splits a line into the process that a launcher's prefix names, if any, and the text that it printed."""
    writer = ""
    for _ in range(5):  # Prefixes can be nested, such as kubectl's pod and time, then mpirun's tag.
        if not (match := _PREFIX.match(line)):
            break
        line = line[match.end() :]
        if match.lastgroup:
            writer += f"{match[match.lastgroup]} "
        if match.lastgroup == "mpi" and "<std" in line:
            line = _MPI_TAGS.sub("", line)  # mpirun tags every write, and one row takes several writes.
        elif match.lastgroup == "bracketed" and (tag := match[0].strip()) in line:
            line = _without_inner_tags(line, tag)
    return writer, line


def _without_inner_tags(line: str, tag: str) -> str:
    """Removes the tag that MPICH puts before every write. NCCL's messages have the same form, in `1[0] -> 0[0]`."""
    row, *message = line.partition(" NCCL ")
    return re.sub(rf"(?<=\S){re.escape(tag)}(?=\s|$)", "", row) + "".join(message)


def add_note(notes: list[str], number: int, text: str) -> None:
    """Adds a note about a line. A file keeps only its first hundred."""
    if len(notes) < _MAX_NOTES:
        notes.append(f"line {number}: {text}")
    elif len(notes) == _MAX_NOTES:
        notes.append(f"line {number}: further notes are left out")


def rounding_range(printed: str) -> tuple[float, float]:
    """The least and the most that a number may have been before it was rounded."""
    digits, _, exponent = printed.partition("e")
    half = 0.5001 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return max(float(printed) - half, 0.0), float(printed) + half


def pci_address(text: str | None) -> str | None:
    """Spells a PCI address as sysfs does, with four digits of domain. Tools print eight, or upper case."""
    domain, colon, rest = (text or "").lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}" if colon else None


def quoted(line: str) -> str:
    """The text on one short line that is safe to print, for a message or a record."""
    return shortened(printable(" ".join(line[:2000].split())), 200)


def required_field(parent: object, key: str, kind: type[T], line: int) -> T:
    """Like `optional_field`, but raises Unreadable if the field is missing or null."""
    if (value := optional_field(parent, key, kind, line)) is None:
        raise Unreadable(f"the JSON has no `{key}` where one belongs", line)
    return value


def optional_field(parent: object, key: str, kind: type[T], line: int) -> T | None:
    """A JSON object's field, checked for its type. Errors never show the value, which may be a secret."""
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
