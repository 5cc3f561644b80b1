"""Slurm's lists of names, such as `login,gpu[01-16,20]`. ClusterShell would sort them and drop duplicates."""

import itertools
import math
import re

from pytest_fabric.errors import InputError

_ENTRY = re.compile(r"(?:[^\[\],]|\[[^\[\]]*\])*")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def excerpt(text: str) -> str:
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:60])
    return f"`{shown}{'...' if len(text) > 60 else ''}`"


def expand(text: str, limit: int) -> list[str]:
    """The names in their written order. They are counted before they are made."""
    names: list[str] = []
    for entry in _entries(text):
        parts = re.split(r"\[([^\]]*)\]", entry)
        brackets = [[_numbers(each, entry) for each in bracket.split(",")] for bracket in parts[1::2]]
        if len(names) + math.prod(sum(len(span) for span, _ in bracket) for bracket in brackets) > limit:
            raise InputError(f"{excerpt(text)} has more than the limit of {limit:,} names")
        choices = [[f"{number:0{width}}" for span, width in bracket for number in span] for bracket in brackets]
        for chosen in itertools.product(*choices):
            parts[1::2] = chosen
            names.append("".join(parts))
    return names


def _entries(text: str) -> list[str]:
    entries, position = [], 0
    while position <= len(text):
        match = _ENTRY.match(text, position)
        assert match
        if text[match.end() : match.end() + 1] not in ("", ","):
            raise InputError(f"the brackets in {excerpt(text)} do not pair up")
        if not match[0].strip():
            raise InputError(f"{excerpt(text)} has an empty name")
        entries.append(match[0].strip())
        position = match.end() + 1
    return entries


def _numbers(text: str, entry: str) -> tuple[range, int]:
    """The numbers, and the width that they are padded to."""
    if not (match := _RANGE.fullmatch(text.strip())):
        raise InputError(f"the brackets in {excerpt(entry)} must hold numbers and ranges, as in `gpu[01-16,20]`")
    first, last = match[1], match[2] or match[1]
    if int(last) < int(first):
        raise InputError(f"the range {first}-{last} in {excerpt(entry)} runs backwards")
    return range(int(first), int(last) + 1), len(first)
