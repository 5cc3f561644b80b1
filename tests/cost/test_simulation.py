"""The bootstrap and the failure model, against what theory says of them."""

import math

import numpy as np
import pytest
from scipy.signal import lfilter

from pytest_fabric.cost import bootstrap
from pytest_fabric.cost.bootstrap import Bootstrap
from pytest_fabric.cost.failures import FailureModel

HOUR = 3600


def correlated(random, count, correlation, deviation=0.05):
    noise = random.normal(0, deviation * math.sqrt(1 - correlation**2), count + 200)
    return list(1 + lfilter([1], [1, -correlation], noise)[200:])


def durations(model, work, trials=20_000):
    work = np.full(trials, float(work))
    return work + model.checkpointing(work) + model.lost(work, np.random.default_rng(1))


@pytest.mark.parametrize(
    ("mtbf", "interval", "checkpoint", "restart", "stretches"),
    [(24 * HOUR, HOUR, 60, 600, 100), (HOUR, 2 * HOUR, 0, HOUR, 5), (HOUR, 60, 5, 0, 10**7), (1e9, 600, 0, 60, 10)],
)
def test_the_mean_duration_is_dalys(mtbf, interval, checkpoint, restart, stretches):
    def stretch(length):
        return mtbf * math.exp(restart / mtbf) * math.expm1(length / mtbf)

    model, work = FailureModel(mtbf, interval, checkpoint, restart), (stretches + 0.5) * interval
    by_formula = stretches * stretch(interval + checkpoint) + stretch(interval / 2)
    simulated = durations(model, work)
    assert model.expected(work) == pytest.approx(by_formula)
    assert simulated.mean() == pytest.approx(by_formula, rel=1e-5, abs=4 * simulated.std() / math.sqrt(len(simulated)))


@pytest.mark.parametrize("mtbf", [3, 60])
def test_the_tail_is_that_of_failures_played_out_one_by_one(mtbf):
    random = np.random.default_rng(2)

    def play():
        clock, left, restarting = 0.0, [1.0] + [2.1] * 20, False
        while left:
            needed, lasts = 0.5 if restarting else left[-1], random.exponential(mtbf)
            clock += min(needed, lasts)
            if lasts >= needed and not restarting:
                left.pop()
            restarting = lasts < needed
        return clock

    played = np.quantile([play() for _ in range(3000)], [0.05, 0.5, 0.95])
    simulated = np.quantile(durations(FailureModel(mtbf, 2, 0.1, 0.5), 41), [0.05, 0.5, 0.95])
    assert simulated == pytest.approx(played, rel=0.02)


def test_no_checkpoint_follows_the_last_step():
    assert list(FailureModel(HOUR, 0.1, 7, 0).checkpointing(np.array([0.05, 0.1 * 3, 0.31]))) == [0, 14, 21]


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_a_long_job_keeps_the_doubt_about_the_mean(correlation):
    random = np.random.default_rng(3)
    steps = Bootstrap(correlated(random, 4000, correlation))
    totals = steps.totals(10**9, steps.means(random), random)
    standard_error = 0.05 * math.sqrt((1 + correlation) / (1 - correlation) / 4000)
    assert totals.std() / 1e9 == pytest.approx(standard_error, rel=0.2)
    assert totals.mean() == pytest.approx(1e9 * steps.mean)


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_the_true_mean_is_inside_the_interval_as_often_as_stated(correlation, monkeypatch):
    monkeypatch.setattr(bootstrap, "TRIALS", 1000)
    random = np.random.default_rng(4)
    means = (Bootstrap(correlated(random, 300, correlation)).means(random) for _ in range(400))
    assert 0.91 < np.mean([0.025 < (each < 1).mean() < 0.975 for each in means]) < 0.98


def test_blocks_grow_with_the_correlation_and_a_trend_is_noticed():
    random = np.random.default_rng(5)
    plain, sticky = (Bootstrap(correlated(random, 2000, correlation)) for correlation in (0, 0.9))
    assert plain.block < 15 < 50 < sticky.block
    assert (plain.drifts, sticky.drifts, Bootstrap(list(np.linspace(1, 2, 200))).drifts) == (False, False, True)


def test_a_job_of_one_step_is_a_measured_step():
    random = np.random.default_rng(6)
    steps = Bootstrap([1.0] * 9 + [3.0])
    totals = steps.totals(1, steps.mean, random)
    assert set(totals.round(9)) == {1, 3}
    assert (totals > 2).mean() == pytest.approx(0.1, abs=0.01)
