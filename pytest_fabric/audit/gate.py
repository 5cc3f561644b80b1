"""Whether a run gets through the gate, and every reason why not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from pytest_fabric.audit import provenance
from pytest_fabric.audit.agreement import Agreement, differing_keys, stored_thresholds, substitution, unstated_nodes
from pytest_fabric.audit.stored_reports import disagreements
from pytest_fabric.checks.units import Quantity
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.storage import JUNIT, THRESHOLDS, read_evidence
from pytest_fabric.judge.judged_run import JudgedRun, judge_evidence
from pytest_fabric.text import counted, listing

_NOT_ACCEPTED = {
    "reject": "a required check failed",
    "inconclusive": "a required check was not measured or not decided",
    "partial": "not every required check was selected",
    "smoke": "cpu-smoke shows only that the tool works",
}


@dataclass(frozen=True)
class Policy:
    agreed: Agreement
    now: datetime
    max_age: Quantity | None = None
    allow_imported: bool = False


@dataclass(frozen=True)
class Decision:
    folder: Path
    report: JudgedRun | None
    """Against the agreed thresholds. None for a rehearsal, and where the folder cannot be read."""
    refusals: list[str]
    repeats: Path | None = None
    """The earlier folder that holds the same run."""
    is_unreadable: bool = False

    @property
    def verdict_line(self) -> str | None:
        """It leaves out an `accept` that is refused, which would read as the gate's last word."""
        if not self.report:
            return None
        if self.refusals and self.report.judgement.verdict == "accept":
            return provenance.earlier_revision(self.report.evidence)
        return provenance.dated_verdict(self.report)


def decide_all(folders: Sequence[Path], policy: Policy) -> list[Decision]:
    """Every folder is examined, because a copy of an accepted run may have been changed."""
    decisions = []
    first: dict[object, Path] = {}
    for folder in folders:
        decision = _decide(folder, policy)
        run = provenance.identity(decision.report.evidence) if decision.report else folder
        key = (run, *decision.refusals)
        decisions.append(replace(decision, repeats=first.get(key)))
        first.setdefault(key, folder)
    return decisions


def _decide(folder: Path, policy: Policy) -> Decision:
    try:
        evidence = read_evidence(folder)
        if evidence.run.rehearsal:
            return Decision(folder, None, [f"the run is {provenance.REHEARSAL}"])
        run, agreed = evidence.run, policy.agreed.for_run(evidence)
        chosen = replace(agreed, smoke=agreed.smoke or run.smoke, is_automatic=run.automatic)
        judged = judge_evidence(folder, evidence, chosen)
        refusals = [*_of_verdict(judged), *_of_terms(judged, policy), *_of_files(judged)]
    except InputError as error:
        return Decision(folder, None, [str(error).rstrip(".")], is_unreadable=True)
    return Decision(folder, judged, refusals)


def _of_verdict(judged: JudgedRun) -> Iterator[str]:
    verdict = judged.judgement.verdict
    if verdict == "accept":
        return
    results = [result for result in judged.judgement.results if result.check.required and not result.met]
    unmet = [each.check.label for each in results if verdict != "reject" or each.outcome == "fail"]
    if verdict == "inconclusive" and not judged.evidence.ended:
        yield "the verdict is inconclusive: the run did not finish"
    else:
        yield f"the verdict is {verdict}: {_NOT_ACCEPTED[verdict]}{f' ({listing(unmet)})' if unmet else ''}"


def _of_terms(judged: JudgedRun, policy: Policy) -> Iterator[str]:
    evidence = judged.evidence
    yield from provenance.contradictions(evidence)
    if problem := unstated_nodes(judged.chosen, evidence):
        yield problem
    is_imported = evidence.run.source == "import"
    if is_imported and not policy.allow_imported:
        yield f"the evidence is from {counted(len(evidence.sources), 'imported file')}, which needs --allow-imported"
    if problem := provenance.from_the_future(evidence, policy.now):
        yield problem
    if not policy.max_age:
        return
    start = provenance.started(evidence)
    if is_imported:
        yield "imported evidence cannot satisfy --max-age: its time is that of the import, not of the measurement"
    elif (policy.now - start).total_seconds() > policy.max_age.value:
        yield f"the run started at {provenance.stamp(start)}, more than {policy.max_age.text} ago"


def _of_files(judged: JudgedRun) -> Iterator[str]:
    folder, evidence = judged.folder, judged.evidence
    is_live = evidence.run.source == "live"
    if problem := substitution(folder, evidence):
        yield problem
        return
    if is_live and not (folder / JUNIT).is_file():
        yield f"{JUNIT} is missing"
    if (folder / THRESHOLDS).is_file():
        used = stored_thresholds(folder, evidence)
        if is_live and (keys := differing_keys(used.thresholds, judged.chosen.thresholds)):
            yield f"the run was measured with other thresholds than {judged.chosen.label}: {listing(keys, '; ')}"
        if used.resolved != judged.chosen.resolved:
            # The JUnit file was written for those.
            judged = judge_evidence(folder, evidence, used)
    yield from disagreements(judged, [JUNIT])
