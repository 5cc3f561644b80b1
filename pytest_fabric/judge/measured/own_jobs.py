"""Checks that the user's own job showed all its steps and ranks, and that the clock confirms its printed times."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from pytest_fabric.analysis.readings import Reading
from pytest_fabric.analysis.step_clock import ClockComparison, compare_with_clock
from pytest_fabric.analysis.windows import WindowGrid
from pytest_fabric.checks.checks import MeasuredCheck, TimedCheck
from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.units import format_duration
from pytest_fabric.evidence.index import Evidence, Series, Trial
from pytest_fabric.evidence.records import StepSummary
from pytest_fabric.evidence.steps import must_all_print
from pytest_fabric.judge.coverage import Coverage
from pytest_fabric.judge.measured.soak import slots_of
from pytest_fabric.judge.measured.timed import timed_readings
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
            "steps", asked, summary.steps, "some steps have no line in the output", "have the job print every step."
        )
    if trial.start.origin:
        reason = f"{trial.start.origin} has no more after the warm-up"
        return Coverage("steps", asked, summary.steps, reason, "ask for a longer log, or lower `steps`.")
    advice = "let the job run for `warmup` and `steps` together, and raise `timeout` if that takes longer."
    return Coverage("steps", asked, summary.steps, "the job ended or ran out of time first", advice)


def _ranks(trial: Trial, summary: StepSummary) -> Coverage:
    total = summary.lines
    timed = {each.rank for each in trial.profile.ranks} if trial.profile else set()
    lines = {rank: count if rank in timed or trial.start.origin else 0 for rank, count in summary.lines_by_rank}
    if not trial.start.origin and must_all_print(len(lines), trial.start.group_size):
        lines = dict.fromkeys(range(trial.start.group_size), 0) | lines
    # An imported log does not say which rank a process is.
    short = [
        f"{'one rank' if trial.start.origin else f'rank {rank}'} has {count:,} of the {counted(total, 'step line')}"
        for rank, count in lines.items()
        if count != total
    ]
    advice = "find out why that rank fell behind or stopped, or have only one rank print its steps."
    return Coverage("ranks", len(lines), len(lines) - len(short), listing(short), advice)


def held_against_clock(result: Result, check: TimedCheck, evidence: Evidence) -> Result:
    """Returns the result with how its steps were timed. It is undecided if that timing cannot support it."""
    if result.outcome == "error" or result.has_wrong_data:
        return result
    readings = [reading for reading in timed_readings(check, evidence)[0] if reading.assessment]
    summaries = [(reading, summary) for reading in readings if (summary := _summary_of(reading.trial))]
    for reading, summary in summaries:
        if summary.clocked:
            result = _with_clock(result, check, reading, summary)
        if result.met and evidence.run.format > 1 and (doubt := _doubt_from_jumps(reading, summary)):
            result = _undecided(result, doubt, "use a `pattern` that matches only the lines of training steps.")
        printing, ranks = len(summary.lines_by_rank), reading.trial.start.group_size
        if result.met and not reading.trial.start.origin and not must_all_print(printing, ranks):
            result = _adding(result, f"Only {printing:,} of the {ranks:,} ranks printed steps and could be timed")
    if any(summary.timed_by == "clock" for _, summary in summaries):
        source = "time stamps" if evidence.run.source == "import" else "arrival"
        result = _adding(result, f"The steps were timed by their lines' {source}")
    # Of several logs, one clear miss fails the check. A pass needs them all to be clear.
    doubts = [(reading, _doubt_from_rounding(reading, summary)) for reading, summary in summaries]
    deciding = [doubt for reading, doubt in doubts if reading.outcome == result.outcome != "inconclusive"]
    if deciding and (any(deciding) if result.met else all(deciding)):
        return _undecided(result, next(filter(None, deciding)), "ask for a longer log, or run the job live.")
    return result


def _with_clock(result: Result, check: TimedCheck, reading: Reading, summary: StepSummary) -> Result:
    clock = reading.trial.clock
    if clock is None or clock.count != summary.clocked:
        lacking = "the evidence lacks some of the times at which the job's lines arrived"
        return _undecided(result, lacking, MEASURE_AGAIN) if result.met else result
    if result.met and not summary.is_buffered and (doubt := _doubt_in_a_window(check, reading, clock)):
        return _undecided(result, doubt, _AFTER_UNDERSTATING)
    compared = compare_with_clock(reading.criterion, reading.series, clock, is_buffered=summary.is_buffered)
    figures = _both_figures(compared)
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


def _both_figures(compared: ClockComparison) -> str:
    return (
        f"job's own times give a {compared.statistic} of {format_duration(compared.printed)}, "
        f"but by the arrival of its lines it is {format_duration(compared.clock)}"
    )


def _doubt_in_a_window(check: TimedCheck, reading: Reading, clock: Series) -> str | None:
    """Describes the first window of a soak that misses the limit by the clock, and whose printed times hide that."""
    if not check.measurement.soak:
        return None
    grid, criterion = WindowGrid.of(check.measurement.soak, check.window), reading.criterion
    printed, clocked = (slots_of([each], grid)[0] for each in (reading.series, clock))
    # As when the windows were judged, one with too few samples is joined to the next.
    own, by_clock, first = Series(), Series(), 0
    for slot in sorted(printed.keys() | clocked.keys()):
        own, by_clock = own.joined(printed[slot]), by_clock.joined(clocked[slot])
        if own.count and by_clock.count and criterion.assess(by_clock).outcome == "fail":
            compared = compare_with_clock(criterion, own, by_clock, is_buffered=False)
            if compared.is_understated:
                start, end = (format_duration(grid.start_of(each)) for each in (first, slot + 1))
                return f"from {start} to {end} of the soak, the {_both_figures(compared)}"
        if criterion.has_enough(by_clock):
            own, by_clock, first = Series(), Series(), slot + 1
    return None


def _doubt_from_jumps(reading: Reading, summary: StepSummary) -> str | None:
    """Returns why a mean is not to be trusted, if it only passes by counting steps that the numbering jumped over."""
    if not summary.missing or (usual := median(reading.series.seconds)) <= reading.criterion.limit.quantity.value:
        return None
    jumped = counted(summary.missing, "step")
    return f"the numbering jumps over {jumped}, and the median of the steps that are shown is {format_duration(usual)}"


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
