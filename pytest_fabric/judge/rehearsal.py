"""The results of a rehearsal. Whether each check can be measured is judged, and its limit is not."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from pytest_fabric.analysis.readings import read_flows
from pytest_fabric.checks.checks import Check, ConnectivityCheck, MeasuredCheck, NodeWorksCheck, PathCheck
from pytest_fabric.checks.rehearsal import rehearsed_thresholds, stand_in_for
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.checks.topology import UNDER_LOAD, key_of
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.findings.finding import Finding
from pytest_fabric.judge.measured.summaries import gap_of, with_gaps
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted

NOT_JUDGED = "not_judged"

Judge = Callable[[Check, Thresholds, Evidence], Result]


@dataclass(frozen=True)
class NotJudged(Result):
    """Its `outcome` is `inconclusive`, so that code which knows nothing of rehearsals never takes it for met."""


def shown_outcome(result: Result) -> str:
    return NOT_JUDGED if isinstance(result, NotJudged) else result.outcome


def judge_rehearsed(check: Check, thresholds: Thresholds, evidence: Evidence, judge: Judge) -> Result:
    """`judge` is asked about the check's stand-in. The result is about the check itself."""
    stand_in = stand_in_for(check, evidence.run.device, len(evidence.run.nodes))
    result = judge(stand_in.check, rehearsed_thresholds(thresholds), evidence)
    if isinstance(check, NodeWorksCheck | ConnectivityCheck):
        return result
    if not isinstance(stand_in.check, MeasuredCheck):
        return _failing(check, result) if _has_broken_down(result, evidence) else _not_judged(check, result)
    if obstacle := stand_in.check.obstacle:
        return NotJudged(check, "inconclusive", f"cannot be rehearsed: {obstacle}")
    changed = f". Rehearsed with {'; '.join(stand_in.changes)}" if stand_in.changes else ""
    if failure := result if result.has_wrong_data else _failure(stand_in.check, result, evidence):
        return _failing(check, failure)
    return _not_judged(check, replace(result, statement=_figure_in(result) + changed))


def as_rehearsed_own_test(result: Result, evidence: Evidence) -> Result:
    """Its assertions are limits, which may be on speed. Any other exception is recorded as an error."""
    test = evidence.tests.get(result.check.id)
    if test and test.outcome in ("passed", "failed"):
        return _not_judged(result.check, result)
    return _failing(result.check, result) if test and test.outcome != "skipped" else result


def load_only_paused(check: MeasuredCheck, evidence: Evidence) -> bool:
    """Processes that take turns on one device hold each other up. A load that died has no `seconds`."""
    loaded = evidence.loads.get(check.measurement)
    return evidence.run.rehearsal and loaded is not None and loaded.seconds is not None


def rehearsal_findings(findings: Iterable[Finding]) -> list[Finding]:
    """A pretend node cannot be at fault, and there is no link between two."""
    return [finding for finding in findings if finding.kind == "environment"]


def _has_broken_down(result: Result, evidence: Evidence) -> bool:
    """For a topology check: whether its node was lost, or the load that it needs crashed."""
    strain = evidence.strains.get(result.check.node or "") if key_of(result.check) in UNDER_LOAD else None
    return result.outcome == "error" and bool(result.lost_node or (strain and strain.problem))


def _failure(check: MeasuredCheck, result: Result, evidence: Evidence) -> Result | None:
    """Every trial counts, also one that was only for comparison, or that a scan repeated with success."""
    trials = (trial for measurement, _ in check.needs() for trial in evidence.trials_of(measurement))
    broken = [each for each in trials if each.aborted and check.node in (None, *each.start.nodes)]
    if broken:
        gap = gap_of(read_flows(broken[0])[-1], evidence)
        reason = broken[0].aborted.message if broken[0].aborted else gap.reason
        return with_gaps(Result(check, "error", ""), [replace(gap, name="", reason=reason)])
    return result if result.outcome == "error" else None


def _figure_in(result: Result) -> str:
    if isinstance(result.check, PathCheck):
        return f"NCCL used {result.measured}"
    if result.outcome == "inconclusive":
        return result.statement
    return f"the figure is {result.measured}, from {counted(result.samples or 0, 'sample')}"


def _failing(check: Check, result: Result) -> Result:
    """`required: false` waives a limit, and no limit is judged here."""
    return replace(result, check=replace(check, required=True))


def _not_judged(check: Check, result: Result) -> NotJudged:
    statement = f"not judged in a rehearsal: {result.statement}"
    shown = replace(result, check=check, outcome="inconclusive", statement=statement, advice=None)
    return NotJudged(**vars(replace(shown, bound=None, bound_text="-", windows=(), trials=(), oversubscription=None)))
