"""Users' text, made fit for a report."""

import re
from collections.abc import Sequence

_NOT_XML = re.compile("[^\t\n\r\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_CUT = " [...]"


def printable(text: str) -> str:
    """XML cannot hold most control characters, even escaped, and a terminal would obey them."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """So that a name cannot pass for a line of our own."""
    return re.sub("[\t\n\r\u2028\u2029]", lambda found: ascii(found[0])[1:-1], printable(text))


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - len(_CUT)] + _CUT


_MAX_LISTED = 8


def listing(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return separator.join(items[:_MAX_LISTED]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
