"""Attainment of each clause over many runs, each judged again from its evidence."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from pathlib import Path

from pytest_fabric.audit import provenance
from pytest_fabric.audit.agreement import (
    Agreement,
    differing_beyond_profiles,
    differing_keys,
    stored_thresholds,
    substitution,
    unstated_nodes,
)
from pytest_fabric.audit.windows import (
    RunStanding,
    Schedule,
    Standing,
    Window,
    scheduled_windows,
    standing_of,
    window_for_each,
)
from pytest_fabric.checks.profiles import REVISION, require_known_revision
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.storage import read_evidence
from pytest_fabric.judge.judged_run import SelectedThresholds, checks_for, judge_evidence
from pytest_fabric.text import counted, listing

_NAME_THEM = "Name the agreed file with --thresholds=FILE."


@dataclass(frozen=True)
class Attainment:
    clause: str
    windows: dict[Standing, list[Window]]

    @property
    def share(self) -> Fraction:
        return Fraction(len(self.windows["met"]), sum(map(len, self.windows.values())))


@dataclass(frozen=True)
class Record:
    agreed: SelectedThresholds
    """With the newest revision of the shipped profiles among the runs."""
    target: Fraction
    schedule: Schedule | None
    windows: list[Window]
    standings: list[dict[str, Standing]]
    """For each window, on each clause that applies to it."""
    clauses: list[Attainment]
    notes: list[str]

    @property
    def short(self) -> list[Attainment]:
        return [each for each in self.clauses if each.share < self.target]


class _Terms:
    """The thresholds that the runs of each revision of the shipped profiles are judged against."""

    def __init__(self, named: Agreement | None) -> None:
        self._named = named
        self.by_revision: dict[int, SelectedThresholds] = {}
        self._first_folders: dict[int, Path] = {}
        self._clauses: dict[int, set[str]] = {}

    def for_run(self, folder: Path, evidence: Evidence) -> SelectedThresholds:
        """Raises InputError if none are named, and the run's own are not those of the runs before it."""
        revision = evidence.run.profile_revision
        try:
            require_known_revision(revision)
            named = self._named.for_run(evidence) if self._named else None
        except InputError as error:
            raise InputError(f"{folder}: {error}") from None
        chosen = named or self._shared(folder, evidence)
        if revision not in self.by_revision:
            self.by_revision[revision], self._first_folders[revision] = chosen, folder
            checks = [check for check in checks_for(chosen, evidence) if check.required]
            self._clauses[revision] = {check.clause or f"{check.family}.{check.name}" for check in checks}
        return self.by_revision[revision]

    def clauses_lacking_in(self, revision: int) -> set[str]:
        """Those that only other revisions have."""
        return {name for names in self._clauses.values() for name in names} - self._clauses[revision]

    def _shared(self, folder: Path, evidence: Evidence) -> SelectedThresholds:
        own, revision = _own_terms(folder, evidence), evidence.run.profile_revision
        for other in [revision] if revision in self.by_revision else self.by_revision:
            if keys := differing_beyond_profiles(own.thresholds, revision, self.by_revision[other].thresholds, other):
                first = self._first_folders[other]
                raise InputError(f"{folder} has other thresholds than {first}: {listing(keys, '; ')}. {_NAME_THEM}")
        return own


def sla_record(
    folders: Sequence[Path], named: Agreement | None, target: Fraction, schedule: Schedule | None, now: datetime
) -> Record:
    """Only each run's standing is kept, so a year of evidence need not fit in memory."""
    terms, runs, others, outside = _Terms(named), [], [], []
    revisions: dict[Path, int] = {}
    for folder in folders:
        evidence = read_evidence(folder)
        _refuse_unfit(folder, evidence, now)
        if schedule and not schedule.covers(provenance.started(evidence)):
            # It may be from before the thresholds were amended, or a test was added.
            outside.append(folder)
            continue
        chosen = terms.for_run(folder, evidence)
        runs.append(_standing(folder, evidence, chosen))
        revisions[folder] = evidence.run.profile_revision
        if named and not _was_measured_with(chosen, folder, evidence):
            others.append(str(folder))
    examples = runs
    if not runs:
        # Which clauses were not measured shows only in a run.
        evidence = read_evidence(outside[0])
        examples = [_standing(outside[0], evidence, terms.for_run(outside[0], evidence))]
    agreed = terms.by_revision[max(terms.by_revision)]
    windows = scheduled_windows(runs, schedule) if schedule else window_for_each(runs)
    names = list(dict.fromkeys(name for run in examples for name in run.clauses))
    lacking = {folder: terms.clauses_lacking_in(revision) for folder, revision in revisions.items()}
    standings = [_standings_in(window, names, lacking) for window in windows]
    clauses = [_attainment(name, windows, standings) for name in names]

    notes = [_what_is_unseen(schedule), *_of_revisions(revisions, terms)]
    if schedule and (ahead := sum(not each.runs and now - each.start < schedule.every for each in windows)):
        notes.append(f"Not over yet, and counted as not measured: {counted(ahead, 'window')}.")
    if copies := len(runs) - len({run.identity for run in runs}):
        notes.append(f"Copies of a run count once ({counted(copies, 'folder')}).")
    if outside:
        notes.append(f"Left out, as outside the period: {counted(len(outside), 'folder')}.")
    if others:
        notes.append(f"Judged against {agreed.label}, but not shown to be measured with it: {listing(others)}.")
    if caveat := agreed.thresholds.device_type.caveat:
        notes.append(f"{caveat}.")
    return Record(agreed, target, schedule, windows, standings, clauses, list(filter(None, notes)))


def _of_revisions(revisions: Mapping[Path, int], terms: _Terms) -> Iterator[str]:
    for revision in sorted(terms.by_revision):
        folders = [str(folder) for folder in revisions if revisions[folder] == revision]
        if folders and revision < REVISION:
            yield f"Held to revision {revision} of the shipped profiles (the newest is {REVISION}): {listing(folders)}."
        if lacking := sorted(terms.clauses_lacking_in(revision)):
            yield f"Not in revision {revision}, so its runs count neither for nor against them: {listing(lacking)}."


def _own_terms(folder: Path, evidence: Evidence) -> SelectedThresholds:
    if problem := substitution(folder, evidence):
        raise InputError(f"{folder}: {problem}. {_NAME_THEM}")
    return stored_thresholds(folder, evidence)


def _was_measured_with(agreed: SelectedThresholds, folder: Path, evidence: Evidence) -> bool:
    if substitution(folder, evidence):
        return False
    return not differing_keys(stored_thresholds(folder, evidence).thresholds, agreed.thresholds)


def _standing(folder: Path, evidence: Evidence, agreed: SelectedThresholds) -> RunStanding:
    if agreed.smoke:
        raise InputError(f"{agreed.label} shows only that the tool works, and is no agreement. {_NAME_THEM}")
    if problem := unstated_nodes(agreed, evidence):
        raise InputError(f"{folder}: {problem}. Name a file that does with --thresholds=FILE.")
    return standing_of(judge_evidence(folder, evidence, agreed))


def _refuse_unfit(folder: Path, evidence: Evidence, now: datetime) -> None:
    if evidence.run.source == "import":
        raise InputError(f"{folder} is imported: its time is that of the import, so it belongs to no window.")
    if evidence.run.rehearsal:
        raise InputError(f"{folder} is {provenance.REHEARSAL}.")
    for problem in (*provenance.contradictions(evidence), provenance.from_the_future(evidence, now)):
        if problem:
            raise InputError(f"{folder}: {problem}.")


def _standings_in(window: Window, clauses: Sequence[str], lacking: Mapping[Path, set[str]]) -> dict[str, Standing]:
    """A run says nothing of a clause that its revision lacks. A window with no run has measured no clause."""
    standings = {}
    for clause in clauses:
        runs = [run for run in window.runs if clause not in lacking[run.folder]]
        if runs or not window.runs:
            standings[clause] = Window(window.start, runs).on(clause)
    return standings


def _attainment(clause: str, windows: Sequence[Window], standings: Sequence[Mapping[str, Standing]]) -> Attainment:
    by_standing: dict[Standing, list[Window]] = {"met": [], "missed": [], "not_measured": []}
    for window, standing in zip(windows, standings, strict=True):
        if clause in standing:
            by_standing[standing[clause]].append(window)
    return Attainment(clause, by_standing)


def _what_is_unseen(schedule: Schedule | None) -> str:
    if schedule is None:
        return "Each run is a window. A window with no run, or whose run was withheld, cannot be seen without --every."
    ends = ["before the first run"] * (not schedule.start) + ["after the last run"] * (not schedule.end)
    options = ["--from"] * (not schedule.start) + ["--until"] * (not schedule.end)
    return f"Windows {' and '.join(ends)} cannot be seen without {' and '.join(options)}." if ends else ""
