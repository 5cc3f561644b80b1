"""Collective operations are fast enough, and give the right result."""

import pytest

from pytest_fabric.judge.results import Result

pytestmark = pytest.mark.collectives


def test_ceiling(fabric_result: Result) -> None:
    """The operation's latency stays within the ceiling."""
    assert fabric_result.met, fabric_result.message


def test_floor(fabric_result: Result) -> None:
    """The operation's median busbw or algbw reaches the floor."""
    assert fabric_result.met, fabric_result.message
