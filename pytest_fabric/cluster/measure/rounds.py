"""Runs one round of flows on all trials of a wave: prepares them, samples until decided, and verifies the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from pytest_fabric.analysis.clear_misses import is_clear_miss, samples_for_clear_miss
from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.analysis.stopping_rule import MAX_SAMPLES, StoppingRule
from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.probes import Batch
from pytest_fabric.cluster.fleet import WorkerCalls, Workers
from pytest_fabric.cluster.measure.soaking import Soak
from pytest_fabric.cluster.measure.trials import LiveTrial, Replies
from pytest_fabric.node.protocol import Failure

PROFILED_STEPS = 7
_REQUEST_SECONDS = 2.0
"""Samples are fetched about this often, so a killed run loses only a few seconds."""
_SOAK_REPLY_VALUES, _SOAK_LEAST_REQUEST = 1_000_000, 1000
"""To bound the controller's memory in a soak, all ranks together send this many times, or each this many if more."""
_COUPLED_BATCH = Batch(1024, 0.1)
"""The largest sample of pairs that must start together."""
ALL_RAILS_BATCH = Batch(1024, 0.05)
"""The same for the rails of one pair, which each node's agent starts itself, without the controller's delays."""
_OVERRUN = 1.5
"""How far a slow trial's sample may exceed its share of the time. Shares are sized for two looks, so one still fits."""
_SKEW_ALLOWANCE = 0.004
"""Seconds added to a coupled sample for each node, so that the skew between the nodes' starts stays negligible."""


def coupled_batch(pairs: int) -> Batch:
    """Returns the bounds on a sample that this many pairs start together."""
    return _COUPLED_BATCH._replace(seconds=_COUPLED_BATCH.seconds + _SKEW_ALLOWANCE * 2 * pairs)


@dataclass(frozen=True)
class Pacing:
    """What decides how long the trials of a wave are sampled."""

    criteria: Sequence[Criterion]
    coupled: bool
    """Whether all trials start each sample together, and none stops before the rest are decided."""
    soak: Soak
    is_continuous: bool
    """Whether to sample until the soak is over, whatever is decided."""


class Round:
    def __init__(self, workers: Workers, pacing: Pacing, rounds_left: int) -> None:
        self._workers, self._pacing, self._rounds_left = workers, pacing, rounds_left
        self._criteria, self._coupled = pacing.criteria, pacing.coupled
        self._reserved: dict[LiveTrial, float] = {}
        """The seconds of each trial's timeout that are kept for later rounds, even if this round stays undecided."""
        self._early_looks: dict[LiveTrial, int | None] = {}
        """For a trial that may stop early if it clearly misses, the number of samples after which to look."""

    def run(self, trials: Sequence[LiveTrial], flows: Sequence[str], first_look: int) -> None:
        self._criteria = [each for one in self._criteria for each in dict.fromkeys(one.for_flows(flows).values())]
        before = {trial: trial.remaining for trial in trials}
        self._reserved = {trial: trial.remaining * (1 - 1 / self._rounds_left) for trial in trials}
        estimates = {}
        for trial, replies in self._call({trial: trial.prepare_job(flows) for trial in trials}).items():
            trial.prepare_seconds = before[trial] - trial.remaining
            if any(reply["faults"] for reply in replies.values()):
                trial.record_verified(replies)  # Recorded now, so that a later hang cannot hide the wrong data.
            else:
                estimates[trial] = max(reply["seconds"] or 0 for reply in replies.values()) or trial.prepare_seconds
        if estimates:
            self._choose_repeats(estimates)
            self._sample(list(estimates), first_look)
        training = [each for each in estimates if each.start.measurement.probe_type.is_workload and not each.is_aborted]
        # The samples may have used up the timeout, so this request needs time of its own.
        profiling = {
            trial: trial.job(
                "profile", trial.prepare_seconds + PROFILED_STEPS * trial.sample_seconds, count=PROFILED_STEPS
            )
            for trial in training
        }
        for trial, replies in self._call(profiling).items():
            trial.record_profile(replies)
        finishing = {trial: trial.job("finish", trial.prepare_seconds) for trial in trials if not trial.is_aborted}
        for trial, replies in self._call(finishing).items():
            trial.record_channels(replies)
            if trial in estimates:
                trial.record_verified(replies)

    def _call(self, jobs: Mapping[LiveTrial, WorkerCalls]) -> dict[LiveTrial, Replies]:
        """Runs the jobs at once, and returns the replies of the trials that succeeded. The others are aborted."""
        replies = {}
        for trial, (value, seconds) in self._workers.call(jobs).items():
            trial.remaining -= seconds
            if isinstance(value, Failure):
                trial.abort(value)
            else:
                replies[trial] = value
        return replies

    def _choose_repeats(self, estimates: Mapping[LiveTrial, float]) -> None:
        """Sets how many operations make one sample of each trial, given the estimated seconds of one operation."""
        samples = 2 * max(criterion.first_look for criterion in self._criteria)
        typical = median(estimates.values())
        for trial, seconds in estimates.items():
            measurement = trial.start.measurement
            if measurement.timing == "batch" and (batch := measurement.probe_type.batch):
                if measurement.probe_type.has_rail_flows and self._is_lockstep(trial):
                    batch = coupled_batch(len(estimates)) if self._coupled else ALL_RAILS_BATCH
                most, longest = batch
                affordable = (trial.remaining - self._reserved[trial]) / samples
                # Coupled flows send equal amounts, so that the slowest on a shared link reads only its fair share.
                repeats = min(longest, affordable) / (typical if self._coupled else seconds)
                # A much slower flow gets fewer operations. It still ends last, and it fails instead of timing out.
                trial.repeats = max(1, int(min(most, repeats, _OVERRUN * affordable / seconds)))
                if trial.start.follows_miss:
                    self._early_looks[trial] = samples_for_clear_miss(self._criteria, batch, seconds * trial.repeats)
            trial.sample_seconds = seconds * trial.repeats

    def _sample(self, trials: list[LiveTrial], first_look: int) -> None:
        trial_sets = [trials] if self._coupled else [[trial] for trial in trials]
        soak = self._pacing.soak
        began = soak.began = self._workers.clock if soak.began is None else soak.began
        most = MAX_SAMPLES
        if soak.length:
            most = max(_SOAK_LEAST_REQUEST, _SOAK_REPLY_VALUES // sum(trial.rank_count for trial in trials))
            for trial in trials:
                trial.start_soaking(soak, self._criteria, is_coupled=self._coupled)
        active, written_at = [], self._workers.clock
        for trial_set in trial_sets:
            series = [each for trial in trial_set for each in trial.series]
            coupled = len(trial_set) > 1 or trial_set[0].start.measurement.at_once
            active.append((trial_set, StoppingRule(series, self._criteria, look=first_look, coupled=coupled)))
        while wanting := [(*each, wanted) for each in active if (wanted := self._wanted(*each))]:
            active = [(trial_set, rule) for trial_set, rule, _ in wanting]
            plans = {
                trial: (min(most, self._request_size(trial, rule, wanted)), rule.look)
                for trial_set, rule, wanted in wanting
                for trial in trial_set
            }
            before = {trial: trial.remaining for trial in plans}
            jobs = {
                trial: trial.job("sample", count * trial.sample_seconds, count=count, repeats=trial.repeats)
                for trial, (count, _) in plans.items()
            }
            for trial, replies in self._call(jobs).items():
                count, look = plans[trial]
                trial.sample_seconds = (before[trial] - trial.remaining) / count
                trial.record_samples(replies, look, self._workers.clock - began)
            # Requests for one sample each are written together, since a record for each would swell the evidence.
            is_due = self._workers.clock - written_at >= _REQUEST_SECONDS
            for trial in () if soak.length else plans:
                if is_due or not self._is_lockstep(trial):
                    trial.flush()
            written_at = self._workers.clock if is_due else written_at
        for trial in trials:
            trial.flush()

    def _wanted(self, trial_set: Sequence[LiveTrial], rule: StoppingRule) -> int:
        """Returns how many more samples those trials need, or 0 if they are decided, aborted or out of time."""
        count = trial_set[0].sample_count
        if any(trial.is_aborted or (count and self._time_left(trial, rule) <= 0) for trial in trial_set):
            return 0
        if self._pacing.is_continuous and self._pacing.soak.left(self._workers.clock):
            return MAX_SAMPLES
        lacking = rule.shortfall(count, min(trial.sampled_seconds for trial in trial_set))
        early = self._early_looks.get(trial_set[0])
        if early and count <= early:
            lacking = min(lacking, early - count)
        if lacking > 0 and count < MAX_SAMPLES and (early or any(trial.has_unwritten for trial in trial_set)):
            return lacking
        for trial in trial_set:
            trial.flush()  # The rule looks only at what has been written.
        if early and all(is_clear_miss(each, series) for each in self._criteria for series in trial_set[0].series):
            return 0
        return rule.wanted()

    def _time_left(self, trial: LiveTrial, rule: StoppingRule) -> float:
        return trial.remaining - (self._reserved[trial] if rule.has_looked else 0)

    def _is_lockstep(self, trial: LiveTrial) -> bool:
        """Returns whether the trial takes one sample for each request.

        Flows in separate process groups are synchronized only between requests. In a longer request, the fast flows
        would finish early and leave the link to the slow ones.
        """
        return self._coupled or Flow.parse(trial.flows[0]).together

    def _request_size(self, trial: LiveTrial, rule: StoppingRule, wanted: int) -> int:
        if self._is_lockstep(trial):
            return 1
        # The time of a sample is only an estimate at first, so requests start small and grow.
        cautious = 64 + 8 * trial.sample_count
        affordable = (
            min(self._time_left(trial, rule), _REQUEST_SECONDS, self._pacing.soak.window / 4) / trial.sample_seconds
        )
        return max(1, int(min(wanted, cautious, affordable)))
