"""The outcomes that a flow or a check can have."""

from typing import Literal

Outcome = Literal["pass", "fail", "inconclusive", "error"]

WORST_FIRST: tuple[Outcome, ...] = ("fail", "error", "inconclusive", "pass")
