"""How long the GPU stress test lasts, where NVML is slow or something fails."""

import time
from threading import Event, Semaphore

import pytest

from pytest_fabric.node.gpu_stress import ReadingSchedule, read_while_busy
from tests.support.running import DEADLINE


@pytest.fixture
def readings_taken(monkeypatch):
    """Counts a schedule's readings on a clock that only a pretend NVML moves."""

    def count(seconds, *, starting=0, answering):
        now = 0
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: now)
            is_over = ReadingSchedule(seconds, interval=0).is_over(Event())
            now, taken = starting, 0
            while not next(is_over):
                now, taken = now + answering, taken + 1
        return taken

    return count


def test_the_test_lasts_its_time_however_soon_the_readings_come(readings_taken):
    assert readings_taken(5, answering=1 / 8) == 5 * 8


def test_a_slow_nvml_is_still_read_often_enough(readings_taken):
    assert readings_taken(2, answering=1) == ReadingSchedule.min_readings


def test_the_time_that_nvml_takes_to_start_does_not_count(readings_taken):
    assert readings_taken(5, starting=100, answering=1 / 8) == 5 * 8


def test_the_test_does_not_wait_for_readings_for_ever(readings_taken):
    assert readings_taken(2, answering=ReadingSchedule.max_seconds / 3) == 3


def test_the_work_goes_on_until_the_last_reading():
    requested, done = Semaphore(0), Semaphore(0)

    def work():
        if requested.acquire(timeout=0.001):
            done.release()

    def read(is_over):
        readings = []
        while not is_over():
            requested.release()
            readings.append({"busy": done.acquire(timeout=DEADLINE)})
        return readings

    schedule = ReadingSchedule(0, interval=0, min_readings=3, max_seconds=DEADLINE)
    assert read_while_busy(work, read, schedule) == [{"busy": True}] * 3


def test_work_that_fails_ends_the_readings():
    told_to_stop = []
    with pytest.raises(ZeroDivisionError):
        read_while_busy(lambda: 1 / 0, lambda is_over: told_to_stop.append(is_over()), ReadingSchedule(20, interval=20))
    assert told_to_stop == [True]


def test_an_error_of_nvml_ends_the_work_and_is_raised():
    with pytest.raises(KeyError, match="no such GPU"):
        read_while_busy(lambda: time.sleep(0), lambda is_over: {}["no such GPU"], ReadingSchedule(20))
