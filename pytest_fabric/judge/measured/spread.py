"""Judges `spread`: how far the worst flow is below the median of all flows. No confidence bound applies."""

from pytest_fabric.analysis.readings import Reading
from pytest_fabric.analysis.spread import floor_of, plain_floor, read_trials
from pytest_fabric.checks.checks import Limit, SpreadCheck
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.findings import advice
from pytest_fabric.judge.measured.cuts import caveat_on_cuts, cut_gaps
from pytest_fabric.judge.measured.scans import deciding_attempts, obstacle_of
from pytest_fabric.judge.measured.summaries import Gap, gap_of, place_of, with_gaps
from pytest_fabric.judge.measured.timed import gap_on, planned_trials
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing


def _readings(check: SpreadCheck, floor: Limit, evidence: Evidence) -> tuple[list[Reading], list[Gap]]:
    """Returns the flows that the spread is taken over, and those that should be among them but are missing."""
    measurement = check.measurement
    if measurement.scope_type.is_cut:
        cuts = [trial for trial in evidence.trials_of(measurement) if trial.start.purpose == "first"]
        return read_trials(cuts, floor), cut_gaps(check, evidence)
    if measurement.scope_type.is_pair_scan:
        deciding = deciding_attempts(measurement, floor, evidence)
        gaps = [gap_on(" and ".join(pair), list(pair), evidence) for pair, attempt in deciding.items() if not attempt]
        readings = [reading for attempt in deciding.values() if attempt for reading in attempt.readings]
        return readings, obstacle_of(measurement, evidence) + gaps
    trials, gaps = planned_trials(check, evidence)
    return read_trials(trials, floor), gaps


def slow_nodes(check: SpreadCheck, evidence: Evidence) -> list[str]:
    """For a measurement inside each node, returns the nodes that are too far below the median."""
    floor = floor_of(check, evidence)
    readings = _readings(check, floor, evidence)[0] if floor else []
    return list(dict.fromkeys(each.trial.start.nodes[0] for each in readings if each.outcome == "fail"))


def judge_spread(check: SpreadCheck, evidence: Evidence) -> Result:
    floor = floor_of(check, evidence) or plain_floor(1, check.measurement)
    readings, gaps = _readings(check, floor, evidence)
    gaps += [gap_of(reading, evidence) for reading in readings if reading.outcome == "error"]
    gaps += [Gap(place_of(each, evidence), each.figure, advice.AFTER_WRONG_DATA) for each in readings if each.faults]
    ranked = sorted((reading for reading in readings if reading.assessment), key=lambda reading: reading.value)
    if len(ranked) < 2:
        lone = Gap("", "a spread needs at least two figures, and there is one", "remove `spread`.")
        return with_gaps(Result(check, "error", ""), gaps or [lone])

    middle, worst = floor.quantity.value / (1 - check.spread.value), ranked[0]
    spread = max(0.0, 1 - worst.value / middle)
    missed = [reading for reading in ranked if reading.outcome == "fail"]
    statement = (
        f"the worst of {counted(len(ranked), 'figure')}, {place_of(worst, evidence)} at {worst.figure}, "
        f"is {spread:.1%} below their median; required at most {check.spread.text} (compared plainly)"
    )
    if len(missed) > 1:
        statement += f". Too far below: {listing([f'{place_of(each, evidence)} at {each.figure}' for each in missed])}"
    result = Result(
        check,
        "fail" if missed else "pass",
        statement + caveat_on_cuts(check, evidence),
        advice=advice.after_miss(worst.trial.start, evidence.run.device),
        measured=f"{spread:.1%}",
        value=spread,
        bound_text="plain",
        samples=worst.series.count,
        window=worst.series.window,
        is_complete=not gaps,
        coverage=len(ranked) / (len(ranked) + len(gaps)),
        trials=list(dict.fromkeys(reading.trial.start.id for reading in missed)),
    )
    return with_gaps(result, gaps) if gaps and not missed else result
