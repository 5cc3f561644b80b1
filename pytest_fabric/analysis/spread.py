"""Turns a `spread` into a floor, from the median of the flows."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from pytest_fabric.analysis.blame import is_at_lower_concurrency
from pytest_fabric.analysis.readings import FlowSamples, Reading, read_flows, read_trial
from pytest_fabric.checks.checks import Limit, SpreadCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence, Trial


def plain_floor(rate: float, measurement: Measurement) -> Limit:
    """Returns a floor on the median rate, with no confidence bound."""
    dimension = measurement.probe_type.dimension
    return Limit("algbw", dimension.quantity(rate), is_floor=True, confidence=None, min_samples=1)


def floor_of(check: SpreadCheck, evidence: Evidence) -> Limit | None:
    """Returns the floor that the spread amounts to, or None if no flow has a figure."""
    rates = [rate for rate, _ in median_rates(check.measurement, evidence)]
    if not rates:
        return None
    floor = plain_floor(median(rates) * (1 - check.spread.value), check.measurement)
    text = f"{floor.quantity.text} ({check.spread.text} below the median)"
    return replace(floor, quantity=replace(floor.quantity, text=text))


def representative_trials(measurement: Measurement, evidence: Evidence) -> list[Trial]:
    """Returns the scheduled trials.

    In a pair scan, a retest alone or at lower concurrency replaces the pair's trial, which others may have slowed.
    """
    trials = evidence.trials_of(measurement)
    retests: dict[tuple[str, ...], Trial] = {}
    if measurement.scope_type.is_pair_scan:
        retests = {trial.start.nodes: trial for trial in trials if is_at_lower_concurrency(trial)}
        retests |= {trial.start.nodes: trial for trial in trials if trial.start.purpose == "alone"}
    return [retests.get(trial.start.nodes, trial) for trial in trials if trial.start.purpose == "first"]


def median_rates(measurement: Measurement, evidence: Evidence) -> list[tuple[float, FlowSamples]]:
    """Returns each flow that has a valid figure with its median rate, slowest first."""
    flows = (
        each for trial in representative_trials(measurement, evidence) for each in read_flows(trial) if each.is_valid
    )
    return sorted(((each.median_rate("algbw"), each) for each in flows), key=lambda pair: pair[0])


def read_trials(trials: Sequence[Trial], limit: Limit) -> list[Reading]:
    return [reading for trial in trials for reading in read_trial(trial, limit)]
