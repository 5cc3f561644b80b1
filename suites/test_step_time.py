"""A real training loop keeps to its budget."""

import pytest

from pytest_fabric.judge.results import Result

pytestmark = pytest.mark.step_time


def test_budget(fabric_result: Result) -> None:
    """The slowest rank's step time stays within the budget."""
    assert fabric_result.met, fabric_result.message


def test_path(fabric_result: Result) -> None:
    """NCCL's log shows that the node's traffic took the path that is required."""
    assert fabric_result.met, fabric_result.message


def test_slowdown(fabric_result: Result) -> None:
    """Load costs no more than `slowdown`, against a quiet run on the same devices."""
    assert fabric_result.met, fabric_result.message


def test_figure(fabric_result: Result) -> None:
    """The job's throughput, waiting, scaling, compute time or straggler is within its limit."""
    assert fabric_result.met, fabric_result.message
