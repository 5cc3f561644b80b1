"""Matches accepted runs with their entries in the job file, and checks that they all did the same work."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.cost.job import JobFile, Terms
from pytest_fabric.cost.runs import MeasuredRun
from pytest_fabric.errors import InputError, suggest
from pytest_fabric.text import counted

_NETWORK_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "FI_", "UCX_")
"""Such variables tune the network, and change nothing about the work in a step."""


@dataclass(frozen=True)
class Candidate:
    name: str
    run: MeasuredRun
    terms: Terms

    @property
    def tokens_per_step(self) -> int | None:
        return self.run.figures.tokens_per_step or self.terms.tokens_per_step


def differing_variables(run: MeasuredRun, others: Sequence[MeasuredRun]) -> list[str]:
    """Returns the names in `env` for which one of the other runs has another value, or none."""
    return sorted({name for other in others for name, _ in run.env.items() ^ other.env.items()})


def _entry_for(folder: Path, file: JobFile) -> str | None:
    """Returns the longest key in `runs` that the folder's path ends with.

    If none fits, it tries with links resolved.
    """
    for path in (os.path.abspath(folder), os.path.realpath(folder)):  # noqa: PTH100 - pathlib's keeps `..`
        parts = Path(path).parts
        keys = [key for key in file.job.runs if parts[-len(Path(key).parts) :] == Path(key).parts]
        if keys:
            return max(keys, key=lambda key: len(Path(key).parts))
    return None


def match_candidates(runs: Sequence[MeasuredRun], file: JobFile) -> list[Candidate]:
    found: dict[str, Candidate] = {}
    for run in runs:
        name = _entry_for(run.folder, file)
        if name is None:
            own = run.folder.resolve().name
            hint = suggest(own, file.job.runs)
            raise file.error(f"no prices for {run.folder}. Add an entry called `{own}`. {hint}", "runs")
        if name in found:
            both = f"{found[name].run.folder} and {run.folder}"
            raise file.error(f"fits both {both}. Give each an entry with more of its path.", "runs", name)
        found[name] = Candidate(name, run, file.job.runs[name])
    candidates = [found[name] for name in sorted(found)]
    for candidate in candidates:
        _check_same_workload(candidates[0], candidate)
        _check_same_load(candidates[0], candidate, file)
        _check_tokens(candidate, file)
    if file.job.work.unit == "steps":
        for candidate in candidates:
            for other in candidates:
                _check_same_step(candidate, other, file)
    return candidates


def _check_same_workload(a: Candidate, b: Candidate) -> None:
    ours, theirs = (
        {"command": each.command, "workload": each.workload} | dict(each.model or ())
        for each in (a.run.measurement, b.run.measurement)
    )
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"different workloads cannot be compared: `{key}` is `{ours.get(key) or 'not set'}` in {a.run.folder} "
                f"and `{theirs.get(key) or 'not set'}` in {b.run.folder}. Measure both with the same `step_time` entry."
            )


def _check_same_load(a: Candidate, b: Candidate, file: JobFile) -> None:
    """Refuses contention classes that share a name but differ, as the run with the lighter load would win unfairly."""
    ours, theirs = (dict(each.run.measurement.load or ()) for each in (a, b))
    if differing := [f"`{key}`" for key in ours if key != "warmup" and ours[key] != theirs.get(key)]:
        where = f"{a.run.folder} and {b.run.folder}"
        problem = f"`{file.job.under}` is a different load in {where}: its {', '.join(differing)} must be the same."
        raise file.error(problem, "under")


def _check_tokens(candidate: Candidate, file: JobFile) -> None:
    measured, assumed = candidate.run.figures.tokens_per_step, candidate.terms.tokens_per_step
    if measured and assumed and measured != assumed:
        problem = f"the run measured {measured:,} tokens a step, not {assumed:,}. Remove the key."
        raise file.error(problem, "runs", candidate.name, "tokens_per_step")
    if file.job.work.unit == "tokens" and not candidate.tokens_per_step:
        problem = "the work is in tokens, which this run did not count. Add `tokens_per_step`, for all ranks together."
        raise file.error(problem, "runs", candidate.name)


def _check_same_step(a: Candidate, b: Candidate, file: JobFile) -> None:
    if a.tokens_per_step and b.tokens_per_step:
        if a.tokens_per_step != b.tokens_per_step:
            sizes = f"{a.tokens_per_step:,} tokens in `{a.name}` and {b.tokens_per_step:,} in `{b.name}`"
            raise file.error(f"a step is {sizes}, so steps are not the same work. Give it in tokens.", "work")
    elif a.run.figures.ranks != b.run.figures.ranks:
        sizes = f"`{a.name}` ran on {counted(a.run.figures.ranks, 'rank')} and `{b.name}` on {b.run.figures.ranks:,}"
        raise file.error(f"{sizes}, so a step may not be the same work. Give each its `tokens_per_step`.", "work")
    elif a.run.measurement.command:
        # The user's own job may take its batch size or its model from any variable.
        for name in differing_variables(a.run, [b.run]):
            if not name.startswith(_NETWORK_PREFIXES):
                ours, theirs = (f"`{each.run.env.get(name, 'not set')}` in `{each.name}`" for each in (a, b))
                problem = f"`env.{name}` is {ours} and {theirs}, so a step may not be the same work."
                raise file.error(f"{problem} Give each its `tokens_per_step`.", "work")
