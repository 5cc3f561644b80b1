"""Applies one run's prices to the size of its cluster."""

from dataclasses import dataclass

import numpy as np

from pytest_fabric.analysis.statistics import Values
from pytest_fabric.checks.units import Quantity
from pytest_fabric.cost.job import Terms
from pytest_fabric.cost.quantities import HOUR, Money

_HOURS_IN_MONTH = 730


def value_of(given: Money | Quantity | None) -> float:
    return given.value if given else 0.0


@dataclass(frozen=True)
class Tariff:
    units: int
    """How many GPUs or nodes are charged the hourly price."""
    hourly: dict[str, float]
    once: dict[str, float]
    increment: float

    @classmethod
    def of(cls, terms: Terms, nodes: int, ranks: int) -> "Tariff":
        units, egress, storage = ranks if terms.gpu_hour else nodes, terms.egress, terms.storage
        hourly = {
            "compute": terms.hourly.value * units,
            "network": value_of(terms.network_hour),
            "egress": 0.0,
            "storage": storage.metered / _HOURS_IN_MONTH if storage else 0.0,
        }
        once = {
            "compute": 0.0,
            "network": value_of(terms.network_fee),
            "egress": value_of(egress.fee) + egress.metered if egress else 0.0,
            "storage": value_of(storage.fee) if storage else 0.0,
        }
        return cls(units, hourly, once, value_of(terms.billing_increment))

    @property
    def per_second(self) -> float:
        return sum(self.hourly.values()) / HOUR

    @property
    def fixed(self) -> float:
        return sum(self.once.values())

    def billed(self, durations: Values) -> Values:
        if not self.increment:
            return durations
        # Rounding keeps a floating-point error from starting another increment.
        return np.maximum(np.ceil(np.round(durations / self.increment, 9)), 1) * self.increment

    def costs(self, durations: Values) -> Values:
        return self.billed(durations) * self.per_second + self.fixed

    def by_item(self, billed: float) -> dict[str, float]:
        return {item: rate * billed / HOUR + self.once[item] for item, rate in self.hourly.items()}

    def break_even(self, billed: float, target: float) -> float | None:
        """Returns the hourly price at which the total is the target, or None if the other charges alone reach it."""
        others = sum(cost for item, cost in self.by_item(billed).items() if item != "compute")
        return (target - others) / (self.units * billed / HOUR) if others < target else None
