"""Helpers for text that every layer uses: decoding users' files, making text safe to print, and wording lists."""

import math
import re
from collections.abc import Sequence

_NOT_XML = re.compile("[^\t\n\r\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_CUT = " [...]"
_MAX_LISTED = 8

# Latin-1 accepts any bytes, so there is always an answer, even for a log with a damaged character.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
# charset_normalizer prefers the reading that looks most like prose. Colour codes, host ranges and tables do not, and
# can lose to the same bytes read as Chinese in UTF-16. So it is shown all ASCII but NUL and spacing as one letter.
_ASCII = bytes(code for code in range(1, 128) if code not in b" \t\r\n")
_AS_PROSE = bytes.maketrans(_ASCII, b"e" * len(_ASCII))


def encoding_of(content: bytes) -> str:
    """Names the encoding of a user's file, from all of its bytes or from its head."""
    from charset_normalizer import from_bytes  # Imported here, as it would slow the start of every command.

    matches = from_bytes(
        content.translate(_AS_PROSE), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # The matches come best first. A name that mixes scripts scores badly as prose, so valid multi-byte UTF-8 wins.
    best = max(matches, key=lambda match: match.encoding == "utf_8" and match.multi_byte_usage > 0)
    # A file whose head is ASCII may have UTF-8 further on.
    return "utf_8" if best.encoding == "ascii" else best.encoding


def decoded(content: bytes) -> str:
    """The text of a user's file, without a byte order mark."""
    return content.decode(encoding_of(content), errors="replace").removeprefix("\N{BYTE ORDER MARK}")


def printable(text: str) -> str:
    """Spells out control characters as escapes. XML cannot hold most of them, and a terminal would obey them."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Like `printable`, but also escapes tabs and line breaks, so that a name cannot imitate a line of output."""
    return re.sub("[\t\n\r\u2028\u2029]", lambda found: ascii(found[0])[1:-1], printable(text))


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - len(_CUT)] + _CUT


def listing(items: Sequence[str], separator: str = ", ") -> str:
    """Joins the first few items, and says how many more there are."""
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return separator.join(items[:_MAX_LISTED]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
