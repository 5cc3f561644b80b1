"""Node health against a real driver. None of these assumes a model, or that the GPU is healthy."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from pytest_fabric.cluster.measure.health import STRESS_SECONDS
from pytest_fabric.evidence.inventory import GpuState, Inventory
from pytest_fabric.importers.formats.nvidia_smi_xml import read_smi_xml
from tests.support.cuda.driving import ProcessDriver
from tests.support.running import DEADLINE

pytestmark = pytest.mark.gpu

# These change from one moment to the next, or are compared in a way of their own.
NOT_COMPARED = {"pcie_generation", "pcie_width", "memory", "fabric"}


@pytest.fixture(scope="module")
def inventory():
    script = "import json; from pytest_fabric.node.inventory import survey; print(json.dumps(survey()))"
    return Inventory(**json.loads(subprocess.check_output([sys.executable, "-c", script], timeout=DEADLINE)))


def disagreements(inventory, xml):
    """On all that the importer reads from nvidia-smi, as (the survey's answer, nvidia-smi's)."""
    [imported] = read_smi_xml(xml)
    shown = {gpu.bus_id: gpu for gpu in imported.inventory.gpus}
    answers = {name: (getattr(inventory, name), getattr(imported.inventory, name)) for name in ("driver", "cuda")}
    for gpu in inventory.gpus:
        other = shown[gpu.bus_id]
        own = {name: (getattr(gpu, name), getattr(other, name)) for name in other.model_fields_set - NOT_COMPARED}
        own["fabric"] = tuple(bool(each.fabric and each.fabric.state == "completed") for each in (gpu, other))
        # nvidia-smi rounds to whole MiB.
        if other.memory and abs((gpu.memory or 0) - other.memory) > 2**20:
            own["memory"] = gpu.memory, other.memory
        answers |= {f"{gpu.bus_id} {name}": pair for name, pair in own.items()}
    return {name: (ours, theirs) for name, (ours, theirs) in answers.items() if theirs not in (None, ours)}


def test_the_survey_agrees_with_nvidia_smi(inventory):
    assert inventory.gpus
    assert disagreements(inventory, subprocess.check_output(["nvidia-smi", "-q", "-x"], timeout=DEADLINE)) == {}


def test_every_active_nvlink_has_a_speed_and_error_counters(inventory):
    if not (linked := [gpu for gpu in inventory.gpus if gpu.nvlinks]):
        pytest.skip("needs a GPU with an active NVLink")
    for gpu in linked:
        assert 15e9 < gpu.nvlink_speed < 500e9
        assert {len(counts) for counts in gpu.nvlink_errors.values()} == {gpu.nvlinks}


def test_the_load_keeps_the_gpu_busy_for_most_of_its_readings(inventory):
    uuids = [gpu.uuid for gpu in inventory.gpus]
    with closing(ProcessDriver()) as worker:
        worker.open(uuids)
        readings = [GpuState(**each) for each in worker.call("strain", rank=0, uuid=uuids[0], seconds=STRESS_SECONDS)]
    busy = [reading for reading in readings if reading.utilization >= 80]
    assert sum(reading.times for reading in busy) >= 10, readings
    assert all(reading.clock_reasons is not None and reading.pcie_generation for reading in busy)
    assert not all(reading.clock_reasons & 0x1 for reading in busy), "NVML calls it idle"
