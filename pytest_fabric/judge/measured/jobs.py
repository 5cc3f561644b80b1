"""Works out a training job's throughput, waiting, scaling and stragglers, from its steps and its ranks' own times."""

from dataclasses import dataclass
from statistics import median

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.analysis.readings import read_flows
from pytest_fabric.checks.checks import FigureCheck, MeasuredCheck
from pytest_fabric.checks.units import THROUGHPUT, format_duration
from pytest_fabric.evidence.index import Evidence, Trial
from pytest_fabric.judge.measured.summaries import gap_of, with_gaps
from pytest_fabric.judge.measured.timed import planned_trials
from pytest_fabric.judge.results import JobFigures, RankTime, Result
from pytest_fabric.judge.wrong_data import as_wrong_data

# Without a `straggler` limit, a rank is named when it is this much slower than the others, and blamed at the second.
_LAG_TO_NAME, _LAG_TO_BLAME = 0.5, 1.0
_WORKLOADS_WITH_UNEQUAL_RANKS = ("pipeline", "moe")


def _steps(trial: Trial) -> list[float]:
    [steps] = read_flows(trial)
    return steps.series.seconds if steps.is_valid else []


def _tokens_per_second(trial: Trial) -> float | None:
    [steps], profile = read_flows(trial), trial.profile
    return profile.tokens / steps.series.mean if steps.is_valid and profile and profile.tokens else None


def job_figures(check: MeasuredCheck, evidence: Evidence) -> JobFigures | None:
    """Returns None unless the evidence has both the job's steps and its ranks' own times."""
    trials = planned_trials(check, evidence)[0]
    if not trials or not (steps := _steps(trial := trials[0])) or not trial.profile:
        return None
    trial_start, is_workload = trial.start, check.measurement.probe_type.is_workload
    ranks = [RankTime(each.node, each.rank, median(each.seconds)) for each in trial.profile.ranks]
    slowest = max(ranks, key=lambda rank: rank.seconds)
    others = [rank.seconds for rank in ranks if rank is not slowest]
    rate = _tokens_per_second(trial)
    # Scaling is against the fastest node by itself, because a slow one would make the cluster look better.
    alone = [_tokens_per_second(each) for each in evidence.trials_of(check.measurement.on_one_node())]
    measured = list(filter(None, alone))
    best = max(measured) if len(measured) == len(alone) >= len(trial_start.nodes) > 1 else None
    return JobFigures(
        nodes=len(trial_start.nodes),
        ranks=trial_start.group_size,
        tokens_per_step=trial.profile.tokens,
        tokens_per_second=rate,
        communication=max(0.0, 1 - slowest.seconds / median(steps)) if is_workload else None,
        scaling=rate / len(trial_start.nodes) / best if rate and best else None,
        is_batched=any(series.repeats > 1 for series in trial.flows.values()),
        rank_times=ranks,
        slowest=slowest,
        straggler=slowest.seconds / median(others) - 1 if others else None,
    )


def describe(job: JobFigures) -> str:
    parts = []
    if job.tokens_per_second:
        parts.append(THROUGHPUT.format(job.tokens_per_second))
    if job.communication is not None:
        parts.append(f"{job.communication:.0%} of the step waiting")
    if job.scaling is not None:
        parts.append(f"scaling efficiency {job.scaling:.0%}")
    if (job.straggler or 0) >= _LAG_TO_NAME:
        parts.append(_describe_slowest(job))
    return ", ".join(parts)


def is_held_back(missed: Result) -> bool:
    """Returns whether the slowest rank's node is to blame for a miss. Some workloads give ranks unequal work."""
    check, job = missed.check, missed.job
    if not job or not isinstance(check, MeasuredCheck):
        return False
    if (check.measurement.workload or "").startswith(_WORKLOADS_WITH_UNEQUAL_RANKS):
        return False
    return check.statistic == "straggler" or (job.straggler or 0) >= _LAG_TO_BLAME


def _describe_slowest(job: JobFigures) -> str:
    rank = job.slowest
    behind = f", {job.straggler:.0%} more than the others" if job.straggler is not None else ""
    return f"rank {rank.rank} on {rank.node} takes {format_duration(rank.seconds)} of its own{behind}"


@dataclass(frozen=True)
class _Statistic:
    value: float | None
    noun: str
    why_absent: str
    advice: str


def _statistic(statistic: str, job: JobFigures) -> _Statistic:
    network = "see the bandwidth and collective checks, or give each rank more work for each step."
    rank = "look for other processes on that rank's device, and at its temperature and clocks."
    lag = job.straggler if len(job.rank_times) == job.ranks else None
    return {
        "throughput": _Statistic(job.tokens_per_second, "throughput", "the job gave no token count", network),
        "communication": _Statistic(job.communication, "the share of the step spent waiting", "", network),
        "scaling": _Statistic(
            job.scaling, "scaling efficiency", "the job gave no figure on some node by itself", network
        ),
        "compute": _Statistic(job.slowest.seconds, "the slowest rank's compute time", "", rank),
        "straggler": _Statistic(
            lag, "the slowest rank's lag", "it needs the times of every rank, and at least two", rank
        ),
    }[statistic]


def judge_figure(check: FigureCheck, evidence: Evidence) -> Result:
    trials, gaps = planned_trials(check, evidence)
    readings = [reading for trial in trials for reading in read_flows(trial)]
    if faults := [fault for reading in readings for fault in reading.faults]:
        return as_wrong_data(Result(check, "fail", faults[0]))
    gaps += [gap_of(reading, evidence) for reading in readings if not reading.is_valid]
    if gaps:
        return with_gaps(Result(check, "error", ""), gaps)
    job = job_figures(check, evidence)
    figure = _statistic(check.statistic or "", job) if job else None
    if job is None or figure is None or figure.value is None:
        reason = figure.why_absent if figure else "the ranks' own times are absent from the evidence"
        return Result(check, "error", f"not measured: {reason}", advice="change or remove the limit.")
    measured = check.quantity.dimension.format(figure.value)
    is_met = figure.value >= check.quantity.value if check.is_floor else figure.value <= check.quantity.value
    series = readings[0].series
    is_enough = Criterion(check.sampling).has_enough(series)
    statement = (
        f"{figure.noun} is {measured}; required at {'least' if check.is_floor else 'most'} {check.quantity.text}"
    )
    statement += f" (no confidence bound, {series.count:,} steps{'' if is_enough else ', which are too few'})"
    if check.statistic in ("compute", "straggler"):
        statement += f": {_describe_slowest(job)}"
    return Result(
        check,
        "inconclusive" if not is_enough else "pass" if is_met else "fail",
        statement,
        advice=figure.advice,
        measured=measured,
        value=figure.value,
        bound_text="none",
        samples=series.count,
        window=series.window,
        is_complete=is_enough,
        coverage=1,
        trials=[trial.start.id for trial in trials],
        job=job,
    )
