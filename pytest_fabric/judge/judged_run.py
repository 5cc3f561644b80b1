"""A run together with its thresholds and its judgement."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_fabric.checks.checks import Check, HardwareFaultCheck, LogsCheck
from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.profiles import AUTOMATIC, AUTOMATIC_SMOKE, shipped_profiles
from pytest_fabric.checks.rehearsal import changes_to
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.garbage import without_collecting_garbage
from pytest_fabric.judge.logs import has_doubtful_logs
from pytest_fabric.judge.verdict import Judgement, judge_run
from pytest_fabric.text import one_line

NO_PROFILE = "the implicit checks"


@dataclass(frozen=True)
class SelectedThresholds:
    """The thresholds that a run is judged against."""

    thresholds: Thresholds
    label: str
    resolved: bytes
    """The content of the run's thresholds.yaml."""
    smoke: bool = False
    is_automatic: bool = False
    reason: str | None = None
    """Why these thresholds were selected, where the user's options do not show it."""
    notes: tuple[str, ...] = ()
    """For limits that the run chose, the lines that explain them and give the file for an acceptance."""

    @property
    def title(self) -> str:
        """The thresholds' `name` and their file. A name that only comes from an extended profile is left out."""
        name = self.thresholds.name
        if not name or name == self.label or name in (*shipped_profiles(), AUTOMATIC, AUTOMATIC_SMOKE):
            return self.label
        return f'"{one_line(name)}" ({self.label})'

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.resolved).hexdigest()


@dataclass(frozen=True)
class JudgedRun:
    """All that the reports are written from."""

    folder: Path
    evidence: Evidence
    chosen: SelectedThresholds
    judgement: Judgement
    replayed: bool = True
    """False only in the live run that took the evidence."""

    @cached_property
    def changes(self) -> dict[str, list[str]]:
        """For a rehearsal, how it departed from the thresholds, by key or entry."""
        run, checks = self.evidence.run, (result.check for result in self.judgement.results)
        return changes_to(self.chosen.thresholds, checks, len(run.nodes)) if run.rehearsal else {}


@without_collecting_garbage()
def judge_evidence(folder: Path, evidence: Evidence, chosen: SelectedThresholds) -> JudgedRun:
    checks = checks_for(chosen, evidence)
    judgement = judge_run(checks, evidence.not_selected, chosen.thresholds, evidence, smoke=chosen.smoke)
    return JudgedRun(folder, evidence, chosen, judgement)


def checks_for(chosen: SelectedThresholds, evidence: Evidence) -> list[Check]:
    is_import = evidence.run.source == "import"
    checks = expand_checks(chosen.thresholds, evidence.run.nodes, automatic=chosen.is_automatic, from_logs=is_import)
    if is_import and has_doubtful_logs(evidence):
        checks.append(LogsCheck())
    checks += [HardwareFaultCheck(node=node) for node in evidence.hardware_faults]
    return checks
