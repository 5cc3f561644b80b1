"""Judges a soak window by window, because the figure for the whole soak can hide a periodic stall or a drift."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from pytest_fabric.analysis.blame import blame_for
from pytest_fabric.analysis.outcomes import WORST_FIRST, Outcome
from pytest_fabric.analysis.readings import Reading, read_trial
from pytest_fabric.checks.checks import TimedCheck
from pytest_fabric.checks.units import format_duration
from pytest_fabric.evidence.index import Evidence, Series
from pytest_fabric.judge.measured.timed import planned_trials
from pytest_fabric.judge.results import Result, SoakWindow
from pytest_fabric.text import listing

_OVERRUN = 0.25
"""The share of a window by which a soak can overrun. One request for samples takes at most this long."""


def _readings(check: TimedCheck, evidence: Evidence) -> list[Reading]:
    if not check.measurement.scope_type.is_scan:
        return [reading for trial in planned_trials(check, evidence)[0] for reading in read_trial(trial, check.limit)]
    blame = blame_for(check.measurement, check.limit, evidence)
    # The scan has already assigned blame for the pairs that failed, so a node's windows leave those pairs out.
    return [
        reading
        for pair, attempts in blame.attempts.items()
        if check.node is None or (check.node in pair and all(each.outcome != "fail" for each in attempts))
        for attempt in attempts
        if attempt not in blame.congested and not blame.has_faulty_node(pair)
        for reading in attempt.readings
    ]


def _slot(place: float, count: int) -> int:
    """Returns the index of the window at `place`, which is a time in window lengths.

    The last window includes the overrun. Later samples, taken to decide the check, would dilute it and so stay out.
    """
    return count - 1 if count <= place < count + _OVERRUN else int(place)


def _windows_of_flow(readings: list[Reading], length: float, count: int) -> list[SoakWindow]:
    """Returns one flow's windows. A window with too few samples for the statistic is joined to the next."""
    criterion = readings[0].criterion
    plainly = replace(criterion, limit=replace(criterion.limit, confidence=None))
    slots: dict[int, Series] = defaultdict(Series)
    for reading in readings:
        for slot, samples in groupby(reading.series.by_time(), lambda each: _slot(each[0] / length, count)):
            slots[slot].extend([seconds for _, seconds in samples], reading.series.repeats, 1)
    spans: list[tuple[int, int, Series]] = []
    for slot in sorted(slots):
        if spans and not criterion.has_enough(spans[-1][2]):
            spans[-1] = (spans[-1][0], slot, spans[-1][2].joined(slots[slot]))
        else:
            spans.append((slot, slot, slots[slot]))
    if len(spans) > 1 and not criterion.has_enough(spans[-1][2]):
        (first, _, before), (_, last, rest) = spans[-2:]
        spans[-2:] = [(first, last, before.joined(rest))]
    windows = []
    for first, last, series in spans:
        # The whole soak supplies the confidence for a pass. A window only has to be within the limit.
        plain, outcome = plainly.assess(series), criterion.assess(series).outcome
        judged: Outcome = "fail" if outcome == "fail" else "pass" if plain.outcome == "pass" else "inconclusive"
        start, end = (round(slot * length, 9) for slot in (first, last + 1))  # Or a third of 0.3 s is 0.0999... s.
        windows.append(SoakWindow(start, end, judged, plain.value, len(series.seconds)))
    return windows


def with_windows(result: Result, check: TimedCheck, evidence: Evidence) -> Result:
    soak = check.measurement.soak or 0
    count = max(1, round(soak / check.window))
    readings = [reading for reading in _readings(check, evidence) if reading.assessment]
    if not readings:
        return result
    flows = defaultdict(list)
    for reading in readings:
        flows[reading.trial.start.nodes, reading.trial.start.rail, reading.flow].append(reading)
    figure = check.limit.dimension.format
    sign = 1 if check.limit.is_floor else -1
    worst_first = sorted(
        (window for flow in flows.values() for window in _windows_of_flow(flow, soak / count, count)),
        key=lambda window: (WORST_FIRST.index(window.outcome), sign * window.value),
    )
    windows = sorted({(each.start, each.end): each for each in reversed(worst_first)}.values())
    result = replace(result, windows=windows)
    worst, lasted = worst_first[0], evidence.soaked.get(check.measurement, 0)
    if result.outcome == "error":
        return result
    if unmet := [window for window in windows if window.outcome == worst.outcome != "pass"]:
        spans = [f"{each.start:.4g} to {each.end:.4g} s at {figure(each.value)}" for each in unmet]
        verb = "missed" if worst.outcome == "fail" else "are undecided"
        statement = f"{result.statement}. {len(unmet)} of the soak's {len(windows)} windows {verb}: {listing(spans)}"
        if WORST_FIRST.index(worst.outcome) >= WORST_FIRST.index(result.outcome):
            return replace(result, statement=statement)
        hint = "look for what runs on a timer, and at temperatures and clocks over time."
        result = replace(result, outcome=worst.outcome, statement=statement, advice=hint, value=worst.value, bound=None)
        return replace(result, measured=figure(worst.value), bound_text="-", samples=worst.samples)
    silence = max(reading.series.longest_silence() for reading in readings)
    if silence > soak / count and check.measurement.probe_type.is_program and result.met:
        statement = f"{result.statement}. For {format_duration(silence)} of the soak the job reported no step"
        return replace(result, outcome="inconclusive", statement=statement, advice="see what it did meanwhile.")
    if lasted < soak and result.met:
        statement = f"{result.statement}. The soak ended after {format_duration(lasted)} of {format_duration(soak)}"
        return replace(result, outcome="inconclusive", statement=statement, advice="let the job run for longer.")
    return replace(result, statement=f"{result.statement}. All {len(windows)} windows of the soak are within the limit")
