"""The bodies of the tests that need a GPU, run on the stand-in, so that they do not rot where there is none."""

import sys
from contextlib import nullcontext

import pytest

from tests.gpu import test_gpu, test_gpu_health
from tests.support.cuda.driving import ProcessDriver
from tests.support.cuda.pretend_nodes import one_gpu
from tests.support.cuda.runtime import Event
from tests.support.hardware import scenarios
from tests.support.hardware.surveying import survey_with

SHRINK = 2**12


@pytest.fixture
def opened(worker, node, monkeypatch):
    """Copies are smaller and links slower by one factor, so times are as they would be at full size."""
    monkeypatch.setattr(test_gpu, "COPY_SIZE", test_gpu.COPY_SIZE // SHRINK)
    monkeypatch.setattr(test_gpu, "PLAUSIBLE_RATES", [rate / SHRINK for rate in test_gpu.PLAUSIBLE_RATES])
    monkeypatch.setattr(test_gpu, "MODEL", test_gpu.MODEL | {"hidden": 16, "sequence": 8, "vocabulary": 32})
    monkeypatch.setattr(test_gpu, "BUSY_MODEL", test_gpu.MODEL)
    node.peer_rate /= SHRINK
    node.host_rate /= SHRINK
    worker.open(node.uuids)
    return worker


def test_copies(opened):
    test_gpu.test_host_copies_are_plausible_and_agree_with_the_wall_clock(opened, ["host>0", "0>host"])
    test_gpu.test_peer_copies_are_plausible_and_agree_with_the_wall_clock(opened, ["1>0"])
    test_gpu.test_opposite_peer_copies_do_not_take_turns(opened)
    test_gpu.test_host_copies_on_all_gpus_at_once_are_plausible_and_no_faster_than_alone(opened)
    test_gpu.test_peer_copies_on_all_gpus_at_once_are_plausible_and_no_faster_than_alone(opened)


@pytest.mark.slow
def test_a_collective_and_training(opened):
    test_gpu.test_each_collective_can_be_captured_in_a_graph(opened)
    test_gpu.test_training_steps_agree_with_the_wall_clock(opened)
    test_gpu.test_a_workload_alone_spends_its_step_computing(opened, "ddp-v1")


@pytest.mark.parametrize("factor", [0.4, 1.5])
def test_the_wall_clock_exposes_a_wrong_timer(opened, monkeypatch, factor):
    elapsed = Event.elapsed_time
    monkeypatch.setattr(Event, "elapsed_time", lambda start, end: factor * elapsed(start, end))
    with pytest.raises(AssertionError, match=r"0\.5 \*|<="):
        test_gpu.test_host_copies_are_plausible_and_agree_with_the_wall_clock(opened, ["host>0"])


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 0.5, 2])
def test_a_bare_loop_agrees_only_with_a_right_timer(opened, monkeypatch, factor):
    elapsed = Event.elapsed_time
    monkeypatch.setattr(Event, "elapsed_time", lambda start, end: factor * elapsed(start, end))
    for test, *arguments in (
        (test_gpu.test_a_host_copy_takes_as_long_as_in_a_bare_torch_loop, "host>0"),
        (test_gpu.test_a_host_copy_takes_as_long_as_in_a_bare_torch_loop, "0>host"),
        (test_gpu.test_events_time_a_training_step_as_a_bare_torch_loop_does,),
    ):
        with nullcontext() if factor == 1 else pytest.raises(AssertionError, match="a bare torch loop disagrees"):
            test(opened, *arguments)


@pytest.mark.process
def test_the_survey_is_held_against_the_output_of_a_real_nvidia_smi(captures, tmp_path):
    """The made-up node is modelled on the captured one, but has its own UUIDs and serial numbers."""
    xml = (captures / "nvidia-smi-xml/h100x8.xml").read_bytes()
    machine = scenarios.hgx_h100()
    inventory = survey_with(machine.install(tmp_path), tmp_path).inventory
    inventory.gpus[3].ecc = False
    inventory.gpus[4].memory //= 2
    found = {name for name in test_gpu_health.disagreements(inventory, xml) if not name.endswith(("uuid", "serial"))}
    assert found == {f"{inventory.gpus[3].bus_id} ecc", f"{inventory.gpus[4].bus_id} memory"}


@pytest.mark.slow
def test_a_wheel_that_does_not_suit_the_gpu_fails_a_rehearsal(project):
    env = one_gpu(project, driver_cuda="12.2", torch_cuda="13.0")
    run = project.fabric("--fabric-rehearse=2", env=env)
    assert run.summary["environment"]["thresholds"] == "hgx-h100"
    assert (run.verdict, run.status, run.summary["bad_nodes"]) == ("inconclusive", 1, ""), run.output
    [finding] = run.summary["findings"]
    assert finding["kind"] == "environment"
    assert (
        finding["command"]
        == f"{sys.executable} -m pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
    )
    assert run.outcomes["nodes-pretend1"] == "error"
    assert "too old" in run.checks["nodes-pretend1"]["message"]


@pytest.mark.process
@pytest.mark.slow
def test_a_worker_answers_from_a_process_of_its_own():
    driver = ProcessDriver()
    try:
        driver.call("open_device", kind="cpu", rank=0, gpus=[])
        samples = driver.measure(2, 1, probe="copy", flows=["host>0"], size=1024)
    finally:
        driver.close()
    assert [seconds > 0 for seconds in samples["host>0"]] == [True, True]
