"""Each run's standing on each clause, and the windows of time that runs fall into."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Literal

from pytest_fabric.audit import provenance
from pytest_fabric.checks.checks import Check, NodeCountCheck
from pytest_fabric.errors import InputError
from pytest_fabric.judge.judged_run import JudgedRun, checks_for
from pytest_fabric.judge.own_tests import own_checks

Standing = Literal["missed", "not_measured", "met"]

WORST_FIRST: tuple[Standing, ...] = ("missed", "not_measured", "met")
INTEGRITY = "run.integrity"
"""The clause for what rejects a run even on a check that is not required: wrong data, or hardware lost in the run."""
MOST_WINDOWS = 200_000
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


@dataclass(frozen=True)
class RunStanding:
    folder: Path
    identity: Hashable
    start: datetime
    clauses: dict[str, Standing]
    integrity: Standing
    """On INTEGRITY, where `clauses` lacks it."""

    def on(self, clause: str) -> Standing:
        return self.clauses.get(clause, self.integrity if clause == INTEGRITY else "not_measured")


@dataclass(frozen=True)
class Window:
    start: datetime
    runs: Sequence[RunStanding]

    def on(self, clause: str) -> Standing:
        return _worst(run.on(clause) for run in self.runs)

    def on_all(self, clauses: Iterable[str]) -> Standing:
        return _worst(map(self.on, clauses))


@dataclass(frozen=True)
class Schedule:
    every: timedelta
    start: datetime | None = None
    end: datetime | None = None

    def covers(self, time: datetime) -> bool:
        return (not self.start or self.start <= time) and (not self.end or time < self.end)


def _worst(standings: Iterable[Standing]) -> Standing:
    return min(standings, key=WORST_FIRST.index, default="not_measured")


def standing_of(judged: JudgedRun) -> RunStanding:
    evidence, judgement = judged.evidence, judged.judgement
    # What held on too few nodes, or in a run that was cut off, was not shown to hold.
    is_whole = evidence.ended and not evidence.node_faults and not any(map(_counts_nodes, judgement.not_selected))
    is_whole &= all(result.met for result in judgement.results if _counts_nodes(result.check))
    standings: list[tuple[Check, Standing]] = [
        (each.check, "missed" if each.outcome == "fail" else "met" if each.met and is_whole else "not_measured")
        for each in judgement.results
    ]
    standings += [(check, "not_measured") for check in judgement.not_selected]
    agreed = {each.id for each in (*checks_for(judged.chosen, evidence), *own_checks(evidence)) if each.required}
    clauses: dict[str, Standing] = {}
    for check, standing in standings:
        if check.required:
            clause = (check.clause or f"{check.family}.{check.name}") if check.id in agreed else INTEGRITY
            clauses[clause] = _worst([standing, clauses.get(clause, "met")])
    integrity: Standing = "met" if is_whole else "not_measured"
    return RunStanding(judged.folder, provenance.identity(evidence), provenance.started(evidence), clauses, integrity)


def _counts_nodes(check: Check) -> bool:
    return isinstance(check, NodeCountCheck)


def window_for_each(runs: Sequence[RunStanding]) -> list[Window]:
    """Copies of one run share a window."""
    copies: dict[Hashable, list[RunStanding]] = {}
    for run in sorted(runs, key=lambda run: run.start):
        copies.setdefault(run.identity, []).append(run)
    return [Window(same[0].start, same) for same in copies.values()]


def scheduled_windows(runs: Sequence[RunStanding], schedule: Schedule) -> list[Window]:
    """On the clock, not from the first run: a timer's jitter would put two runs in one window and none in the next."""
    origin, every = schedule.start or _EPOCH, schedule.every
    by_number: dict[int, list[RunStanding]] = {}
    for run in sorted(runs, key=lambda run: run.start):
        if schedule.covers(run.start):
            by_number.setdefault((run.start - origin) // every, []).append(run)
    if not by_number and not (schedule.start and schedule.end):
        raise InputError("no run started in the period that --from or --until gives.")
    first = 0 if schedule.start else min(by_number)
    after = -((origin - schedule.end) // every) if schedule.end else max(by_number) + 1
    if after - first > MOST_WINDOWS:
        raise InputError(f"--every gives {after - first:,} windows, more than the limit of {MOST_WINDOWS:,}.")
    return [Window(origin + number * every, by_number.get(number, ())) for number in range(first, after)]
