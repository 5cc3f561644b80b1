"""How much of what a check asks for was seen. `verdict.judge_check` lets no check pass on less."""

from dataclasses import dataclass
from typing import Literal, get_args

Subject = Literal["seconds", "steps", "flows", "hosts", "ranks", "files"]
SUBJECTS = get_args(Subject)
"""In the order in which reports prefer them."""


@dataclass(frozen=True, slots=True)
class Coverage:
    of: Subject
    asked: float
    seen: float
    """How many of those asked for were seen to be good."""
    reason: str = ""
    """Why fewer were seen, as a clause without a full stop."""
    advice: str | None = None
    elsewhere: int = 0
    """How many of those not seen have a check of their own that reports it, as a lost node has."""

    @property
    def is_short(self) -> bool:
        return not self.seen + self.elsewhere >= self.asked  # Written so that NaN is short too.

    def __str__(self) -> str:
        return f"{_number(self.seen)} of {_number(self.asked)} {self.of[:-1] if self.asked == 1 else self.of}"


def _number(value: float) -> str:
    return f"{value:,.3f}".rstrip("0").rstrip(".")
