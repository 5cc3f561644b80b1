"""Step times, as a distribution and in order, with their budgets."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from pytest_fabric.analysis.readings import read_flows
from pytest_fabric.checks.checks import MeasuredCheck
from pytest_fabric.evidence.index import Evidence, Series
from pytest_fabric.judge.measured.timed import planned_trials
from pytest_fabric.judge.results import Result
from pytest_fabric.report.html.drawing import OUTCOME_WORDS, Picture
from pytest_fabric.report.html.limits import Timed, has_figure, timed_limits
from pytest_fabric.report.html.plots import COUNT, SECONDS, Axis, Plot, around, from_zero
from pytest_fabric.text import counted

_BINS = 70
_MAX_DOTS = 600


def step_plots(groups: Sequence[Sequence[Result]], evidence: Evidence) -> Iterator[Picture]:
    jobs = defaultdict(list)
    for group in groups:
        check = group[0].check
        if isinstance(check, MeasuredCheck) and check.measurement.probe_type.is_job and has_figure(group[0]):
            jobs[check.name, check.measurement].append(group)
    for (name, measurement), members in jobs.items():
        check, budgets = members[0][0].check, list(timed_limits(members))
        assert isinstance(check, MeasuredCheck)
        readings = [each for trial in planned_trials(check, evidence)[0] for each in read_flows(trial)]
        valid = [reading for reading in readings if reading.is_valid]
        title = f"step_time.{name}, under {measurement.under}" if measurement.load else f"step_time.{name}"
        # Logs can hold several runs of one job. The plot shows the one that was judged worst.
        judged = [each for each in valid if budgets and each.series.seconds == budgets[0].worst.seconds]
        for reading in (judged or valid)[:1]:
            series = reading.series
            axis = around("step time", [*series.extremes, *_lines(budgets).values()], SECONDS)
            caption = _caption(series, budgets)
            if len(valid) > 1:
                caption += f" One of {len(valid)} runs."
            histogram = _histogram(series, axis, budgets)
            yield Picture(f"{title}: distribution", caption, histogram, results=[each.worst for each in budgets])
            yield _in_order(f"{title}: over time", series, axis, budgets, is_soak=bool(measurement.soak))


def _caption(series: Series, budgets: Sequence[Timed]) -> str:
    count = series.count
    basis = counted(count, "step") if series.repeats == 1 else f"{counted(count, 'mean')} of several steps"
    judged = [each for each in budgets if each.worst.value is not None]
    figures = [
        f"; {each.check.statistic} {each.worst.measured}, {OUTCOME_WORDS[each.worst.outcome]}" for each in judged
    ]
    return f"{basis}{''.join(figures)}."


def _histogram(series: Series, axis: Axis, budgets: Sequence[Timed]) -> Plot:
    counts: Counter[int] = Counter()
    for seconds, count in series.weighted():
        counts[int(axis.share(seconds) * _BINS)] += count
    plot = Plot(axis, from_zero("samples", counts.values(), COUNT, room=1.2))
    width = (plot.right - plot.left) / _BINS
    for place, count in sorted(counts.items()):
        height = max(2, plot.bottom - plot.y(count))  # One stall among thousands of steps must still show.
        plot.box("bar", plot.left + place * width, plot.bottom - height, width - 1, height, counted(count, "sample"))
    plot.vertical_limits(_lines(budgets))
    return plot


def _in_order(title: str, series: Series, axis: Axis, budgets: Sequence[Timed], *, is_soak: bool) -> Picture:
    points = list(series.by_time() if is_soak else enumerate(series.seconds, 1))
    name, unit = ("time into the soak", SECONDS) if is_soak else ("sample, after the warm-up", COUNT)
    plot = Plot(from_zero(name, (when for when, _ in points), unit, room=1.02), axis)
    if len(points) <= _MAX_DOTS:
        caption = "A dot for each sample."
        strokes = [f"M{plot.x(when):.1f} {plot.y(seconds):.1f}v0" for when, seconds in points]
    else:
        caption = "Each stroke spans the fastest and the slowest sample in its interval."
        columns = defaultdict(list)
        for when, seconds in points:
            columns[round(plot.x(when) / 2) * 2].append(seconds)
        strokes = [f"M{x} {plot.y(min(each)):.1f}V{plot.y(max(each)):.1f}" for x, each in columns.items()]
    plot.add("path", "samples dots" if len(points) <= _MAX_DOTS else "samples", d="".join(strokes))
    plot.horizontal_limits(_lines(budgets))
    return Picture(title, caption, plot)


def _lines(budgets: Sequence[Timed]) -> dict[str, float]:
    return {each.requirement: each.check.limit.quantity.value for each in budgets}
