"""The floor that a `spread` amounts to, from the median of the flows."""

from collections.abc import Sequence
from statistics import median

from pytest_fabric.analysis.blame import is_among_fewer
from pytest_fabric.analysis.readings import Reading, read_trial
from pytest_fabric.checks.checks import Limit, SpreadCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.units import Quantity
from pytest_fabric.evidence.index import Evidence, Trial


def plain_floor(rate: float) -> Limit:
    return Limit("algbw", Quantity(rate, "B/s"), is_floor=True, confidence=None, min_samples=1)


def floor_of(check: SpreadCheck, evidence: Evidence) -> Limit | None:
    """The floor that the spread amounts to."""
    rates = [reading.value for reading in own_figures(check.measurement, evidence)]
    return plain_floor(median(rates) * (1 - check.spread.value)) if rates else None


def own_trials(measurement: Measurement, evidence: Evidence) -> list[Trial]:
    """The planned ones. In a scan a trial alone or among fewer replaces the first, which others may have slowed."""
    trials = evidence.trials_of(measurement)
    alone = {trial.start.nodes: trial for trial in trials if is_among_fewer(trial)}
    alone |= {trial.start.nodes: trial for trial in trials if trial.start.purpose == "alone"}
    alone = alone if measurement.scope == "pairs" else {}
    return [alone.get(trial.start.nodes, trial) for trial in trials if trial.start.purpose == "first"]


def own_figures(measurement: Measurement, evidence: Evidence) -> list[Reading]:
    """Slowest first."""
    readings = read_trials(own_trials(measurement, evidence), plain_floor(1))
    return sorted((each for each in readings if each.assessment), key=lambda each: each.value)


def read_trials(trials: Sequence[Trial], limit: Limit) -> list[Reading]:
    return [reading for trial in trials for reading in read_trial(trial, limit)]
