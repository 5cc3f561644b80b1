"""Writes a comparison as JSON. Times are in seconds, sizes in bytes, and money in the job's currency."""

from dataclasses import asdict
from typing import Any

from pytest_fabric.cost.bootstrap import TRIALS
from pytest_fabric.cost.comparison import Comparison, RankedRun
from pytest_fabric.cost.job import stated_values

FORMAT = 1


def summarise(comparison: Comparison) -> dict[str, Any]:
    job = comparison.job
    return {
        "format": FORMAT,
        "job": {
            "name": job.name,
            "check": job.check,
            "under": job.under,
            "work": job.work.amount,
            "unit": job.work.unit,
            "deadline": job.deadline.value if job.deadline else None,
            "currency": job.currency,
            "seed": job.seed,
            "trials": TRIALS,
        },
        "cheapest": [run.name for run in comparison.cheapest],
        "fastest": [run.name for run in comparison.fastest],
        "choice": [run.name for run in comparison.choice],
        "ranked": [_ranked(run, comparison) for run in comparison.ranked],
        "unranked": [asdict(run) | {"folder": str(run.folder)} for run in comparison.unranked],
    }


def _ranked(run: RankedRun, comparison: Comparison) -> dict[str, Any]:
    forecast, measured, terms = run.forecast, run.candidate.run, run.candidate.terms
    figures = measured.figures
    return {
        "name": run.name,
        "folder": str(measured.folder),
        "cost_rank": run.cost_rank,
        "time_rank": run.time_rank,
        "work_per_cost": comparison.work_per_cost(run),
        "steps": forecast.steps,
        "cost": asdict(forecast.cost),
        "p95_cost": forecast.p95_cost,
        "cost_by_item": run.by_item,
        "cost_by_phase": run.by_phase,
        "network_wait_cost": run.network_wait,
        "seconds_by_phase": forecast.phases,
        "p50_completion": forecast.p50,
        "p95_completion": asdict(forecast.p95),
        "meets_deadline": run.meets_deadline,
        "on_time": forecast.on_time,
        "break_even": {terms.hourly_key: run.break_even} if run.cost_rank > 1 else None,
        "measured": {
            "nodes": figures.nodes,
            "ranks": figures.ranks,
            "samples": len(measured.seconds),
            "batched": figures.is_batched,
            "mean_step": asdict(forecast.mean_step),
            "block": forecast.block,
            "tokens_per_step": figures.tokens_per_step,
            "communication": figures.communication,
            "unmet": list(measured.unmet),
        },
        "assumed": {".".join(keys): getattr(value, "value", value) for keys, value in stated_values(terms)},
        "notes": run.notes,
    }
