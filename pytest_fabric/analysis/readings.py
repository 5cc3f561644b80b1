"""Each flow of a trial, held against a limit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from pytest_fabric.analysis.criteria import Assessment, Criterion
from pytest_fabric.analysis.outcomes import Outcome
from pytest_fabric.checks.checks import Limit, MeasuredCheck
from pytest_fabric.checks.measurements import HOST, WHOLE_GROUP, Measurement, RailFlow
from pytest_fabric.checks.units import format_duration, format_rate
from pytest_fabric.evidence.index import Evidence, Series, Trial, slowest_of

SLOWEST = "the last flow of the cut to finish"

LAST = "the slowest flow of each sample"


@dataclass(frozen=True, slots=True)
class Reading:
    trial: Trial
    flow: str
    series: Series
    criterion: Criterion
    assessment: Assessment | None
    """None where there is no sound figure."""

    @property
    def faults(self) -> list[str]:
        return self.series.faults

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
        return figure(self.value, self.criterion.limit) if self.assessment else "; ".join(self.faults)

    def name(self, device: str) -> str:
        trial_start = self.trial.start
        if self.flow in (SLOWEST, LAST):
            return self.flow
        if trial_start.measurement.probe == "message":
            flow = RailFlow.parse(self.flow)
            rail = f" on rail {flow.rail}{' with all rails busy' * flow.together}" * (trial_start.ranks > 1)
            return f"{trial_start.nodes[flow.source]} -> {trial_start.nodes[1 - flow.source]}{rail}"
        if self.flow == WHOLE_GROUP:
            return {"pairs": " and ".join(trial_start.nodes), "rail": f"rail {trial_start.rail}"}.get(
                trial_start.measurement.scope, ""
            )
        noun = "GPU" if device == "cuda" else "rank"
        return " -> ".join(end if end == HOST else f"{noun} {end}" for end in self.flow.split(">"))


def figure(value: float, limit: Limit) -> str:
    return format_rate(value, like=limit.quantity) if limit.is_floor else format_duration(value)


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
    if check.node and check.measurement.scope == "node":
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
