"""Writes an SLA record for the terminal and as JSON."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import groupby
from typing import Any

from pytest_fabric.audit.provenance import stamp
from pytest_fabric.audit.sla import SlaRecord
from pytest_fabric.audit.windows import WORST_FIRST, Schedule, Status, Window
from pytest_fabric.text import counted, listing, one_line

FORMAT = 1
_MOST_MET_SHOWN = 40
_HEADINGS = ("clause", "met", "missed", "not measured", "attainment", "target")


def sla_summary(record: SlaRecord) -> dict[str, Any]:
    # Windows are referred to by number, because runs on different nodes can start at the same time.
    numbers = {id(window): number for number, window in enumerate(record.windows)}
    return {
        "format": FORMAT,
        "attained": not record.unattained,
        "target": float(record.target),
        "every": record.schedule.every.total_seconds() if record.schedule else None,
        "thresholds": record.agreed.label if record.agreed else None,
        "thresholds_sha256": record.agreed.sha256 if record.agreed else None,
        "clauses": [
            {
                "clause": each.clause,
                "attained": each.share >= record.target,
                "attainment": float(each.share),
                "met": len(each.windows["met"]),
                "missed": [numbers[id(window)] for window in each.windows["missed"]],
                "not_measured": [numbers[id(window)] for window in each.windows["not_measured"]],
            }
            for each in record.clauses
        ],
        "windows": [
            {
                "start": window.start.isoformat(),
                "outcome": _outcome(statuses),
                "runs": [str(run.folder) for run in window.runs],
                "reasons": _reasons(window),
            }
            for window, statuses in zip(record.windows, record.statuses, strict=True)
        ],
        "notes": record.notes,
    }


def sla_lines(record: SlaRecord) -> list[str]:
    windows, target = counted(len(record.windows), "window"), f"{float(record.target * 100):.10g}%"
    if record.unattained or not record.agreed:
        unattained = listing([each.clause for each in record.unattained])
        last = f"SLA: NOT ATTAINED. Met in less than {target} of {windows}: {unattained}."
    else:
        last = f"SLA: ATTAINED. Every clause of {record.agreed.label} was met in at least {target} of {windows}"
        last += f", {_period(record.windows, record.schedule)}." if record.schedule else "."
    return [*_windows(record), "", *_table(record), "", *record.notes, last]


def _period(windows: Sequence[Window], schedule: Schedule) -> str:
    """Without --from and --until, the windows may cover far less time than the reader supposes."""
    return f"from {stamp(windows[0].start)} to {stamp(schedule.end or windows[-1].start + schedule.every)}"


def _reasons(window: Window) -> list[str]:
    return list(dict.fromkeys(f"{run.folder}: {run.why_not_measured}" for run in window.runs if run.why_not_measured))


def _windows(record: SlaRecord) -> Iterator[str]:
    statuses = dict(zip(map(id, record.windows), record.statuses, strict=True))
    met = {window for window in statuses if _outcome(statuses[window]) == "met"}
    hidden = met if len(met) > _MOST_MET_SHOWN else set()
    for has_runs, group in groupby(record.windows, key=lambda window: bool(window.runs)):
        windows = list(group)
        if has_runs:
            for window in windows:
                if id(window) not in hidden:
                    yield _window(window, statuses[id(window)])
                    yield from (f"  {reason}" for reason in _reasons(window))
        else:
            where = "this window" if len(windows) == 1 else f"{len(windows):,} windows from this one on"
            yield f"{stamp(windows[0].start)}  not measured: no run in {where}"
    if hidden:
        yield f"The cluster met the agreed thresholds in {counted(len(hidden), 'window')}, which --json lists."


def _outcome(statuses: Mapping[str, Status]) -> Status:
    return min(statuses.values(), key=WORST_FIRST.index, default="not_measured")


def _window(window: Window, statuses: Mapping[str, Status]) -> str:
    parts = [
        f"{status.replace('_', ' ')}: {listing(names)}"
        for status in ("missed", "not_measured")
        if (names := [name for name in statuses if statuses[name] == status])
    ]
    folders = listing(list(dict.fromkeys(str(run.folder) for run in window.runs)))
    return f"{stamp(window.start)}  {'; '.join(parts) or 'met the agreed thresholds in this window'} ({folders})"


def _table(record: SlaRecord) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for each in record.clauses:
        counts = (str(len(windows)) for windows in each.windows.values())
        verdict = "attained" if each.share >= record.target else "NOT attained"
        rows.append((one_line(each.clause), *counts, _percent(each.share), verdict))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _percent(share: Fraction) -> str:
    """Formats a share, rounded down so that a miss never looks equal to the target."""
    return f"{math.floor(share * 100_000) / 1000:g}%"
