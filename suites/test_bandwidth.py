"""Data moves fast enough between devices, and arrives intact."""

import pytest

from pytest_fabric.judge.results import Result

pytestmark = pytest.mark.bandwidth


def test_floor(fabric_result: Result) -> None:
    """Every flow's median bandwidth reaches the floor, in each direction."""
    assert not fabric_result.has_wrong_data
    assert fabric_result.is_complete
    assert fabric_result.proven_value >= fabric_result.numeric_limit
    assert all(window.value >= fabric_result.numeric_limit for window in fabric_result.windows)
    assert not fabric_result.shortfalls
    assert fabric_result.met, fabric_result.message


def test_spread(fabric_result: Result) -> None:
    """The worst flow, pair or node is not too far below the median."""
    assert fabric_result.is_complete
    # The judge compares rates. The share is worked out from them, and can differ in its last bit.
    assert round(fabric_result.proven_value - fabric_result.numeric_limit, 12) <= 0
    assert not fabric_result.shortfalls
    assert fabric_result.met, fabric_result.message


def test_path(fabric_result: Result) -> None:
    """NCCL's log shows that the node's traffic took the path that is required."""
    assert fabric_result.is_complete
    assert fabric_result.value is not None
    assert not fabric_result.wrong_paths
    assert not fabric_result.shortfalls
    assert fabric_result.met, fabric_result.message


def test_slowdown(fabric_result: Result) -> None:
    """Load costs no more than `slowdown`, against a quiet run on the same devices."""
    assert not fabric_result.has_wrong_data
    assert fabric_result.is_complete
    assert fabric_result.proven_value <= fabric_result.numeric_limit
    assert not fabric_result.shortfalls
    assert fabric_result.met, fabric_result.message
