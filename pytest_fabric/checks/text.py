"""The text of a threshold file, however an editor saved it."""

import codecs
import re
from pathlib import Path

from pytest_fabric.errors import InputError

MAX_BYTES = 256 * 1024

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: not a regular file. Name a YAML threshold file.")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB for a threshold file.")
    try:
        text = _decode(content)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not text (bad byte at offset {error.start}). Save it as UTF-8.") from None
    return "\n".join(line.rstrip(" \t") for line in re.split(r"\r*\n|\r", text))


def _decode(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return content.decode(encoding)
    if b"\0" in content[:2]:
        return content.decode("utf-16-be" if content[0] == 0 else "utf-16-le")
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        # Windows' "ANSI". A wrong guess cannot change a limit: the only non-ASCII sign in one is the micro.
        return content.decode("cp1252")
