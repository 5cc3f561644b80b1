"""Reads the text of a threshold file, however an editor saved it."""

import re
from pathlib import Path

from pytest_fabric.errors import InputError
from pytest_fabric.text import decoded

MAX_BYTES = 256 * 1024


def read_text(path: Path) -> str:
    """Returns the text with plain newlines, and without spaces at the ends of lines."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: not a regular file. Name a YAML threshold file.")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB for a threshold file.")
    text = decoded(content)
    if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:
        raise InputError(f"{path}: not text, or not in a known encoding. Save it as UTF-8.")
    return "\n".join(line.rstrip(" \t") for line in re.split(r"\r*\n|\r", text))
