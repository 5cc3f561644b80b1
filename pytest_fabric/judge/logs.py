"""Judgements that apply only to imported logs: what the logs lack, and failed runs anywhere in them."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import multimode

from pytest_fabric.checks.checks import Check, MeasuredCheck, PathCheck, SpreadCheck
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.checks.probes import COLLECTIVE
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.checks.units import format_size
from pytest_fabric.evidence.imported import ALONE_CAUSE, ImportedEvidence
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.coverage import Coverage
from pytest_fabric.judge.nodes import ASK_FOR_LOGS
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.wrong_data import judge_data, wrong_data_of
from pytest_fabric.text import counted, listing

_ASK_FOR_PATHS = "ask for the same run with NCCL_DEBUG=INFO, and with every rank's output."
# How perftest's figures are stored when they cannot count for `between: nodes`.
_UNUSED_PERFTEST = {
    ("direction", "sum"): "perftest ran with -b, so its figure is the sum of both directions",
    ("direction", "unknown"): "perftest's table lacks its banner, so its figure may be the sum of both directions",
    ("between", "loopback"): "perftest ran with both ends on one machine",
}


def with_logged_ranks(check: Check, evidence: Evidence) -> Check:
    """Returns a search for outliers with the ranks that most of its logs have. It has no limit that needs more."""
    if not (isinstance(check, SpreadCheck) and check.takes_logged_ranks and isinstance(evidence, ImportedEvidence)):
        return check
    wanted = check.measurement
    starts = (trial.start for trial in evidence.of_the_kind(wanted))
    logged = [each.ranks for each in starts if len(each.nodes) == wanted.scope_type.nodes_per_trial]
    return replace(check, measurement=wanted.model_copy(update={"ranks": max(multimode(logged), default=None)}))


def why_not_logged(check: MeasuredCheck, evidence: Evidence) -> Result | None:
    """Returns an error that describes the nearest logged runs, if no run fits the check."""
    if not isinstance(evidence, ImportedEvidence):
        return None
    wanted = check.measurement
    trials = evidence.trials_of(wanted)
    near = trials or evidence.of_the_kind(wanted)
    if wanted.probe == COLLECTIVE.name and near and all(trial.start.group_size == 1 for trial in near):
        statement = f"not measured: each logged run has one rank, so it moved no data. {ALONE_CAUSE}"
        return Result(
            check, "error", statement, advice="ask for a run whose ranks met: it lists them all as `Rank` lines."
        )
    if not trials:
        return Result(check, "error", f"not measured: {_what_the_logs_lack(wanted, evidence)}", advice=ASK_FOR_LOGS)
    if isinstance(check, PathCheck) and any(each.asked and not each.seen for each in logged_paths(check, evidence)):
        statement = "not measured: the logs have none of NCCL's lines about this node's connections"
        return Result(check, "error", statement, advice=_ASK_FOR_PATHS)
    return None


def _what_the_logs_lack(wanted: Measurement, evidence: ImportedEvidence) -> str:
    if wanted.under != QUIET or wanted.soak:
        return "a log shows neither a load nor a soak"
    if near := [trial.start for trial in evidence.of_the_kind(wanted) if trial.start.measurement.size]:
        sizes = sorted({trial_start.measurement.size or 0 for trial_start in near})
        span = " to ".join(dict.fromkeys(format_size(size) for size in (sizes[0], sizes[-1])))
        groups = sorted({(len(trial_start.nodes), trial_start.ranks) for trial_start in near})
        shapes = listing([f"{counted(nodes, 'node')} x {counted(ranks, 'rank')}" for nodes, ranks in groups])
        ranks = f" with {counted(wanted.ranks, 'rank')} a node" if wanted.ranks else " with every GPU"
        return (
            f"the logs do not have {format_size(wanted.size or 0)} at scope {wanted.scope}{ranks}. "
            f"They have {span}, on {shapes}"
        )
    for (key, value), reason in _UNUSED_PERFTEST.items():
        if wanted.between == "nodes" and evidence.of_the_kind(wanted.model_copy(update={key: value})):
            return reason
    return "it is not in the imported logs"


def logged_paths(check: PathCheck, evidence: Evidence) -> Iterator[Coverage]:
    """Counts the ranks whose connections an import shows. A live run reads every rank's log, so it yields nothing."""
    if isinstance(evidence, ImportedEvidence):
        runs = evidence.channels_by_run(check.measurement, check.node or "")
        asked, seen = sum(ranks for ranks, _ in runs), sum(len(by_rank) for _, by_rank in runs)
        yield Coverage("ranks", asked, seen, "the logs lack NCCL's lines about the others' connections", _ASK_FOR_PATHS)


def has_doubtful_logs(evidence: Evidence) -> bool:
    """Returns whether a log shows wrong data, a run that failed on unknown nodes, or something that may be a fault."""
    has_doubts = any(source.unplaced or source.undecided for source in evidence.sources)
    return has_doubts or bool(wrong_data_of(evidence.trials.values()))


def judge_logs(check: Check, thresholds: Thresholds, evidence: Evidence) -> Result:
    """Fails on wrong data, even if no limit names that operation. What may hide a fault keeps it from passing."""
    if wrong := judge_data(check, evidence):
        return wrong
    if unplaced := [f"{source.path}, {run}" for source in evidence.sources for run in source.unplaced]:
        statement = f"{counted(len(unplaced), 'run')} broke off before showing the nodes: {listing(unplaced, '; ')}"
        advice = "ask which nodes failed, and why."
        return Result(check, "error", statement, advice=advice, measured=f"{len(unplaced)} failed", required="none")
    undecided = [f"{source.path}, {each}" for source in evidence.sources for each in source.undecided]
    decided = sum(not source.undecided for source in evidence.sources)
    advice = "ask the provider about it, or remove it from the logs if it does not matter to you."
    files = Coverage("files", len(evidence.sources), decided, listing(undecided, "; "), advice)
    result = Result(check, "pass", "no log shows wrong data", is_complete=True, measured="none", required="none")
    return result.covering(files)
