"""One round of flows, on all the trials of a wave in step: prepare, sample until decided, verify."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.analysis.stopping_rule import MAX_SAMPLES, StoppingRule
from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.probes import Batch
from pytest_fabric.cluster.fleet import Fleet, WorkerCalls
from pytest_fabric.cluster.measure.trials import LiveTrial, Replies
from pytest_fabric.node.protocol import Failure

PROFILED_STEPS = 7
_REQUEST_SECONDS = 2.0
"""Samples are fetched about this often, which is all that a killed run loses."""
COUPLED_LIMITS = Batch(1024, 0.1)
_OVERRUN = 1.5
"""A round's time is shared among twice the samples of a first look, so this leaves enough for that look."""
_SKEW_ALLOWANCE = 0.004
"""Seconds added to a coupled sample for each node, to dwarf the time that telling them all to start takes."""


@dataclass
class Soak:
    length: float = 0
    window: float = math.inf
    began: float | None = None
    """At its first sample, on the fleet's clock: setting up is no part of it."""

    def left(self, clock: float) -> float:
        return self.length if self.began is None else max(0, self.began + self.length - clock)


@dataclass(frozen=True)
class Pacing:
    criteria: Sequence[Criterion]
    coupled: bool
    """Whether all trials start each sample together, and none stops before the rest are decided."""
    soak: Soak
    is_unbroken: bool
    """Whether to sample until the soak is over, whatever is decided."""


class Round:
    def __init__(self, fleet: Fleet, pacing: Pacing, rounds_left: int) -> None:
        self._fleet, self._pacing, self._rounds_left = fleet, pacing, rounds_left
        self._criteria, self._coupled = pacing.criteria, pacing.coupled
        self._reserved: dict[LiveTrial, float] = {}
        """Time kept back for later rounds, which an undecided one must not use up."""

    def run(self, trials: Sequence[LiveTrial], flows: Sequence[str], first_look: int) -> None:
        before = {trial: trial.remaining for trial in trials}
        self._reserved = {trial: trial.remaining * (1 - 1 / self._rounds_left) for trial in trials}
        estimates = {}
        for trial, replies in self._call({trial: trial.prepare_job(flows) for trial in trials}).items():
            trial.preparing = before[trial] - trial.remaining
            if any(reply["faults"] for reply in replies.values()):
                trial.record_verified(replies)  # At once: a hang in what follows must not hide it.
            else:
                estimates[trial] = max(reply["seconds"] or 0 for reply in replies.values()) or trial.preparing
        if estimates:
            self._choose_repeats(estimates)
            self._sample(list(estimates), first_look)
        training = [each for each in estimates if each.start.measurement.probe_type.is_workload and not each.is_aborted]
        profiling = {trial: trial.job("profile", trial.preparing, count=PROFILED_STEPS) for trial in training}
        for trial, replies in self._call(profiling).items():
            trial.record_profile(replies)
        finishing = {trial: trial.job("finish", trial.preparing) for trial in trials if not trial.is_aborted}
        for trial, replies in self._call(finishing).items():
            trial.record_channels(replies)
            if trial in estimates:
                trial.record_verified(replies)

    def _call(self, jobs: Mapping[LiveTrial, WorkerCalls]) -> dict[LiveTrial, Replies]:
        replies = {}
        for trial, (value, seconds) in self._fleet.call(jobs).items():
            trial.remaining -= seconds
            if isinstance(value, Failure):
                trial.abort(value)
            else:
                replies[trial] = value
        return replies

    def _choose_repeats(self, estimates: Mapping[LiveTrial, float]) -> None:
        samples = 2 * max(criterion.first_look for criterion in self._criteria)
        typical = median(estimates.values())
        for trial, seconds in estimates.items():
            measurement = trial.start.measurement
            if measurement.timing == "batch" and (batch := measurement.probe_type.batch):
                most, longest = batch
                if measurement.probe_type.has_rail_flows and self._is_in_step(trial):
                    most, longest = COUPLED_LIMITS
                    longest += _SKEW_ALLOWANCE * 2 * len(estimates) * self._coupled
                affordable = (trial.remaining - self._reserved[trial]) / samples
                # Equal amounts, so that the slowest flow through a shared link reads its fair share and no more.
                repeats = min(longest, affordable) / (typical if self._coupled else seconds)
                # One far slower than the rest gets fewer: it still outlasts them, and fails before it times out.
                trial.repeats = max(1, int(min(most, repeats, _OVERRUN * affordable / seconds)))
            trial.pace = seconds * trial.repeats

    def _sample(self, trials: list[LiveTrial], first_look: int) -> None:
        parties = [trials] if self._coupled else [[trial] for trial in trials]
        soak = self._pacing.soak
        began = soak.began = self._fleet.clock if soak.began is None else soak.began
        active = []
        for party in parties:
            series = [each for trial in party for each in trial.series]
            coupled = len(party) > 1 or party[0].start.measurement.at_once
            active.append((party, StoppingRule(series, self._criteria, look=first_look, coupled=coupled)))
        while active := [(party, rule) for party, rule in active if self._goes_on(party, rule)]:
            plans = {trial: (self._count(trial, rule), rule.look) for party, rule in active for trial in party}
            before = {trial: trial.remaining for trial in plans}
            jobs = {
                trial: trial.job("sample", count * trial.pace, count=count, repeats=trial.repeats)
                for trial, (count, _) in plans.items()
            }
            for trial, replies in self._call(jobs).items():
                count, look = plans[trial]
                trial.pace = (before[trial] - trial.remaining) / count
                trial.record_samples(replies, look, self._fleet.clock - began)

    def _goes_on(self, party: Sequence[LiveTrial], rule: StoppingRule) -> bool:
        if any(trial.is_aborted for trial in party) or not self._wanted(party[0], rule):
            return False
        return not party[0].series[0].seconds or all(self._time_left(trial, rule) > 0 for trial in party)

    def _wanted(self, trial: LiveTrial, rule: StoppingRule) -> int:
        if self._pacing.is_unbroken and self._pacing.soak.left(self._fleet.clock):
            return MAX_SAMPLES - len(trial.series[0].seconds)
        return rule.wanted()

    def _time_left(self, trial: LiveTrial, rule: StoppingRule) -> float:
        return trial.remaining - (self._reserved[trial] if rule.has_looked else 0)

    def _is_in_step(self, trial: LiveTrial) -> bool:
        """Flows in separate groups meet only between requests. Fast ones must not leave the slow to run alone."""
        return self._coupled or Flow.parse(trial.flows[0]).together

    def _count(self, trial: LiveTrial, rule: StoppingRule) -> int:
        if self._is_in_step(trial):
            return 1
        # The pace is a guess until a request has shown it, so requests grow by steps.
        cautious = 64 + 8 * len(trial.series[0].seconds)
        affordable = min(self._time_left(trial, rule), _REQUEST_SECONDS, self._pacing.soak.window / 4) / trial.pace
        return max(1, int(min(self._wanted(trial, rule), cautious, affordable)))
