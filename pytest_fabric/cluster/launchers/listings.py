"""Reads the small text files that list hosts and switches, however an editor saved them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_fabric.errors import InputError
from pytest_fabric.text import decoded

MAX_MIB = 8


def read_listing(path: Path, max_mib: int = MAX_MIB) -> str:
    try:
        with path.open("rb") as file:
            content = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if len(content) > max_mib << 20:
        raise InputError(f"{path} is larger than the limit of {max_mib} MiB")
    text = decoded(content)
    if "\0" in text:
        raise InputError(f"{path} is not text, or not in a known encoding. Save it as UTF-8")
    return text


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line's number and its text without the comment. Lines with nothing else are skipped."""
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if content := line.partition("#")[0].strip():
            yield number, content


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts the place, such as FILE:LINE, before the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
