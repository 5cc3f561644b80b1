"""Data moves fast enough between devices, and arrives intact."""

import pytest

from pytest_fabric.judge.results import Result

pytestmark = pytest.mark.bandwidth


def test_floor(fabric_result: Result) -> None:
    """Every flow's median bandwidth reaches the floor, in each direction."""
    assert fabric_result.met, fabric_result.message
