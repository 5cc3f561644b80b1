"""Judgements that apply only to imported logs: what the logs lack, and failed runs anywhere in them."""

from pytest_fabric.checks.checks import Check, MeasuredCheck
from pytest_fabric.checks.measurements import QUIET
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.checks.units import format_size
from pytest_fabric.evidence.imported import ImportedEvidence
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.nodes import ASK_FOR_LOGS
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.wrong_data import judge_data, wrong_data_of
from pytest_fabric.text import counted, listing


def why_not_logged(check: MeasuredCheck, evidence: Evidence) -> Result | None:
    """Returns an error that describes the nearest logged runs, if no run fits the check."""
    wanted = check.measurement
    if not isinstance(evidence, ImportedEvidence) or evidence.trials_of(wanted):
        return None
    near = [trial.start for trial in evidence.of_the_kind(wanted) if trial.start.measurement.size]
    reason = "it is not in the imported logs"
    if wanted.under != QUIET or wanted.soak:
        reason = "a log shows neither a load nor a soak"
    elif near:
        sizes = sorted({trial_start.measurement.size or 0 for trial_start in near})
        span = " to ".join(dict.fromkeys(format_size(size) for size in (sizes[0], sizes[-1])))
        groups = sorted({(len(trial_start.nodes), trial_start.ranks) for trial_start in near})
        shapes = listing([f"{counted(nodes, 'node')} x {counted(ranks, 'rank')}" for nodes, ranks in groups])
        ranks = f" with {counted(wanted.ranks, 'rank')} a node" if wanted.ranks else " with every GPU"
        reason = (
            f"the logs do not have {format_size(wanted.size or 0)} at scope {wanted.scope}{ranks}. "
            f"They have {span}, on {shapes}"
        )
    return Result(check, "error", f"not measured: {reason}", advice=ASK_FOR_LOGS)


def has_unsound_runs(evidence: Evidence) -> bool:
    return bool(wrong_data_of(evidence.trials.values()) or _unplaced(evidence))


def _unplaced(evidence: Evidence) -> list[str]:
    return [f"{source.path}, {run}" for source in evidence.sources for run in source.unplaced]


def judge_logs(check: Check, thresholds: Thresholds, evidence: Evidence) -> Result:
    """Fails on wrong data, even if no limit names that operation. A run that failed to start is an error."""
    if wrong := judge_data(check, evidence):
        return wrong
    if unplaced := _unplaced(evidence):
        statement = f"{counted(len(unplaced), 'run')} broke off before showing the nodes: {listing(unplaced, '; ')}"
        return Result(
            check,
            "error",
            statement,
            advice="ask which nodes failed, and why.",
            measured=f"{len(unplaced)} failed",
            required="none",
        )
    return Result(check, "pass", "no log shows wrong data", is_complete=True, measured="none", required="none")
