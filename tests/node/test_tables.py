"""A worker finds probes and devices by name in two tables, and has no default for a name that they lack."""

import subprocess
import sys

import pytest

from pytest_fabric.node.probes import PROBES
from tests.support.cuda.driving import Driver
from tests.support.running import DEADLINE, ROOT


@pytest.fixture
def worker():
    driver = Driver(clock=None)
    driver.call("open_device", kind="cpu", rank=0, gpus=[])
    return driver


def test_an_unknown_device_is_an_error_that_lists_the_known_ones(worker):
    with pytest.raises(LookupError, match="no device named 'rocm'; the known ones are cpu, cuda"):
        worker.call("open_device", kind="rocm", rank=0, gpus=[])


def test_an_unknown_probe_is_an_error_that_lists_the_known_ones(worker):
    with pytest.raises(LookupError, match="no probe named 'gemm'; the known ones are collective, copy, "):
        worker.call("prepare", probe="gemm")


def test_a_probe_needs_only_its_entry_in_the_table(worker, monkeypatch):
    class Constant:
        def __init__(self, device, seconds):
            self.flow, self.seconds = device.backend, seconds

        def verify(self):
            return {}

        def warm_up(self):
            return self.seconds

        def sample(self, count, repeats):
            return {self.flow: [self.seconds] * count}

    monkeypatch.setitem(PROBES, "constant", Constant)
    assert worker.measure(2, 1, probe="constant", seconds=0.5) == {"gloo": [0.5, 0.5]}


@pytest.mark.process
def test_the_agent_and_the_table_of_devices_load_without_torch():
    script = "import sys; sys.modules['torch'] = None; import pytest_fabric.node.agent, pytest_fabric.node.devices"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=DEADLINE)
    assert (done.returncode, done.stderr) == (0, "")
