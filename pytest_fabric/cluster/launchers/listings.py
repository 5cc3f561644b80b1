"""Reading the small text files that list hosts and switches, however an editor saved them."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_fabric.errors import InputError

_MAX_MIB = 8


def read_listing(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read((_MAX_MIB << 20) + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if len(content) > _MAX_MIB << 20:
        raise InputError(f"{path} is larger than the limit of {_MAX_MIB} MiB")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A comment may be in any encoding. A name that is not ASCII is refused later, with its line.
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that hold more than a comment."""
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if content := line.partition("#")[0].strip():
            yield number, content


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
