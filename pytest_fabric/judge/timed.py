"""Bandwidth, collective and step-time checks. A check over many flows is as good as its worst."""

import math
from dataclasses import replace

from pytest_fabric.evidence.index import Evidence, Measured, Series
from pytest_fabric.judge import advice
from pytest_fabric.judge.limits import Assessment, Criterion
from pytest_fabric.judge.nodes import MEASURE_AGAIN, not_reached, other_conditions, why_absent
from pytest_fabric.judge.results import WORST_FIRST, Result, counted, listing
from pytest_fabric.spec.checks import Limit, TimedCheck
from pytest_fabric.spec.measurements import HOST, WHOLE_GROUP
from pytest_fabric.spec.schema import Thresholds
from pytest_fabric.spec.units import format_duration, format_rate, format_size


def judge_timed(check: TimedCheck, thresholds: Thresholds, evidence: Evidence) -> Result:
    for node in check.measurement.nodes:
        if mismatch := other_conditions(thresholds, evidence, node):
            return Result(check, "error", f"not measured: {mismatch}", MEASURE_AGAIN)
    measured = evidence.measured.get(check.measurement)
    if measured is None:
        return not_reached(check, evidence, check.measurement.nodes)
    if obstacle := check.measurement.obstacle(measured.ranks):
        return Result(check, "error", f"not measured: {obstacle}", "change or remove the entry.")

    flows = {
        flow: measured.flows.get(flow, Series()) for each in check.measurement.rounds(measured.ranks) for flow in each
    }
    names = {flow: _flow_name(flow, evidence.run.device) for flow in flows}
    criterion = Criterion.of(check.limit, check.measurement, measured.ranks)
    assessed = {flow: criterion.assess(series) for flow, series in flows.items() if _is_sound(series)}
    result = Result(check, "error", "", coverage=len(assessed) / len(flows))
    if assessed:
        result = _by_worst_flow(result, criterion, assessed, flows, names)
        if result.outcome == "fail":
            result = replace(result, advice=advice.after_miss(check, evidence.run.device, measured.ranks))

    faults = [
        f"{names[flow]}: {fault}" if names[flow] else fault
        for flow, series in flows.items()
        if series.verified
        for fault in series.verified.faults
    ]
    if faults:
        no_access = all("peer access" in fault for fault in faults)
        hint = advice.AFTER_NO_PEER_ACCESS if no_access else advice.AFTER_WRONG_DATA
        also = f". Of the other flows, {result.statement}" if result.outcome == "fail" else ""
        return replace(result, outcome="fail", statement=listing(faults, "; ") + also, advice=hint)
    if len(assessed) < len(flows) and result.outcome != "fail":
        unmeasured = [flow for flow in flows if flow not in assessed]
        reason, hint = _why_unmeasured(measured, flows[unmeasured[0]], evidence)
        which = f" ({listing([names[flow] for flow in unmeasured])})" if names[unmeasured[0]] else ""
        lost = next((node for node in check.measurement.nodes if node in evidence.node_faults), None)
        return replace(result, outcome="error", statement=f"not measured{which}: {reason}", advice=hint, lost_node=lost)
    return result


def _is_sound(series: Series) -> bool:
    verified = series.verified
    whole = verified is not None and not verified.faults and 0 < len(series.seconds) == verified.samples
    return whole and all(0 < seconds < math.inf for seconds in series.seconds)


def _why_unmeasured(measured: Measured, series: Series, evidence: Evidence) -> tuple[str, str]:
    if series.verified and series.verified.samples != len(series.seconds):
        return f"the evidence holds {len(series.seconds)} of {series.verified.samples} samples", MEASURE_AGAIN
    if series.verified:
        return "the timer gave no positive, finite number", "use a larger size, and run it again."
    if aborted := measured.aborted:
        return aborted.message, advice.AFTER_ABORT.get(aborted.kind, "fix what the `nodes` check reports.")
    return why_absent(evidence)


def _flow_name(flow: str, device: str) -> str:
    if flow == WHOLE_GROUP:
        return ""
    noun = "GPU" if device == "cuda" else "rank"
    return " -> ".join(end if end == HOST else f"{noun} {end}" for end in flow.split(">"))


def figure(value: float, limit: Limit) -> str:
    return format_rate(value, like=limit.quantity) if limit.is_floor else format_duration(value)


def _by_worst_flow(
    result: Result,
    criterion: Criterion,
    assessed: dict[str, Assessment],
    flows: dict[str, Series],
    names: dict[str, str],
) -> Result:
    limit = criterion.limit
    sign = 1 if limit.is_floor else -1
    ranked = sorted(assessed, key=lambda flow: (WORST_FIRST.index(assessed[flow].outcome), sign * assessed[flow].value))
    worst, series = assessed[ranked[0]], flows[ranked[0]]

    statement = (
        f"{_subject(result, limit)} is {figure(worst.value, limit)}"
        f"{f' from {names[ranked[0]]}'.replace('->', 'to') if names[ranked[0]] else ''}; "
        f"required {'at least' if limit.is_floor else 'at most'} {limit.quantity.text} "
        f"({_method(criterion, worst, series)})"
    )
    if worst.outcome == "inconclusive":
        statement += f". Undecided: {_why_undecided(criterion, series)}"
    if worst.outcome != "pass" and len(flows) > 1:
        alike = [flow for flow in ranked if assessed[flow].outcome == worst.outcome]
        figures = listing([f"{names[flow]} at {figure(assessed[flow].value, limit)}" for flow in alike])
        verb = "missed" if worst.outcome == "fail" else "undecided"
        statement += f". {len(alike)} of {len(flows)} flows {verb}: {figures}{_common_end(alike, flows, names)}"
    return replace(
        result,
        outcome=worst.outcome,
        statement=statement,
        advice=advice.AFTER_UNDECIDED,
        measured=figure(worst.value, limit),
        value=worst.value,
        bound=worst.bound,
        bound_text="plain" if not criterion.confidence else "-" if worst.bound is None else figure(worst.bound, limit),
        samples=len(series.seconds),
        window=series.window,
        confidence=criterion.confidence,
        seconds=series.seconds,
    )


def _subject(result: Result, limit: Limit) -> str:
    check = result.check
    if check.family == "bandwidth":
        return "median bandwidth"
    if check.family == "step_time":
        return f"{limit.statistic} step time"
    quantity = f"median {limit.statistic}" if limit.is_floor else f"{limit.statistic} latency"
    return f"{quantity} of {format_size(check.size or 0)} {check.op}"


def _method(criterion: Criterion, assessment: Assessment, series: Series) -> str:
    basis = f"{counted(len(series.seconds), 'sample')} over {format_duration(series.window)}"
    if not criterion.confidence:
        return f"compared plainly, {basis}"
    bound = "out of reach" if assessment.bound is None else figure(assessment.bound, criterion.limit)
    return f"{criterion.confidence * 100:g}% confidence bound {bound}, {basis}"


def _why_undecided(criterion: Criterion, series: Series) -> str:
    if len(series.seconds) < criterion.first_look:
        return f"a pass needs at least {criterion.first_look:,} samples"
    if series.window < criterion.min_duration:
        return f"a pass needs samples that add up to {format_duration(criterion.min_duration)}"
    return "the samples are too near the limit, or drift too much"


def _common_end(missed: list[str], flows: dict[str, Series], names: dict[str, str]) -> str:
    """Points at one device only where others were seen to be fine without it."""
    shared = set.intersection(*(set(names[flow].split(" -> ")) for flow in missed)) - {HOST}
    return f". All involve {shared.pop()}" if len(shared) == 1 and 1 < len(missed) < len(flows) else ""
