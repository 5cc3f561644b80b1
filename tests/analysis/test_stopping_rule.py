"""The error rates of the real stopping rule and judge together, on seeded samples."""

import numpy as np
import pytest

from pytest_fabric.analysis.statistics import risk_at
from tests.analysis.simulation import (
    STEP,
    bursty_steps,
    ceiling,
    decide,
    exceeded_by,
    floor,
    lognormal_steps,
    outcome_shares,
    sample_until_decided,
)

RUNS = 400
CORRELATIONS = [0, 0.4, 0.8]


@pytest.mark.slow
@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_a_p95_budget_that_is_just_missed_rarely_passes(correlation):
    budget = ceiling("p95", exceeded_by(0.055))
    assert outcome_shares(lambda random: lognormal_steps(random, 2000, correlation), budget, RUNS)["pass"] <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_a_p95_budget_that_is_well_met_passes_within_2000_samples(correlation):
    budget = ceiling("p95", exceeded_by(0.005))
    shares = outcome_shares(lambda random: lognormal_steps(random, 2000, correlation), budget, RUNS)
    assert shares["pass"] >= 0.95
    assert shares["fail"] == 0


@pytest.mark.slow
def test_many_more_looks_do_not_wear_the_rule_down():
    budget = ceiling("p95", exceeded_by(0.05))
    shares = outcome_shares(lambda random: lognormal_steps(random, 20_000, 0), budget, 100)
    assert shares["pass"] <= 0.05
    assert shares["fail"] <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_a_floor_at_the_true_median_is_rarely_decided_either_way(correlation):
    shares = outcome_shares(lambda random: lognormal_steps(random, 1000, correlation), floor(1 / STEP), RUNS)
    assert shares["pass"] <= 0.05
    assert shares["fail"] <= 0.05


@pytest.mark.parametrize("min_samples", [None, 1000])
def test_rare_bursts_are_caught_by_default_and_by_the_1000_samples_advised_for_contracts(min_samples):
    budget = ceiling("p95", 2 * STEP, min_samples=min_samples)
    assert outcome_shares(lambda random: bursty_steps(random, 2000, 0.8, 0.055), budget, RUNS)["pass"] <= 0.05


@pytest.mark.parametrize(("factor", "outcome"), [(0.5, "pass"), (2, "fail")])
def test_a_wide_margin_is_decided_at_once_though_the_samples_drift(factor, outcome):
    warming_up = STEP * (1 + 0.1 * np.exp(-np.arange(1000) / 20))
    assessment, samples = decide(warming_up, floor(factor / STEP))
    assert (assessment.outcome, samples) == (outcome, 8)


def test_drift_towards_the_floor_is_not_passed_early():
    throttling = STEP * np.minimum(1 + np.arange(1000) / 100, 1.5)
    assert decide(throttling, floor(0.85 / STEP))[0].outcome != "pass"


def test_a_tail_waits_for_600_samples_and_one_second():
    random = np.random.default_rng(1)
    assert decide(lognormal_steps(random, 5000, 0), ceiling("p95", 10))[1] == 600
    assert decide([2**-10] * 5000, ceiling("p95", 10))[1] == 1024


def test_limits_that_share_samples_are_all_decided():
    limits = [ceiling("p50", 10), ceiling("p99.9", 10)]
    series = sample_until_decided(lognormal_steps(np.random.default_rng(2), 10_000, 0), limits)
    assert len(series.seconds) >= 4603  # 0.999 ** 4603 is just under 1%.
    assert [limit.assess(series).outcome for limit in limits] == ["pass", "pass"]


def test_the_risks_of_all_looks_add_up_to_the_stated_one():
    assert 0.0499 < sum(risk_at(look, 0.95) for look in range(1, 10_000)) <= 0.05
