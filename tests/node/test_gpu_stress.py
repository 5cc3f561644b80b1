"""How long the load lasts, where NVML is slow or something fails."""

import time

import pytest

from pytest_fabric.node import gpu_stress as strain
from pytest_fabric.node.devices.cpu import CpuDevice


@pytest.fixture
def watched(monkeypatch):
    """Runs the load. Gives, for each reading, how many rounds had been computed by then."""
    rounds = []
    monkeypatch.setattr(strain, "_READING_SECONDS", 0.001)
    monkeypatch.setattr(strain, "_matrix_for", lambda device: None)
    monkeypatch.setattr(strain, "_multiply", lambda *_: rounds.append(time.sleep(0.001)))

    def watched(seconds, *, starting=0, answering=0):
        def watch(uuid, is_over):
            time.sleep(starting)
            readings = []
            while not is_over():
                time.sleep(answering)
                readings.append(len(rounds))
            return readings

        monkeypatch.setattr(strain, "watch", watch)
        return strain.strain(CpuDevice(0), 0, "GPU-0", seconds)

    return watched


def test_the_load_goes_on_until_a_slow_nvml_has_been_read_often_enough(watched):
    readings = watched(0.01, starting=0.05, answering=0.01)
    assert len(readings) == 15
    assert readings[-1] > readings[0]


def test_the_load_lasts_its_time_however_soon_the_readings_come(watched):
    start = time.monotonic()
    watched(0.1)
    assert time.monotonic() - start >= 0.1


def test_the_load_does_not_wait_for_readings_for_ever(watched, monkeypatch):
    monkeypatch.setattr(strain, "_LONGEST_SECONDS", 0.05)
    assert len(watched(0.01, answering=0.03)) <= 2


def test_a_load_that_fails_ends_the_watch(watched, monkeypatch):
    monkeypatch.setattr(strain, "_multiply", lambda *_: 1 / 0)
    start = time.monotonic()
    with pytest.raises(ZeroDivisionError):
        watched(20)
    assert time.monotonic() - start < 20
