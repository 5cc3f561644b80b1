"""Simulates a whole job many times on one run's cluster, to forecast its duration and cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_fabric.analysis.statistics import Values
from pytest_fabric.cost.bootstrap import TRIALS, Bootstrap
from pytest_fabric.cost.failures import FailureModel
from pytest_fabric.cost.job import Job, Terms
from pytest_fabric.cost.quantities import YEAR
from pytest_fabric.cost.tariff import Tariff, value_of

_LONGEST_YEARS = 100
_Z = 1.96
_P95 = 0.95


class NeverFinishes(Exception):
    """The job would take over a century. The message says why."""


@dataclass(frozen=True)
class Estimate:
    """A cost or a time, with its 95% confidence interval. Lower is better."""

    value: float
    low: float
    high: float

    def beats(self, other: "Estimate") -> bool:
        """Returns whether this is lower than the other by more than their errors explain."""
        noise = math.hypot(self.high - self.value, other.value - other.low)
        return other.value - self.value > noise + 1e-9 * other.value


@dataclass(frozen=True)
class Forecast:
    steps: int
    mean_step: Estimate
    block: int
    drifts: bool
    cost: Estimate
    """The mean over the trials."""
    p95_cost: float
    p50: float
    p95: Estimate
    on_time: float | None
    """The share of trials that met the deadline."""
    phases: dict[str, float]
    """The mean billed seconds in each phase, such as steps or checkpoints."""

    @property
    def billed(self) -> float:
        return sum(self.phases.values())


def forecast(seconds: Sequence[float], steps: int, terms: Terms, tariff: Tariff, job: Job) -> Forecast:
    bootstrap = Bootstrap(seconds)
    failures = _failure_model(terms, bootstrap.mean)
    _refuse_endless(steps * bootstrap.mean, failures)

    def simulate(means: Values | float) -> dict[str, Values]:
        # Every run gets the same seed, so that neither its name nor its place among the arguments matters.
        random = np.random.default_rng([job.seed, 1])
        work = bootstrap.totals(steps, means, random)
        return {
            "setup": np.full(TRIALS, value_of(terms.setup)),
            "steps": work,
            "checkpoints": failures.checkpointing(work) if failures else np.zeros(TRIALS),
            "failures": failures.lost(work, random) if failures else np.zeros(TRIALS),
        }

    means = bootstrap.means(np.random.default_rng([job.seed, 0]))
    fast, slow = map(float, np.quantile(means, [0.025, 0.975]))
    phases = simulate(means)
    durations = _total(phases)
    # The confidence intervals come from the uncertain mean step. Random failures are already in the distribution.
    if_fast, if_slow = _total(simulate(fast)), _total(simulate(slow))
    costs = tariff.costs(durations)
    phases["rounding"] = np.maximum(tariff.billed(durations) - durations, 0)
    return Forecast(
        steps=steps,
        mean_step=Estimate(bootstrap.mean, fast, slow),
        block=bootstrap.block,
        drifts=bootstrap.drifts,
        cost=_mean_cost(costs, float(tariff.costs(if_fast).mean()), float(tariff.costs(if_slow).mean())),
        p95_cost=_quantile(costs, _P95),
        p50=_quantile(durations, 0.5),
        p95=_p95(durations, _quantile(if_fast, _P95), _quantile(if_slow, _P95)),
        on_time=float((durations <= job.deadline.value * (1 + 1e-12)).mean()) if job.deadline else None,
        phases={phase: float(times.mean()) for phase, times in phases.items()},
    )


def _failure_model(terms: Terms, step: float) -> FailureModel | None:
    if not (given := terms.failures):
        return None
    interval = max(given.checkpoint_interval.value, step)  # There is nothing to save in the middle of a step.
    return FailureModel(given.mtbf.value, interval, value_of(given.checkpoint_time), given.restart.value)


def _refuse_endless(work: float, failures: FailureModel | None) -> None:
    if work > _LONGEST_YEARS * YEAR:
        raise NeverFinishes(f"the steps alone would take over {_LONGEST_YEARS} years")
    if failures and failures.expected(work) > _LONGEST_YEARS * YEAR:
        raise NeverFinishes(
            f"with its failures the job would take over {_LONGEST_YEARS} years. "
            "`checkpoint_interval` and `restart` must be well below `mtbf`"
        )


def _total(phases: dict[str, Values]) -> Values:
    return sum(phases.values(), np.zeros(TRIALS))


def _quantile(values: Values, quantile: float) -> float:
    return float(np.quantile(values, quantile, method="inverted_cdf"))


def _mean_cost(costs: Values, if_fast: float, if_slow: float) -> Estimate:
    mean, simulation_error = float(costs.mean()), _Z * float(costs.std()) / math.sqrt(TRIALS)
    below, above = (math.hypot(max(gap, 0), simulation_error) for gap in (mean - if_fast, if_slow - mean))
    return Estimate(mean, max(mean - below, float(costs.min())), mean + above)


def _p95(durations: Values, if_fast: float, if_slow: float) -> Estimate:
    reach = _Z * math.sqrt(_P95 * (1 - _P95) / TRIALS)
    simulation_error = _quantile(durations, _P95 + reach) - _quantile(durations, _P95 - reach)
    p95, margin = _quantile(durations, _P95), math.hypot(if_slow - if_fast, simulation_error) / 2
    return Estimate(p95, max(p95 - margin, 0), p95 + margin)
