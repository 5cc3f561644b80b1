"""The PCIe link and the clocks of a busy GPU."""

from dataclasses import replace

import pytest

from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import GpuState
from tests.support.hardware import scenarios
from tests.support.hardware.surveying import NODE

PCIE, THROTTLING = "gpus: {pcie: gen5 x16}", "gpus: {throttling: false}"
BOTH = "gpus: {pcie: gen5 x16, throttling: false}"


@pytest.fixture(scope="module")
def slowed(survey):
    machine = scenarios.hgx_h100()
    machine.absent_symbols = {"nvmlDeviceGetCurrentClocksEventReasons"}
    machine.gpus[0].pcie_now, machine.gpus[4].pcie_now = (1, 16), (5, 8)
    machine.gpus[6].clock_reasons = 0x48
    return survey(machine)


def with_readings(node, *readings):
    """In place of the first GPU's."""
    full = {"times": 10, "utilization": 100, "pcie_generation": 5, "pcie_width": 16, "clock_reasons": 0}
    first = {node.inventory.gpus[0].uuid: [GpuState(**full | reading) for reading in readings]}
    return replace(node, readings=node.readings | first)


def test_a_link_that_is_trained_down_under_load_fails(h100, slowed):
    result = h100.under_load_as(slowed).judge(PCIE)
    assert (result.outcome, result.value) == ("fail", "gen1 x16")
    assert "has gen1 x16 under load, GPU 4 (0000:97:00.0) has gen5 x8 under load" in result.statement


def test_a_link_that_drops_while_idle_is_no_alarm(h100, slowed):
    result = slowed.under_load_as(h100).judge(PCIE)
    assert (result.outcome, result.statement[-10:]) == ("pass", "under load")
    assert replace(slowed, readings=None).judge(PCIE).statement.startswith("not observable: the link of GPU 0, GPU 4")


def test_without_a_load_a_full_link_passes_and_throttling_is_not_observable(h100):
    assert replace(h100, readings=None).outcomes(BOTH) == {"gpus-pcie": "pass", "gpus-throttling": "error"}


def test_the_invented_link_of_a_vgpu_is_not_observable(survey):
    machine = scenarios.hgx_h100(gpus=1)
    machine.gpus[0].virtualization, machine.gpus[0].pcie_max = 2, (1, 1)
    assert survey(machine).judge(PCIE).outcome == "error"


def test_a_hot_gpu_fails_and_is_named(slowed):
    result = slowed.judge(THROTTLING)
    assert (result.outcome, result.gpu) == ("fail", 6)
    assert "hardware thermal slowdown in 10 of 10 busy readings" in result.statement


@pytest.mark.parametrize(
    ("reasons", "times", "outcome"),
    [(0x20, 1, "fail"), (0x40, 1, "fail"), (0x80, 1, "fail"), (0x08, 2, "fail"), (0x08, 1, "pass"), (0x117, 9, "pass")],
)
def test_only_slowdowns_fail_and_the_software_power_cap_is_no_alarm(h100, reasons, times, outcome):
    assert with_readings(h100, {}, {"clock_reasons": reasons, "times": times}).judge(THROTTLING).outcome == outcome


@pytest.mark.parametrize("reading", [{"utilization": 3}, {"utilization": None}, {"clock_reasons": None}, {"times": 4}])
def test_a_gpu_that_was_not_seen_busy_does_not_pass(h100, reading):
    result = with_readings(h100, reading).judge(THROTTLING)
    assert (result.outcome, result.statement) == (
        "error",
        "not observable: the clocks of GPU 0 were not read while busy",
    )


def test_readings_from_before_the_gpu_was_busy_do_not_count(h100):
    waking = {"utilization": 10, "pcie_generation": 1, "clock_reasons": 0x08}
    assert set(with_readings(h100, waking, {}).outcomes(BOTH).values()) == {"pass"}


def test_a_load_that_fails_passes_nothing(h100):
    failed = records.GpuStress(node=NODE, seconds=3, problem="rank 2 was killed by SIGSEGV")
    for result in replace(h100, readings=None, others=(failed,)).results(BOTH).values():
        assert (result.outcome, result.statement) == ("error", f"not measured: the load failed: {failed.problem}")
