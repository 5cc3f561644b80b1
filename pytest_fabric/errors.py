"""The error that users see in place of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Something the user gave us cannot be used. The message names the cause."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest choice, or lists them all if none is near."""
    by_folded = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower()[:100], by_folded, n=1)
    if nearest:
        return f"Did you mean `{by_folded[nearest[0]]}`?"
    return f"Choose from: {', '.join(by_folded.values())}." if by_folded else ""
