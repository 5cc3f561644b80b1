"""Seeded samples with a known distribution, fed to the real stopping rule and the real judge."""

from collections import Counter

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtri

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.analysis.stopping_rule import StoppingRule
from pytest_fabric.checks.checks import Limit
from pytest_fabric.checks.units import DURATION, RATE
from pytest_fabric.evidence.index import Series

STEP = 0.1


def sample_until_decided(seconds, criteria):
    """The samples running out stands for the check's time being spent."""
    series, seconds = Series(), list(map(float, seconds))
    rule = StoppingRule([series], criteria)
    while wanted := len(series.seconds) < len(seconds) and rule.wanted():
        taken = len(series.seconds)
        series.extend(seconds[taken : taken + wanted], 1, rule.look)
    return series


def ceiling(statistic, seconds, confidence=0.95, **minimums):
    return Criterion(Limit(statistic, DURATION.quantity(seconds), False, confidence, **minimums))


def floor(rate, confidence=0.95, **minimums):
    """On copies of one byte, so that a sample's rate is one over its seconds."""
    return Criterion(Limit("p50", RATE.quantity(rate), True, confidence, **minimums), work=1)


def decide(seconds, criterion):
    series = sample_until_decided(seconds, [criterion])
    return criterion.assess(series), len(series.seconds)


def lognormal_steps(random, count, correlation, spread=0.05):
    noise = random.standard_normal(count)
    noise[1:] *= np.sqrt(1 - correlation**2)
    return STEP * np.exp(spread * lfilter([1], [1, -correlation], noise))


def exceeded_by(share, spread=0.05):
    """The time that this share of `lognormal_steps` is above."""
    return float(STEP * np.exp(spread * ndtri(1 - share)))


def bursty_steps(random, count, correlation, slow_share):
    """Steps that are three times slower in bursts: a two-state chain with that lag-1 correlation."""
    fresh = random.random(count) < slow_share
    redrawn = random.random(count) >= correlation
    redrawn[0] = True
    slow = fresh[np.maximum.accumulate(np.where(redrawn, np.arange(count), 0))]
    return lognormal_steps(random, count, 0, spread=0.01) * np.where(slow, 3, 1)


def outcome_shares(make_samples, criterion, runs, seed=2026):
    random = np.random.default_rng(seed)
    outcomes = Counter(decide(make_samples(random), criterion)[0].outcome for _ in range(runs))
    return Counter({outcome: count / runs for outcome, count in outcomes.items()})
