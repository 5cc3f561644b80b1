"""The floor that a `spread` amounts to, from the median of the flows."""

from collections.abc import Sequence
from statistics import median

from pytest_fabric.analysis.blame import is_among_fewer
from pytest_fabric.analysis.readings import FlowSamples, Reading, read_flows, read_trial
from pytest_fabric.checks.checks import Limit, SpreadCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence, Trial


def plain_floor(rate: float, measurement: Measurement) -> Limit:
    """A floor on the median rate, without a confidence bound."""
    dimension = measurement.probe_type.dimension
    return Limit("algbw", dimension.quantity(rate), is_floor=True, confidence=None, min_samples=1)


def floor_of(check: SpreadCheck, evidence: Evidence) -> Limit | None:
    """The floor that the spread amounts to."""
    rates = [rate for rate, _ in median_rates(check.measurement, evidence)]
    return plain_floor(median(rates) * (1 - check.spread.value), check.measurement) if rates else None


def representative_trials(measurement: Measurement, evidence: Evidence) -> list[Trial]:
    """The planned ones. In a scan a trial alone or among fewer replaces the first, which others may have slowed."""
    trials = evidence.trials_of(measurement)
    alone = {trial.start.nodes: trial for trial in trials if is_among_fewer(trial)}
    alone |= {trial.start.nodes: trial for trial in trials if trial.start.purpose == "alone"}
    alone = alone if measurement.scope_type.is_pair_scan else {}
    return [alone.get(trial.start.nodes, trial) for trial in trials if trial.start.purpose == "first"]


def median_rates(measurement: Measurement, evidence: Evidence) -> list[tuple[float, FlowSamples]]:
    """Each sound flow with its median rate, slowest first."""
    flows = (
        each for trial in representative_trials(measurement, evidence) for each in read_flows(trial) if each.is_valid
    )
    return sorted(((each.median_rate("algbw"), each) for each in flows), key=lambda pair: pair[0])


def read_trials(trials: Sequence[Trial], limit: Limit) -> list[Reading]:
    return [reading for trial in trials for reading in read_trial(trial, limit)]
