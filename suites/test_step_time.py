"""A real training loop keeps to its budget."""

import pytest

from pytest_fabric.judge.results import Result

pytestmark = pytest.mark.step_time


def test_budget(fabric_result: Result) -> None:
    """The slowest rank's step time stays within the budget."""
    assert not fabric_result.has_wrong_data
    assert fabric_result.is_complete
    assert fabric_result.proven_value <= fabric_result.numeric_limit
    assert all(window.value <= fabric_result.numeric_limit for window in fabric_result.windows)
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


def test_figure(fabric_result: Result) -> None:
    """The job's throughput, waiting, scaling, compute time or straggler is within its limit."""
    assert not fabric_result.has_wrong_data
    assert fabric_result.is_complete
    if fabric_result.is_ceiling:
        assert fabric_result.proven_value <= fabric_result.numeric_limit
    else:
        assert fabric_result.proven_value >= fabric_result.numeric_limit
    assert not fabric_result.shortfalls
    assert fabric_result.met, fabric_result.message
