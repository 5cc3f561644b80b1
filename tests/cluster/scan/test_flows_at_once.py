"""Which rounds ask the workers for flows that do not pause. tests/cuda/test_messages.py tests those flows."""

import pytest

from pytest_fabric.cluster.measure.trials import LiveTrial
from tests.support.simulator.model import Model


@pytest.fixture
def asked(monkeypatch):
    """The `at_once` values that the workers were sent, by the first flow of each round."""
    asked, prepare_job = {}, LiveTrial.prepare_job

    def noting(trial, flows):
        job = prepare_job(trial, flows)
        asked.setdefault(flows[0], set()).update(call["arguments"]["at_once"] for call in job.calls.values())
        return job

    monkeypatch.setattr(LiveTrial, "prepare_job", noting)
    return asked


def test_a_scan_asks_only_when_all_rails_are_busy(simulate, asked):
    simulate(Model([2], rails=2).slow_node("n1", 0.5), "bandwidth: {rails: {between: nodes, floor: 300 Gb/s}}")
    alone = {flow: {False} for flow in ("0>1@0", "1>0@0", "0>1@1", "1>0@1")}
    assert asked == alone | {"0>1@0+": {True}, "1>0@0+": {True}}


@pytest.mark.parametrize("rails", [1, 2])
def test_a_cut_always_asks(simulate, asked, rails):
    simulate(Model([4], rails=rails), "bandwidth: {cut: {between: halves, floor: 300 Gb/s}}")
    assert list(asked.values()) == [{True}, {True}]
