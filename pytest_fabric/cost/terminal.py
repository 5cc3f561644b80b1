"""Lays out a comparison for the terminal."""

import unicodedata

from pytest_fabric.cost.comparison import Comparison
from pytest_fabric.cost.wording import breakdown, conclusions, heading, inputs, ranking, unranked


def describe(comparison: Comparison) -> str:
    parts = [[heading(comparison)]]
    if comparison.ranked:
        parts += [_table(ranking(comparison)), _table(breakdown(comparison)), list(inputs(comparison))]
    if comparison.unranked:
        parts.append(unranked(comparison))
    parts.append(list(conclusions(comparison)))
    return "\n\n".join("\n".join(map(_visible, lines)) for lines in parts)


def _visible(text: str) -> str:
    """Escapes control characters, so that a name or a log's text cannot move the cursor or start a line."""
    return "".join(character if _is_harmless(character) else ascii(character)[1:-1] for character in text)


def _is_harmless(character: str) -> bool:
    """Allows printable characters, special spaces, and the joiners that Persian and emoji need."""
    return character.isprintable() or unicodedata.category(character) == "Zs" or character in "\u200c\u200d"


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _table(rows: list[list[str]]) -> list[str]:
    rows = [list(map(_visible, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first, *rest in rows:
        cells = (" " * (width - _width(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True))
        lines.append("  ".join([first + " " * (widths[0] - _width(first)), *cells]).rstrip())
    return lines
