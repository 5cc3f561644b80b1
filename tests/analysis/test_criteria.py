from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from pytest_fabric.analysis import statistics
from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.analysis.spread import plain_floor
from pytest_fabric.checks.checks import Limit
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.units import RATE
from pytest_fabric.evidence.index import Series
from tests.analysis.simulation import ceiling, floor


def series(seconds):
    made = Series()
    made.extend(list(seconds), 1, 1)
    return made


def shuffled(values):
    return np.random.default_rng(0).permutation(values)


@pytest.mark.parametrize(("count", "quantile"), [(8, 0.5), (100, 0.5), (200, 0.95), (1000, 0.99)])
def test_bounds_are_the_binomial_order_statistics(count, quantile):
    bounds = statistics.quantile_bounds(np.arange(1.0, count + 1) + 10**6, quantile, 0.01, limit=1e9)
    assert bounds.lower - 10**6 == binom.ppf(0.01, count, quantile)
    assert bounds.upper - 10**6 == binom.ppf(0.99, count, quantile) + 1


def test_a_p95_needs_59_independent_samples_at_one_look():
    assert statistics.samples_needed(0.95, 0.05) == 59
    assert statistics.quantile_bounds(np.ones(58), 0.95, 0.05, limit=2).upper is None
    assert statistics.quantile_bounds(np.ones(59), 0.95, 0.05, limit=2).upper == 1


def test_too_few_samples_never_pass_however_good():
    assert ceiling("p95", 100).assess(series([1.0] * 199)).outcome == "inconclusive"
    assert ceiling("p95", 100, min_samples=10).assess(series([1.0] * 80)).outcome == "inconclusive"
    assert ceiling("p95", 100).assess(series([1e-6] * 5000)).outcome == "inconclusive"
    assert ceiling("max", 100).assess(series([1.0] * 199)).outcome == "inconclusive"
    assert floor(0.1).assess(series([1.0] * 7)).outcome == "inconclusive"


def test_a_clear_miss_fails_before_the_minimum_is_reached():
    assert ceiling("p95", 0.5).assess(series([1.0] * 20)).outcome == "fail"


def test_a_good_median_does_not_hide_a_slow_tail():
    steps = series(shuffled([1.0] * 850 + [3.0] * 150))
    assert ceiling("p50", 1.5).assess(steps).outcome == "pass"
    assert ceiling("p95", 1.5).assess(steps).outcome == "fail"


@pytest.mark.parametrize(
    ("statistic", "value"), [("p50", 100.5), ("p95", 190), ("p99.9", 200), ("mean", 100.5), ("max", 200)]
)
def test_plain_statistics_have_no_tolerance(statistic, value):
    samples = series(shuffled(np.arange(1.0, 201)))
    at_limit = ceiling(statistic, value, confidence=None).assess(samples)
    assert (at_limit.outcome, at_limit.value, at_limit.bound) == ("pass", value, None)
    assert ceiling(statistic, value * (1 - 1e-9), confidence=None).assess(samples).outcome == "fail"


def test_the_bound_reported_is_the_one_that_decided():
    samples = series(1 / shuffled(np.linspace(100, 101, 8)))
    assert floor(50).assess(samples).bound == pytest.approx(100)
    assert floor(200).assess(samples).bound == pytest.approx(101)


@pytest.mark.parametrize(
    ("op", "algbw_bytes", "factor"),
    [
        ("all_reduce", 1000, 1.75),
        ("all_gather", 896, 0.875),
        ("reduce_scatter", 896, 0.875),
        ("all_to_all", 896, 0.875),
        ("broadcast", 1000, 1),
        ("reduce", 1000, 1),
        ("sendrecv", 1000, 1),
    ],
)
def test_bandwidths_are_those_of_nccl_tests_on_8_ranks(op, algbw_bytes, factor):
    measurement = Measurement(probe="collective", scope="node", under="quiet", op=op, size=1000)

    def rate(statistic):
        limit = Limit(statistic, RATE.parse("1 B/s"), True, 0.95)
        return Criterion.of(limit, measurement, 8).assess(series([0.5] * 8)).value

    assert (rate("algbw"), rate("busbw")) == (2 * algbw_bytes, 2 * algbw_bytes * factor)


@pytest.mark.parametrize("name", ["allreduce", "allgather", "alltoall", "broadcast", "reduce"])
def test_busbw_matches_real_nccl_tests_logs(captures, name):
    lines = (captures / "nccl-tests" / f"old-{name}-a100x8.log").read_text().splitlines()
    row = [line.split() for line in lines if line.strip()[:1].isdigit() and "float" in line][-1]
    size, microseconds, busbw = int(row[0]), float(row[-4]), float(row[-2])
    op = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}.get(name, name)
    measurement = Measurement(probe="collective", scope="node", under="quiet", op=op, size=size)
    criterion = Criterion.of(Limit("busbw", RATE.parse("1 B/s"), True, None), measurement, 8)
    assert criterion.assess(series([microseconds / 1e6])).value == pytest.approx(busbw * 1e9, rel=1e-3)


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.lists(st.floats(1e-6, 1e3), min_size=1, max_size=120), st.floats(1e-6, 1e3), st.sampled_from([50, 90]))
def test_a_decision_never_contradicts_the_plain_statistic(seconds, limit, percentile):
    assessment = ceiling(f"p{percentile}", limit, min_samples=1, min_duration=0).assess(series(seconds))
    if assessment.outcome == "pass":
        assert assessment.value <= assessment.bound <= limit
    if assessment.outcome == "fail":
        assert assessment.value >= assessment.bound > limit


def test_the_short_way_to_a_clear_pass_gives_what_the_long_way_does(monkeypatch):
    limit = replace(plain_floor(1, Measurement(probe="message", scope="pairs", under="quiet")), min_samples=None)
    criterion, draw = Criterion(replace(limit, confidence=0.95), work=1), np.random.default_rng(0)
    cases = [
        Series(draw.lognormal(draw.uniform(-0.5, 0.1), draw.uniform(0.001, 0.1), draw.integers(1, 40)).tolist())
        for _ in range(300)
    ]
    assert 50 < sum(criterion._clear_pass(series) is not None for series in cases) < 250
    short = list(map(criterion.assess, cases))
    monkeypatch.setattr(Criterion, "_clear_pass", lambda self, series: None)
    assert short == list(map(criterion.assess, cases))
