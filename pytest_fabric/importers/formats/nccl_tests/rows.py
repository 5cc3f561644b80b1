"""A row of nccl-tests' results, from its text or its JSON."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """The out-of-place or the in-place half of a row."""

    seconds: float
    algbw: float
    busbw: float
    wrong: int | None
    """How many elements were wrong, or None if the log does not say."""


@dataclass(frozen=True)
class CollectiveRow:
    line: int
    size: int
    out_of_place: Timing | None
    in_place: Timing | None
    variant: str = ""
    """The data type, reduction and root. A run may hold a size once for each, and again for each cycle."""

    @property
    def data_type(self) -> str:
        return self.variant.partition(" ")[0]

    @property
    def redop(self) -> str | None:
        """None if the table has no such column, or the column is blank."""
        return next((label for label in self.variant.split()[1:] if label[0].isalpha()), None)

    @property
    def root(self) -> int | None:
        last = self.variant.rpartition(" ")[2]
        return int(last) if len(last) < 10 and last.removeprefix("-").isdecimal() else None

    @property
    def is_sum(self) -> bool:
        """Whether the reduction is the default one, or there is none."""
        return self.redop in (None, "none", "sum")
