"""Bandwidth and latency against message size."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from pytest_fabric.analysis.outcomes import WORST_FIRST
from pytest_fabric.analysis.readings import read_flows
from pytest_fabric.checks.measurements import QUIET
from pytest_fabric.checks.units import RATE, format_size
from pytest_fabric.evidence.index import Evidence, Trial
from pytest_fabric.evidence.records import TrialStart
from pytest_fabric.judge.measured.timed import planned_trials
from pytest_fabric.report.html.drawing import Picture, line_key, mark_key
from pytest_fabric.report.html.limits import Timed
from pytest_fabric.report.html.plots import SECONDS, Plot, around, from_zero, size_axis, unit_in
from pytest_fabric.text import counted, listing

_NEIGHBOURS = 4.1
"""Sizes further apart than this factor are not joined by a line, because nothing is known between them."""


class Sweep(NamedTuple):
    """What trials must have in common to lie on one curve."""

    op: str | None
    nodes: int
    ranks: int
    manner: str
    in_place: bool

    @classmethod
    def of(cls, trial_start: TrialStart) -> "Sweep":
        each = trial_start.measurement
        manner = {
            "across a cut": each.scope_type.is_cut,
            "both ways": each.direction == "both",
            "in place": each.in_place,
            f"under {each.under}": each.under != QUIET,
        }
        words = "".join(f", {word}" for word, applies in manner.items() if applies)
        return cls(
            each.op, len(trial_start.nodes), trial_start.group_size // len(trial_start.nodes), words, each.in_place
        )

    def __str__(self) -> str:
        group = f"{counted(self.nodes, 'node')} \N{MULTIPLICATION SIGN} {counted(self.ranks, 'rank')}"
        return f"{self.op or 'messages'} on {group}{self.manner}"


class Point(NamedTuple):
    usual: float
    worst: float


def sweep_plots(limits: Sequence[Timed], evidence: Evidence) -> Iterator[Picture]:
    trials: dict[Sweep, dict[int, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    judged = {timed.check.measurement for timed in limits}
    for trial in evidence.trials.values():
        measurement = trial.start.measurement
        if measurement.load and measurement not in judged:
            continue  # Only the judge knows whether the load was running.
        if measurement.probe_type.has_size_curve and measurement.size and trial.start.purpose == "first":
            trials[Sweep.of(trial.start)][measurement.size].append(trial)
    limited: dict[Sweep, list[Timed]] = defaultdict(list)
    for timed in limits:
        for sweep in _sweeps_under(timed, evidence):
            limited[sweep].append(timed)
    for sweep in dict.fromkeys([*limited, *(each for each in trials if not each.in_place)]):
        if len(trials[sweep]) > 1:
            times = {size: seconds for size, each in sorted(trials[sweep].items()) if (seconds := _times(each))}
            if len(times) > 1:
                yield from _plots(sweep, times, trials[sweep], limited[sweep])


def _sweeps_under(timed: Timed, evidence: Evidence) -> list[Sweep]:
    measurement = timed.check.measurement
    if not measurement.probe_type.has_size_curve:
        return []
    is_whole = measurement.scope_type.is_whole_cluster
    trials = planned_trials(timed.check, evidence)[0] if is_whole else evidence.trials_of(measurement)
    return list(dict.fromkeys(Sweep.of(trial.start) for trial in trials))


def _times(trials: Sequence[Trial]) -> list[float]:
    """Returns one time for each valid flow. Batched trials are preferred, because timing one by one adds overhead."""
    batched = [trial for trial in trials if trial.start.measurement.timing == "batch"]
    readings = (each for trial in batched or trials for each in read_flows(trial) if each.is_valid)
    return [(max if each.trial.start.measurement.tool else median)(each.series.seconds) for each in readings]


def _plots(
    sweep: Sweep, times: Mapping[int, list[float]], trials: Mapping[int, list[Trial]], limits: Sequence[Timed]
) -> Iterator[Picture]:
    ranks, measurements = sweep.nodes * sweep.ranks, {size: trials[size][0].start.measurement for size in times}
    latency = {size: Point(median(seconds), max(seconds)) for size, seconds in times.items()}
    basis = "The tool's own figures" if all(each.tool for each in measurements.values()) else "Medians"
    groups = max(map(len, times.values()))
    repeats = f", from up to {groups:,} measurements at each" if groups > 1 else ""
    caption = f"{basis} at {len(times)} sizes{repeats}."
    floors = [each for each in limits if each.check.limit.is_rate]
    for statistic in dict.fromkeys(each.check.limit.statistic for each in floors) or ["busbw"]:
        work = {size: each.probe_type.work(each, statistic, ranks) for size, each in measurements.items()}
        rates = {size: Point(*(work[size] / seconds for seconds in point)) for size, point in latency.items()}
        its_own = [each for each in floors if each.check.limit.statistic == statistic]
        yield _plot(f"Bandwidth of {sweep}", caption, statistic if sweep.op else "bandwidth", rates, its_own)
    if sweep.op:  # Messages between nodes are queued, so their time is not a latency.
        ceilings = [each for each in limits if not each.check.limit.is_rate]
        yield _plot(f"Latency of {sweep}", caption, None, latency, ceilings)


def _plot(title: str, caption: str, rate: str | None, points: Mapping[int, Point], limits: Sequence[Timed]) -> Picture:
    judged = [(each, each.worst.value) for each in limits if isinstance(each.worst.value, float)]
    heights = [value for point in points.values() for value in point]
    heights += [each.check.limit.quantity.value for each in limits] + [value for _, value in judged]
    unit = unit_in(limits[0].check.limit.dimension if limits else RATE) if rate else SECONDS
    up = from_zero(rate, heights, unit) if rate else around("time", heights, unit)
    plot = Plot(size_axis([*points, *(each.check.size or 1 for each in limits)]), up)

    differs = any(point.usual != point.worst for point in points.values())
    legend = [line_key("curve", "median"), line_key("curve worst", "worst")] if differs else []
    _curve(plot, "curve", {size: point.usual for size, point in points.items()}, unit.show)
    if differs:
        _curve(plot, "curve worst", {size: point.worst for size, point in points.items()}, unit.show)
    for each in limits:
        x, y = plot.x(each.check.size or 1), plot.y(each.check.limit.quantity.value)
        plot.line("limit solid", x - 11, y, x + 11, y, f"{each.title}: {each.requirement}")
    for each, value in sorted(judged, key=lambda pair: -WORST_FIRST.index(pair[0].worst.outcome)):  # Misses on top.
        tip = f"{each.title}: {each.worst.measured}"
        plot.mark(each.worst.outcome, plot.x(each.check.size or 1), plot.y(value), 4.5, tip)
    stated = list(dict.fromkeys(each.requirement for each in limits))
    if limits:
        legend.append(line_key("limit solid", listing(stated, "; ")))
    legend += [mark_key(outcome) for outcome in WORST_FIRST if any(each.worst.outcome == outcome for each, _ in judged)]
    if judged:
        caption += " Large marks are the figures that were judged."
    return Picture(title, caption, plot, legend, [each.worst for each, _ in judged])


def _curve(plot: Plot, kind: str, values: Mapping[int, float], show: Callable[[float], str]) -> None:
    for a, b in pairwise(values):
        if b / a <= _NEIGHBOURS:
            plot.line(kind, plot.x(a), plot.y(values[a]), plot.x(b), plot.y(values[b]))
    for size, value in values.items():
        plot.add("circle", kind, f"{format_size(size)}: {show(value)}", cx=plot.x(size), cy=plot.y(value), r=2.2)
