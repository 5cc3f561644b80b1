"""Plots of a soak's windows, and of figures under load beside their quiet ones."""

from collections.abc import Iterator, Sequence

from pytest_fabric.analysis.outcomes import WORST_FIRST
from pytest_fabric.checks.checks import SlowdownCheck
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.measured.contention import describe_load, slowdown_of
from pytest_fabric.judge.results import Result
from pytest_fabric.report.html.drawing import OUTCOME_WORDS, Picture, abridged, mark_key
from pytest_fabric.report.html.limits import Timed
from pytest_fabric.report.html.plots import SECONDS, Axis, Plot, from_zero, unit_of
from pytest_fabric.text import counted


def soak_plots(limits: Sequence[Timed]) -> Iterator[Picture]:
    for timed in limits:
        result = next((each for each in timed.results if each.windows), None)
        if result is None:
            continue
        limit, windows, unit = timed.check.limit, result.windows, unit_of(timed.check.limit)
        up = from_zero(_quantity(timed), [limit.quantity.value, *(window.value for window in windows)], unit)
        plot = Plot(from_zero("time into the soak", [timed.check.measurement.soak or 0], SECONDS, room=1.02), up)
        # Misses are drawn last, so that nothing covers them.
        for window in sorted(windows, key=lambda window: -WORST_FIRST.index(window.outcome)):
            start, end, y = plot.x(window.start), plot.x(window.end), plot.y(window.value)
            tip = f"{window.start:g} to {window.end:g} s: {unit.show(window.value)}"
            plot.line("curve", start, y, end, y)
            plot.mark(window.outcome, (start + end) / 2, y, 3 if window.outcome == "pass" else 4.5, tip)
        plot.horizontal_limits({timed.requirement: limit.quantity.value})
        where = f" on {result.check.node}, the worst node" if result.check.node and len(timed.results) > 1 else ""
        legend = [mark_key(outcome) for outcome in WORST_FIRST if any(each.outcome == outcome for each in windows)]
        caption = f"{counted(len(windows), 'window')} of the soak{where}, each shown by its worst flow."
        yield Picture(timed.title, caption, plot, legend, [result])


def contention_plots(limits: Sequence[Timed], results: Sequence[Result], evidence: Evidence) -> Iterator[Picture]:
    slowdowns = {
        (each.check.measurement, each.check.of): each for each in results if isinstance(each.check, SlowdownCheck)
    }
    for timed in limits:
        measurement, limit = timed.check.measurement, timed.check.limit
        # A result has no slowdown if the load was not running, because its figure would then be a quiet one.
        slowed = [result for result in timed.results if result.slowdown is not None]
        if not slowed:
            continue
        node = max(slowed, key=lambda result: result.slowdown or 0).check.node
        if not (found := slowdown_of(measurement, limit, node, evidence)):
            continue
        lengths = [found.quiet.value, found.loaded.value, limit.quantity.value]
        rows = Axis("", 0, 2.5, {1.5: "quiet", 0.55: abridged(measurement.under, 14)})
        plot = Plot(from_zero(_quantity(timed), lengths, unit_of(limit), room=1.25), rows, height=160)
        for height, kind, reading in zip(rows.ticks, ("bar quiet", "bar"), (found.quiet, found.loaded), strict=True):
            plot.box(kind, plot.left, plot.y(height) - 12, plot.x(reading.value) - plot.left, 24, reading.figure)
        plot.vertical_limits({timed.requirement: limit.quantity.value})
        for height, reading in zip(rows.ticks, (found.quiet, found.loaded), strict=True):
            plot.label(plot.x(reading.value), plot.y(height), reading.figure)
        flow = " ".join(
            filter(None, (node if measurement.scope_type.is_local else None, found.loaded.name(evidence.run.device)))
        )
        where = f" for {flow}, which is slowed most" if flow else ""
        bounded = slowdowns.get((measurement, limit))
        allowed = f"; {OUTCOME_WORDS[bounded.outcome]}, against {bounded.required}" if bounded else ""
        caption = f"Slowdown {found.share:.1%}{where}{allowed}. {describe_load(measurement, evidence)}."
        yield Picture(timed.title, caption, plot, results=[bounded] if bounded else [])


def _quantity(timed: Timed) -> str:
    check = timed.check
    return check.measurement.probe_type.figure_name(check.limit.statistic, check.limit.dimension)
