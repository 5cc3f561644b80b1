"""Data moves fast enough between devices, and arrives intact."""

import pytest

from pytest_fabric.judge.results import Result

pytestmark = pytest.mark.bandwidth


def test_floor(fabric_result: Result) -> None:
    """Every flow's median bandwidth reaches the floor, in each direction."""
    assert fabric_result.met, fabric_result.message


def test_spread(fabric_result: Result) -> None:
    """The worst flow, pair or node is not too far below the median."""
    assert fabric_result.met, fabric_result.message


def test_path(fabric_result: Result) -> None:
    """NCCL's log shows that the node's traffic took the path that is required."""
    assert fabric_result.met, fabric_result.message


def test_slowdown(fabric_result: Result) -> None:
    """Load costs no more than `slowdown`, against a quiet run on the same devices."""
    assert fabric_result.met, fabric_result.message
