"""Builds a threshold file key by key, and writes it as YAML with comments."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.errors import InputError

Keys = tuple[str, ...]

_PLAIN = re.compile(r"(?!null$)\w([\w ./%+-]*[\w%])?", re.ASCII | re.IGNORECASE)


@dataclass
class Draft:
    """The content of a threshold file that `init` is going to write."""

    content: dict[str, Any]
    comments: dict[Keys, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Remarks that are both printed and written at the top of the file."""

    def put(self, keys: Keys, value: object, comment: str | None = None) -> None:
        section = self.content
        for key in keys[:-1]:
            section = section.setdefault(key, {})
        section[keys[-1]] = value
        if comment:
            self.comments[keys] = comment

    def thresholds(self) -> Thresholds:
        return Thresholds.model_validate(as_text(self.content))

    def text(self, *heading: str) -> str:
        head = [*heading, *(f"Note: {note}" for note in self.notes)]
        return "\n".join([*map(comment_of, head), *self._lines(as_text(self.content), ())]) + "\n"

    def _lines(self, section: dict[str, Any], above: Keys) -> Iterator[str]:
        for key, value in section.items():
            keys, start = (*above, key), f"{'  ' * len(above)}{_scalar(key)}:"
            if not isinstance(value, dict):
                written = f"[{', '.join(map(_scalar, value))}]" if isinstance(value, list) else _scalar(value)
                comment = self.comments.get(keys)
                yield f"{start} {written}" + (f"  {comment_of(comment)}" if comment else "")
            elif value:
                yield from [start] if above else ["", start]
                yield from self._lines(value, keys)


def as_text(value: Any) -> Any:
    """Turns every value into a string, which is how the schema gets them from a file.

    A list of one becomes its item.
    """
    if isinstance(value, dict):
        return {key: as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return as_text(value[0]) if len(value) == 1 else list(map(as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def on_one_line(text: str) -> str:
    """Escapes unprintable characters, so that a line break in a host's name cannot end a comment or start a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def comment_of(text: str) -> str:
    return f"# {on_one_line(text)}".rstrip()


def _scalar(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else yaml.safe_dump(text, default_style='"', width=math.inf).rstrip("\n")


def load_text(text: str) -> Thresholds:
    """Loads the text as a run would load the file. Raises InputError if it is not valid."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "fabric.yaml")
        path.write_bytes(text.encode())
        try:
            return load_thresholds(path)
        except InputError as error:
            raise InputError(f"the file would not be valid: {str(error).replace(f'{path}:', 'line ')}") from None
