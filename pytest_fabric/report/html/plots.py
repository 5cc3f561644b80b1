"""Axes, and a drawing that has two of them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from pytest_fabric.checks.checks import Limit
from pytest_fabric.checks.units import DURATION, Dimension, format_duration, format_size
from pytest_fabric.report.html.drawing import LETTER, Drawing

_WIDE_RANGE = 12
"""An axis that need not start at zero is logarithmic if its highest value exceeds its lowest by this factor."""
_LABEL_HEIGHT = 13


@dataclass(frozen=True)
class Unit:
    show: Callable[[float], str]
    step: float = 1
    """The size of the displayed unit in base units, up to a power of ten. Ticks are round multiples of it."""


SECONDS = Unit(format_duration)
COUNT = Unit(lambda count: f"{count:,.10g}")


def unit_in(dimension: Dimension) -> Unit:
    return SECONDS if dimension is DURATION else Unit(dimension.format, float(dimension.units[dimension.shown_in[0]]))


def unit_of(limit: Limit) -> Unit:
    return unit_in(limit.dimension)


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def share(self, value: float) -> float:
        """Returns the value's position along the axis, from 0 to 1."""
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def _linear(title: str, low: float, high: float, unit: Unit, least_step: float = 0) -> Axis:
    rough = max((high - low) / 6, least_step) / unit.step
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough) * unit.step
    ticks = [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]
    # The nudge keeps a rounding error from labelling 1 ms as 1000 us.
    return Axis(title, low, high, {tick: unit.show(tick * (1 + 1e-12)) if tick else "0" for tick in ticks})


def from_zero(title: str, values: Iterable[float], unit: Unit, room: float = 1.12) -> Axis:
    return _linear(title, 0, max(values) * room or 1, unit, least_step=1 if unit is COUNT else 0)


def around(title: str, values: Iterable[float], unit: Unit) -> Axis:
    """Returns an axis that just spans the values, which must be positive."""
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    if high / low <= _WIDE_RANGE:
        room = max((high - low) * 0.12, high * 0.01)
        return _linear(title, max(0, low - room), high + room, unit)
    room = (high / low) ** 0.08
    low, high = low / room, high * room
    powers = range(math.floor(math.log10(low / unit.step)), math.ceil(math.log10(high / unit.step)) + 1)
    factors = (1, 3) if high / low < 2000 else (1,)
    ticks = [factor * 10.0**power * unit.step for power in powers[:: 1 + len(powers) // 10] for factor in factors]
    labels = {tick: unit.show(tick * (1 + 1e-12)) for tick in ticks if low <= tick <= high}
    return Axis(f"{title} (log scale)", low, high, labels, is_log=True)


def size_axis(sizes: Iterable[int]) -> Axis:
    ordered = sorted(sizes)
    first, last = (round(math.log2(size)) for size in (ordered[0], ordered[-1]))
    stride = next((each for each in (1, 2, 5, 10) if (last - first) / each <= 6), 20)
    ticks = {float(2**power): format_size(2**power) for power in range(first, last + 1) if power % stride == 0}
    room = 2 ** max(0.55, (last - first) / 25)
    return Axis("message size (log scale)", 2**first / room, 2**last * room, ticks, is_log=True)


class Plot(Drawing):
    def __init__(self, across: Axis, up: Axis, width: float = 540, height: float = 250) -> None:
        super().__init__(width, height)
        self._across, self._up = across, up
        self.left = max(66, 12 + LETTER * max(map(len, up.ticks.values()), default=0))
        self.right, self.top, self.bottom = width - 24, 24, height - 40
        self._labels: list[tuple[float, float, float]] = []
        for tick, label in up.ticks.items():
            self.line("grid", self.left, self.y(tick), self.right, self.y(tick))
            self.text("tick up end", self.left - 6, self.y(tick), label)
        for tick, label in across.ticks.items():
            self.line("axis", self.x(tick), self.bottom, self.x(tick), self.bottom + 4)
            self.text("tick across middle", self.x(tick), self.bottom + 14, label)
        self.line("axis", self.left, self.bottom, self.right, self.bottom)
        self.text("title", 0, 8, up.title)
        self.text("title middle", (self.left + self.right) / 2, height - 8, across.title)

    def x(self, value: float) -> float:
        return self.left + self._across.share(value) * (self.right - self.left)

    def y(self, value: float) -> float:
        return self.bottom - self._up.share(value) * (self.bottom - self.top)

    def horizontal_limits(self, limits: Mapping[str, float]) -> None:
        """Draws a labelled horizontal line for each limit on the vertical axis."""
        for label, value in limits.items():
            self.line("limit", self.left, self.y(value), self.right, self.y(value), label)
        for label, value in sorted(limits.items(), key=lambda limit: -limit[1]):
            self.label(self.right, self.y(value) - 8, label)

    def vertical_limits(self, limits: Mapping[str, float]) -> None:
        """Draws a labelled vertical line for each limit on the horizontal axis."""
        for label, value in limits.items():
            self.line("limit", self.x(value), self.top, self.x(value), self.bottom, label)
        for label, value in limits.items():
            self.label(self.x(value), self.top + 6, label)

    def label(self, x: float, y: float, text: str, gap: float = 5) -> None:
        """Writes a label to the right of the point if it fits there, and below any label that is in its way."""
        width = LETTER * len(text)
        fits = x + gap + width <= self.width
        start = x + gap if fits else x - gap - width
        for left, right, other in sorted(self._labels, key=lambda label: label[2]):
            if left < start + width and start < right and abs(other - y) < _LABEL_HEIGHT:
                y = other + _LABEL_HEIGHT
        self._labels.append((start, start + width, y))
        self.text("note" if fits else "note end", start if fits else x - gap, y, text)
