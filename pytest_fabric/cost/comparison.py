"""Ranks runs by the job's cost, and by its completion time."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.cost.candidates import Candidate, differing_variables, match_candidates
from pytest_fabric.cost.forecast import Estimate, Forecast, NeverFinishes, forecast
from pytest_fabric.cost.job import Job, JobFile
from pytest_fabric.cost.runs import MeasuredRun, UnrankedRun, read_run
from pytest_fabric.cost.tariff import Tariff
from pytest_fabric.errors import InputError
from pytest_fabric.text import listing

_ON_TIME = 0.95


@dataclass(frozen=True)
class RankedRun:
    candidate: Candidate
    tariff: Tariff
    forecast: Forecast
    cost_rank: int
    """One more than the number of runs that clearly beat it, so ties share a rank."""
    time_rank: int
    break_even: float | None
    """The hourly price at which it would cost as much as the cheapest. None if it is cheapest, or no price would do."""
    differing_variables: list[str]
    """The names in `env` on which the ranked runs do not all agree."""

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def meets_deadline(self) -> bool | None:
        return None if self.forecast.on_time is None else self.forecast.on_time >= _ON_TIME

    @property
    def by_item(self) -> dict[str, float]:
        return self.tariff.by_item(self.forecast.billed)

    @property
    def by_phase(self) -> dict[str, float]:
        timed = {phase: seconds * self.tariff.per_second for phase, seconds in self.forecast.phases.items()}
        return timed | {"fixed": self.tariff.fixed}

    @property
    def network_wait(self) -> float | None:
        """The part of the steps' cost that is spent waiting for communication."""
        share = self.candidate.run.figures.communication
        return None if share is None else share * self.by_phase["steps"]

    @property
    def notes(self) -> list[str]:
        run, notes = self.candidate.run, []
        if self.forecast.drifts:
            notes.append("the measurement is short for how its steps drift, so the spread may be wider. Measure longer")
        if run.figures.is_batched:
            notes.append("its log gave means of several steps, so the p95 of a short job may be too low")
        if names := self.differing_variables:
            values = [f"{name}={run.env[name]}" if name in run.env else f"no {name}" for name in names]
            notes.append(f"the runs were measured with different `env`, and this one with {listing(values)}")
        return notes


@dataclass(frozen=True)
class Comparison:
    job: Job
    ranked: list[RankedRun]
    """The cheapest run comes first."""
    unranked: list[UnrankedRun]

    @property
    def cheapest(self) -> list[RankedRun]:
        return [run for run in self.ranked if run.cost_rank == 1]

    @property
    def fastest(self) -> list[RankedRun]:
        return [run for run in self.ranked if run.time_rank == 1]

    @property
    def choice(self) -> list[RankedRun]:
        """The cheapest run that meets the deadline. The list has several in a tie, and none if no run is in time."""
        in_time = [run for run in self.ranked if run.meets_deadline is not False]
        return [run for run in in_time if _rank(run.forecast.cost, [each.forecast.cost for each in in_time]) == 1]

    def work_per_cost(self, run: RankedRun) -> float:
        return self.job.work.amount / run.forecast.cost.value


def compare_runs(folders: Sequence[Path], file: JobFile) -> Comparison:
    job = file.job
    runs = [read_run(folder, file) for folder in _each_once(folders)]
    unranked = [run for run in runs if isinstance(run, UnrankedRun)]
    priced = []
    for candidate in match_candidates([run for run in runs if isinstance(run, MeasuredRun)], file):
        run, terms = candidate.run, candidate.terms
        tariff = Tariff.of(terms, run.figures.nodes, run.figures.ranks)
        try:
            priced.append((candidate, tariff, forecast(run.seconds, _steps(candidate, job), terms, tariff, job)))
        except NeverFinishes as why:
            unranked.append(UnrankedRun(run.folder, "accept", f"it never finishes: {why}"))
    costs, times = [each.cost for _, _, each in priced], [each.p95 for _, _, each in priced]
    ranked = []
    for candidate, tariff, expected in priced:
        rank = _rank(expected.cost, costs)
        break_even = tariff.break_even(expected.billed, min(cost.value for cost in costs)) if rank > 1 else None
        variables = differing_variables(candidate.run, [other.run for other, _, _ in priced])
        ranked.append(RankedRun(candidate, tariff, expected, rank, _rank(expected.p95, times), break_even, variables))
    ranked.sort(key=lambda run: (run.cost_rank, run.forecast.cost.value, run.name))
    return Comparison(job, ranked, sorted(unranked, key=lambda run: run.folder))


def _each_once(folders: Sequence[Path]) -> list[Path]:
    seen: dict[str, Path] = {}
    for folder in sorted(folders):
        if (real := os.path.realpath(folder)) in seen:
            raise InputError(f"{seen[real]} and {folder} are the same run. Name it once.")
        seen[real] = folder
    return list(seen.values())


def _steps(candidate: Candidate, job: Job) -> int:
    if job.work.unit == "steps":
        return job.work.amount
    assert candidate.tokens_per_step
    return -(-job.work.amount // candidate.tokens_per_step)


def _rank(own: Estimate, rivals: Sequence[Estimate]) -> int:
    return 1 + sum(other.beats(own) for other in rivals)
