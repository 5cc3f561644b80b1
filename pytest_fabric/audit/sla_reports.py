"""An SLA record, for the terminal and as JSON."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import groupby
from typing import Any

from pytest_fabric.audit.provenance import stamp
from pytest_fabric.audit.sla import Record
from pytest_fabric.audit.windows import WORST_FIRST, Standing, Window
from pytest_fabric.text import counted, listing, one_line

FORMAT = 1
_MOST_MET_SHOWN = 40
_HEADINGS = ("clause", "met", "missed", "not measured", "attainment", "target")


def sla_summary(record: Record) -> dict[str, Any]:
    # By number, since runs on different nodes can start at the same time.
    numbers = {id(window): number for number, window in enumerate(record.windows)}
    return {
        "format": FORMAT,
        "attained": not record.short,
        "target": float(record.target),
        "every": record.schedule.every.total_seconds() if record.schedule else None,
        "thresholds": record.agreed.label,
        "thresholds_sha256": record.agreed.sha256,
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
                "outcome": _outcome(standings),
                "runs": [str(run.folder) for run in window.runs],
            }
            for window, standings in zip(record.windows, record.standings, strict=True)
        ],
        "notes": record.notes,
    }


def sla_lines(record: Record) -> list[str]:
    windows, target = counted(len(record.windows), "window"), f"{float(record.target * 100):.10g}%"
    if record.short:
        short = listing([each.clause for each in record.short])
        last = f"SLA: NOT ATTAINED. Met in less than {target} of {windows}: {short}."
    else:
        last = f"SLA: ATTAINED. Every clause of {record.agreed.label} was met in at least {target} of {windows}."
    return [*_windows(record), "", *_table(record), "", *record.notes, last]


def _windows(record: Record) -> Iterator[str]:
    standings = dict(zip(map(id, record.windows), record.standings, strict=True))
    met = {window for window in standings if _outcome(standings[window]) == "met"}
    hidden = met if len(met) > _MOST_MET_SHOWN else set()
    for has_runs, group in groupby(record.windows, key=lambda window: bool(window.runs)):
        windows = list(group)
        if has_runs:
            yield from (_window(window, standings[id(window)]) for window in windows if id(window) not in hidden)
        else:
            where = "this window" if len(windows) == 1 else f"{len(windows):,} windows from this one on"
            yield f"{stamp(windows[0].start)}  not measured: no run in {where}"
    if hidden:
        yield f"The cluster met the agreed thresholds in {counted(len(hidden), 'window')}, which --json lists."


def _outcome(standings: Mapping[str, Standing]) -> Standing:
    return min(standings.values(), key=WORST_FIRST.index, default="not_measured")


def _window(window: Window, standings: Mapping[str, Standing]) -> str:
    parts = [
        f"{standing.replace('_', ' ')}: {listing(names)}"
        for standing in ("missed", "not_measured")
        if (names := [name for name in standings if standings[name] == standing])
    ]
    folders = listing(list(dict.fromkeys(str(run.folder) for run in window.runs)))
    return f"{stamp(window.start)}  {'; '.join(parts) or 'met the agreed thresholds in this window'} ({folders})"


def _table(record: Record) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for each in record.clauses:
        counts = (str(len(windows)) for windows in each.windows.values())
        verdict = "attained" if each.share >= record.target else "NOT attained"
        rows.append((one_line(each.clause), *counts, _percent(each.share), verdict))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _percent(share: Fraction) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return f"{math.floor(share * 100_000) / 1000:g}%"
