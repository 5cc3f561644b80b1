"""Quantities with units, read from text and written for people."""

import math
import re
from dataclasses import dataclass, field
from decimal import Decimal

_DECIMAL = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_BIT_RATES = ("b/s", "bps", "b/sec", "bit/s", "bits/s", "bit/sec", "bits/sec")
_BYTE_RATES = ("B/s", "Bps", "B/sec", "Byte/s", "Bytes/s", "Bytes/sec")
_SECONDS = {
    "1e-9": ("ns",),
    "1e-6": ("us", "usec", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"),
    "1e-3": ("ms", "msec"),
    "1": ("s", "sec", "second", "seconds"),
    "60": ("min", "minute", "minutes"),
    "3600": ("h", "hr", "hrs", "hour", "hours"),
    "86400": ("d", "day", "days"),
    "604800": ("week", "weeks"),
}

NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?"
_QUANTITY = re.compile(rf"([+-]?{NUMBER})\s*([^\d.]*)")


@dataclass(frozen=True)
class Quantity:
    """A value in base units, with the text that the user wrote for it."""

    value: float
    text: str = field(compare=False)


@dataclass(frozen=True)
class Dimension:
    noun: str
    example: str
    advice: str
    units: dict[str, Decimal]

    def parse(self, text: str, *, allow_zero: bool = False) -> Quantity:
        text = " ".join(text.split())
        if re.search(r"\d,\d", text):
            raise ValueError(comma_advice(text))
        match = _QUANTITY.fullmatch(text)
        if not match:
            raise ValueError(f"`{text}` is not {self.noun}. Write a number and a unit, like `{self.example}`.")
        number, unit = match[1], match[2].replace(" ", "")
        if not unit:
            raise ValueError(f"`{text}` has no unit. {self.advice.format(number)}")
        if unit not in self.units:
            raise ValueError(f"`{unit}` is not a unit for {self.noun}. {self.advice.format(number)}")
        value = float(Decimal(number) * self.units[unit])
        if value < 0 or (value == 0 and not allow_zero):
            raise ValueError(f"`{text}` must be greater than zero.")
        return Quantity(value, f"{number}{'' if unit == '%' else ' '}{unit}")


def comma_advice(text: str) -> str:
    return (
        f"`{text}` has a comma, which could be a decimal mark or a thousands separator. "
        f"Write `{text.replace(',', '.')}` or `{text.replace(',', '')}`."
    )


SIZE = Dimension(
    "a size",
    "256 MiB",
    "Write `{0} B`, `{0} KiB`, `{0} MiB` or `{0} GiB` (powers of 1024), or kB, MB, GB (powers of 1000).",
    {f"{prefix}B": Decimal(scale) for prefix, scale in (_DECIMAL | _BINARY).items()}
    | {"byte": Decimal(1), "bytes": Decimal(1)},
)
RATE = Dimension(
    "a bandwidth",
    "335 GB/s",
    "Write `{0} GB/s` for bytes or `{0} Gb/s` for bits; the case of the letters matters.",
    {prefix + unit: Decimal(scale) for prefix, scale in (_DECIMAL | _BINARY).items() for unit in _BYTE_RATES}
    | {prefix + unit: Decimal(scale) / 8 for prefix, scale in _DECIMAL.items() for unit in _BIT_RATES},
)
DURATION = Dimension(
    "a duration",
    "120 us",
    "Write `{0} us`, `{0} ms`, `{0} s`, `{0} min` or `{0} h`.",
    {unit: Decimal(scale) for scale, units in _SECONDS.items() for unit in units},
)
THROUGHPUT = Dimension(
    "a throughput",
    "50000 tokens/s",
    "Write `{0} tokens/s`, or `{0} ktokens/s` for thousands.",
    {"tokens/s": Decimal(1), "ktokens/s": Decimal(10**3), "Mtokens/s": Decimal(10**6)},
)
PERCENTAGE = Dimension("a percentage", "95%", "Write it with a percent sign, like `95%`.", {"%": Decimal("0.01")})


def _scaled(value: float, units: dict[str, float]) -> str:
    """The value in the largest of the ascending units that it fills, to four significant digits."""
    fitting = [unit for unit, scale in units.items() if value >= scale]
    unit = fitting[-1] if fitting else next(iter(units))
    number = value / units[unit]
    return f"{number:.0f} {unit}" if math.isfinite(number) and number >= 1000 else f"{number:.4g} {unit}"


def format_duration(seconds: float) -> str:
    return _scaled(seconds, {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1})


def format_size(size: float) -> str:
    return _scaled(size, {"B": 1} | {f"{prefix}B": scale for prefix, scale in _BINARY.items()})


def format_rate(bytes_per_second: float, *, like: Quantity) -> str:
    """In bits or bytes, whichever the limit it stands beside was written in."""
    unit, scale = ("b/s", 8) if like.text.endswith(_BIT_RATES) else ("B/s", 1)
    prefixes = ("", "k", "M", "G", "T")
    return _scaled(bytes_per_second * scale, {prefix + unit: _DECIMAL[prefix] for prefix in prefixes})


def size_label(size: int) -> str:
    """One exact spelling per size, so that `1024 KiB` and `1 MiB` give the same test id."""
    scales = {"": 1} | _BINARY | {prefix: _DECIMAL[prefix] for prefix in "kMGT"}
    prefix = max((prefix for prefix in scales if size % scales[prefix] == 0), key=scales.__getitem__)
    return f"{size // scales[prefix]}{prefix}B"
