"""Judges what only the user's own job can lack: steps, ranks, and step times that the clock bears out."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_fabric.analysis.readings import Reading, read_trial
from pytest_fabric.analysis.step_clock import compare_with_clock
from pytest_fabric.checks.checks import MeasuredCheck, TimedCheck
from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.units import format_duration
from pytest_fabric.evidence.index import Evidence, Trial
from pytest_fabric.evidence.records import StepSummary
from pytest_fabric.judge.coverage import Coverage
from pytest_fabric.judge.measured.timed import planned_trials
from pytest_fabric.judge.nodes import MEASURE_AGAIN
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing

_AFTER_UNDERSTATING = (
    "check what the printed time leaves out, and its unit. A `pattern` with only a `step` group is timed by the clock."
)


def _summary_of(trial: Trial) -> StepSummary | None:
    """Returns None for a trial that did not finish, and for a live run in format 1, which had other rules."""
    series = trial.flows.get(WHOLE_GROUP)
    return series.verified.steps if series and series.verified else None


def step_coverage(check: MeasuredCheck, evidence: Evidence) -> Iterator[Coverage]:
    """Yields the steps and the printing ranks of each run of a job that the check needs."""
    for measurement, _ in check.needs():
        for trial in evidence.trials_of(measurement) if measurement.probe_type.is_program else ():
            if summary := _summary_of(trial):
                yield _steps(trial, summary, measurement.steps)
                yield _ranks(trial, summary)


def _steps(trial: Trial, summary: StepSummary, asked: int | None) -> Coverage:
    if asked is None or summary.steps >= asked:
        return Coverage("steps", asked or summary.steps, summary.steps)
    if summary.missing:
        return Coverage(
            "steps", asked, summary.steps, "the lines of some are missing", "have the job print every step."
        )
    if trial.start.origin:
        reason = f"{trial.start.origin} has no more after the warm-up"
        return Coverage("steps", asked, summary.steps, reason, "ask for a longer log, or lower `steps`.")
    advice = "let the job run for `warmup` and `steps` together, and raise `timeout` if that takes longer."
    return Coverage("steps", asked, summary.steps, "the job ended or ran out of time before the rest", advice)


def _ranks(trial: Trial, summary: StepSummary) -> Coverage:
    total = summary.lines
    timed = {each.rank for each in trial.profile.ranks} if trial.profile else set()
    lines = {rank: count if rank in timed or trial.start.origin else 0 for rank, count in summary.lines_by_rank}
    # An imported log does not say which rank a process is.
    short = [
        f"{'one rank' if trial.start.origin else f'rank {rank}'} has {count:,} of the {counted(total, 'step line')}"
        for rank, count in lines.items()
        if count != total
    ]
    advice = "find out why that rank fell behind or stopped. A rank that prints any step must print them all."
    return Coverage("ranks", len(lines), len(lines) - len(short), listing(short), advice)


def held_against_clock(result: Result, check: TimedCheck, evidence: Evidence) -> Result:
    """Returns the result with how its steps were timed. It is undecided if that timing cannot support it."""
    trials = [] if result.outcome == "error" or result.has_wrong_data else planned_trials(check, evidence)[0]
    readings = [reading for trial in trials for reading in read_trial(trial, check.limit) if reading.assessment]
    summaries = [(reading, summary) for reading in readings if (summary := _summary_of(reading.trial))]
    for reading, summary in summaries:
        if summary.clocked:
            result = _with_clock(result, reading, summary)
    if any(summary.timed_by == "clock" for _, summary in summaries):
        source = "time stamps" if evidence.run.source == "import" else "arrival"
        result = _adding(result, f"The steps were timed by their lines' {source}")
    # Of several logs, one clear miss fails the check. A pass needs them all to be clear.
    doubts = [(reading, _doubt_from_rounding(reading, summary)) for reading, summary in summaries]
    deciding = [doubt for reading, doubt in doubts if reading.outcome == result.outcome != "inconclusive"]
    if deciding and (any(deciding) if result.met else all(deciding)):
        return _undecided(result, next(filter(None, deciding)), "ask for a longer log, or run the job live.")
    return result


def _with_clock(result: Result, reading: Reading, summary: StepSummary) -> Result:
    clock = reading.trial.clock
    if clock is None or clock.count != summary.clocked:
        lacking = "the evidence lacks some of the times at which the job's lines arrived"
        return _undecided(result, lacking, MEASURE_AGAIN) if result.met else result
    compared = compare_with_clock(reading.criterion, reading.series, clock, is_buffered=summary.is_buffered)
    figures = (
        f"job's own times give a {compared.statistic} of {format_duration(compared.printed)}, "
        f"but by the arrival of its lines it is {format_duration(compared.clock)}"
    )
    if compared.is_understated and result.met:
        # The time between lines may also hold an evaluation or a checkpoint, so the clock alone fails nothing.
        by_clock = reading.criterion.assess(clock)
        if summary.is_buffered or by_clock.outcome != "pass":
            return _undecided(result, f"the {figures}", _AFTER_UNDERSTATING)
        result = replace(result, value=by_clock.value, measured=format_duration(by_clock.value), seconds=clock.seconds)
        if by_clock.bound is not None:
            result = replace(result, bound=by_clock.bound, bound_text=format_duration(by_clock.bound))
        return _adding(result, f"The {figures}, which is also within the limit")
    if summary.is_buffered:
        return _adding(result, "Its lines came in bursts, so only the sum of its times was held against the clock")
    return _adding(result, f"The {figures}") if compared.is_understated or compared.is_overstated else result


def _doubt_from_rounding(reading: Reading, summary: StepSummary) -> str | None:
    """Returns why a log's time stamps are too coarse for this limit, if they are."""
    limit, series = reading.criterion.limit, reading.series
    if limit.statistic != "mean":
        return "time stamps in whole seconds can decide only `mean`" if summary.has_whole_seconds else None
    error = summary.rounding / series.operations
    if error and abs(reading.value - limit.quantity.value) < error:
        return f"the time stamps are rounded, so the mean is only known to within {format_duration(error)}"
    return None


def _adding(result: Result, sentence: str) -> Result:
    return replace(result, statement=f"{result.statement}. {sentence}")


def _undecided(result: Result, reason: str, advice: str) -> Result:
    return replace(_adding(result, f"Undecided: {reason}"), outcome="inconclusive", advice=advice)
