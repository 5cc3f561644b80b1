"""Each flow of a trial, held against a limit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import median

from pytest_fabric.analysis.criteria import Assessment, Criterion
from pytest_fabric.analysis.outcomes import Outcome
from pytest_fabric.checks.checks import Limit, MeasuredCheck
from pytest_fabric.checks.devices import DEVICES
from pytest_fabric.checks.flows import HOST, Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence, Series, Trial, slowest_of

SLOWEST = "the last flow of the cut to finish"

LAST = "the slowest flow of each sample"


@dataclass(frozen=True, slots=True)
class FlowSamples:
    """What one flow of a trial gave, apart from any limit."""

    trial: Trial
    flow: str
    series: Series

    @property
    def faults(self) -> list[str]:
        return self.series.faults

    @property
    def is_sound(self) -> bool:
        return _is_sound(self.series)

    @property
    def median_seconds(self) -> float:
        """Where a stock tool ran several times, its worst figure."""
        return max(self.series.seconds) if self.trial.start.measurement.tool else median(self.series.seconds)

    def median_rate(self, statistic: str) -> float:
        """Where a stock tool ran several times, its worst figure."""
        measurement = self.trial.start.measurement
        work = measurement.probe_type.work(measurement, statistic, self.trial.start.group_size)
        rates = [work / seconds for seconds in self.series.seconds]
        return min(rates) if measurement.tool else median(rates)

    def name(self, device: str) -> str:
        if self.flow in (SLOWEST, LAST):
            return self.flow
        start, flow = self.trial.start, Flow.parse(self.flow)
        if flow.rail is not None:
            rail = f" on rail {flow.rail}{' with all rails busy' if flow.together else ''}" if start.ranks > 1 else ""
            return f"{start.nodes[flow.sender]} -> {start.nodes[1 - flow.sender]}{rail}"
        if flow.ranks:
            ends = dict.fromkeys((flow.source, flow.destination))
            return " -> ".join(HOST if end is None else f"{DEVICES[device].rank_noun} {end}" for end in ends)
        if start.measurement.scope_type.is_scan:
            return " and ".join(start.nodes)
        return f"rail {start.rail}" if start.measurement.scope_type.is_per_rail else ""


@dataclass(frozen=True, slots=True)
class Reading(FlowSamples):
    """A flow's samples, held against a limit."""

    criterion: Criterion
    assessment: Assessment | None
    """None where there is no sound figure."""

    @property
    def outcome(self) -> Outcome:
        return "fail" if self.faults else self.assessment.outcome if self.assessment else "error"

    @property
    def value(self) -> float:
        assert self.assessment
        return self.assessment.value

    @property
    def badness(self) -> float:
        return -self.value if self.criterion.limit.is_floor else self.value

    @property
    def figure(self) -> str:
        return self.criterion.limit.dimension.format(self.value) if self.assessment else "; ".join(self.faults)


def read_flows(trial: Trial) -> list[FlowSamples]:
    """Every flow that the trial should have, including those that gave nothing."""
    flows = flows_of(trial.start.measurement, trial.start.ranks)
    return [FlowSamples(trial, flow, trial.flows.get(flow) or Series()) for flow in flows]


def read_trial(trial: Trial, limit: Limit) -> list[Reading]:
    measurement = trial.start.measurement
    criterion = Criterion.of(limit, measurement, trial.start.group_size)
    flows = {flow: trial.flows.get(flow) or Series() for flow in flows_of(measurement, trial.start.ranks)}
    return [
        Reading(trial, flow, series, criterion, criterion.assess(series) if _is_sound(series) else None)
        for flow, series in flows.items()
    ]


@lru_cache(maxsize=64)
def flows_of(measurement: Measurement, ranks: int) -> tuple[str, ...]:
    return tuple(flow for flows in measurement.rounds(ranks) for flow in flows)


def _is_sound(series: Series) -> bool:
    verified = series.verified
    whole = verified is not None and not verified.faults and 0 < len(series.seconds) == verified.samples
    return whole and all(0 < seconds < math.inf for seconds in series.seconds)


def nodes_of(check: MeasuredCheck, evidence: Evidence) -> list[str]:
    """Those that its measurement runs on."""
    if check.node and check.measurement.scope_type.is_local:
        return [check.node]
    return check.measurement.nodes_among(evidence.run.nodes)


def with_slowest_flows(readings: Sequence[Reading]) -> list[Reading]:
    """For one trial of copies."""
    if not readings:
        return []
    measurement = readings[0].trial.start.measurement
    if not measurement.at_once or measurement.tool or any(each.outcome in ("fail", "error") for each in readings):
        return list(readings)
    return [*readings, *unmet_by_last_flows(readings, LAST)]


def unmet_by_last_flows(readings: Sequence[Reading], name: str) -> Iterator[Reading]:
    """Flows that take turns at being last could each pass, though no sample had all at the floor."""
    trial_start = readings[0].trial.start
    for flows in trial_start.measurement.rounds(trial_start.ranks):
        together = [reading for reading in readings if reading.flow in flows]
        series = slowest_of([reading.series for reading in together])
        last = replace(together[0], flow=name, series=series, assessment=together[0].criterion.assess(series))
        if last.outcome != "pass":
            yield last
