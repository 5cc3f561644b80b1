"""Digests bound every order statistic, and are exact for the limits that they were made for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.analysis import reduction, statistics
from pytest_fabric.evidence.digests import Digest
from pytest_fabric.evidence.index import Series
from tests.analysis.simulation import STEP, bursty_steps, ceiling, floor, lognormal_steps


def both(seconds, criterion, parts=5):
    """Returns the series in full, and with all but its first part reduced for that criterion."""
    whole, reduced = Series(), Series()
    whole.extend(seconds.tolist(), 1, 1)
    first, *rest = np.array_split(seconds, parts)
    digests = (reduction.digest_of(part, 0, 0, [criterion.misses], [criterion.quantile]) for part in rest)
    reduced.extend(first.tolist(), 1, 1, digests=tuple(map(Digest.of, digests)))
    return whole, reduced


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.integers(0, 10**6), st.integers(5, 3000), st.sampled_from([2, 4, 12]))
def test_the_envelope_holds_every_sample_and_the_slowest_exactly(seed, count, digits):
    seconds = lognormal_steps(np.random.default_rng(seed), count, 0.5, spread=0.3).round(digits)
    _, reduced = both(seconds, ceiling("p95", STEP))
    fast, slow = (np.repeat(each.values, np.diff(each.ends, prepend=0)) for each in reduced.envelope())
    ordered = np.sort(seconds)
    assert (fast <= ordered).all()
    assert (ordered <= slow).all()
    assert (fast[-reduction.SLOWEST_KEPT :] == slow[-reduction.SLOWEST_KEPT :]).all()
    assert (fast > STEP).sum() == (slow > STEP).sum()
    assert (reduced.count, reduced.mean) == (count, pytest.approx(seconds.mean()))


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.integers(0, 10**6), st.floats(0.97, 1.03), st.booleans())
def test_a_plain_decision_is_exact_for_the_runs_limit_and_never_wrong_for_another(seed, factor, is_floor):
    seconds = lognormal_steps(np.random.default_rng(seed), 2001, 0)
    own, other = (
        floor(each / STEP, confidence=None) if is_floor else ceiling("p95", each * STEP * 1.086, confidence=None)
        for each in (1, factor)
    )
    whole, reduced = both(seconds, own)
    assert own.assess(reduced).outcome == own.assess(whole).outcome
    assert other.assess(reduced).outcome in (other.assess(whole).outcome, "inconclusive")


@pytest.mark.parametrize("correlation", [0, 0.8, 0.999])
def test_bursts_are_kept_exactly_for_the_runs_limit_and_assumed_for_another(correlation):
    seconds, own = bursty_steps(np.random.default_rng(3), 50_000, correlation, 0.3), ceiling("p95", 2 * STEP)
    _, reduced = both(seconds, own)

    def true_and_kept(criterion):
        true = statistics.lag_one(criterion.misses(seconds).astype(float))
        kept = reduction.miss_correlation(np.array(reduced.raw), reduced.digests, criterion.misses)
        return statistics.cautious_correlation(true, len(seconds)), kept

    true, kept = true_and_kept(own)
    assert kept == pytest.approx(true, abs=1e-9)
    true, kept = true_and_kept(ceiling("p95", 1.01 * STEP))
    assert kept > true


@pytest.mark.parametrize(("correlation", "drift"), [(0, 0), (0.8, 0), (0, 0.3)])
def test_the_correlation_of_ranks_is_recovered(correlation, drift):
    seconds = lognormal_steps(np.random.default_rng(4), 50_000, correlation) * np.linspace(1, 1 + drift, 50_000)
    _, reduced = both(seconds, ceiling("p95", 1), parts=20)
    kept = reduction.rank_correlation(np.array(reduced.raw), reduced.digests, reduced.envelope())
    assert kept == pytest.approx(statistics.lag_one(statistics.mid_ranks(seconds)), abs=0.02)
