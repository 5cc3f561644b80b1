"""Which GPUs are this run's: CUDA_VISIBLE_DEVICES, cgroups and MIG."""

import pytest
from pynvml import NVML_ERROR_NO_PERMISSION

from pytest_fabric.node.inventory.nvidia.visibility import select_visible
from tests.support.hardware import scenarios
from tests.support.hardware.parts import EVERY_CALL

UUIDS = [gpu.uuid for gpu in scenarios.hgx_h100().gpus]
ALIKE = [{"uuid": uuid, "name": "NVIDIA H200"} for uuid in ("GPU-ab12", "GPU-ab34", "GPU-cd56")]
MIXED = [*ALIKE[:2], {"uuid": "GPU-cd56", "name": "Tesla T4"}]


def test_indices_are_in_pci_order_and_cut_every_table(survey):
    machine = scenarios.dgx1_v100()
    node = survey(machine, CUDA_VISIBLE_DEVICES="5,0,1")
    assert [gpu.uuid for gpu in node.inventory.gpus] == [machine.gpus[index].uuid for index in (0, 1, 5)]
    assert node.inventory.gpu_links == [[None, "NV1", "SYS"], ["NV1", None, "NV2"], ["SYS", "NV2", None]]
    assert node.inventory.ports[2].distances == ["SYS", "SYS", "PIX"]
    assert node.inventory.variables["CUDA_VISIBLE_DEVICES"] == "5,0,1"
    assert node.judge("gpus: {count: 3}").outcome == "pass"
    result = node.judge("gpus: {count: 8}")
    assert result.outcome == "fail"
    assert result.statement == "3 GPUs (CUDA_VISIBLE_DEVICES hides 5, 8 on the PCI bus); required exactly 8"


def test_the_start_of_a_uuid_is_enough_and_a_hidden_gpu_is_not_judged(survey):
    node = survey(scenarios.dead_link(gpu=3), CUDA_VISIBLE_DEVICES=f"{UUIDS[6][:12]},{UUIDS[2]}")
    assert [gpu.uuid for gpu in node.inventory.gpus] == [UUIDS[2], UUIDS[6]]
    assert node.judge("gpu_links: NV18").outcome == "pass"


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("", "CUDA_VISIBLE_DEVICES is empty, which hides every GPU"),
        ("0,1,8", "`8` in CUDA_VISIBLE_DEVICES=0,1,8 names no further GPU"),
        ("MIG-1a2b", "`MIG-1a2b` in CUDA_VISIBLE_DEVICES=MIG-1a2b is a MIG instance, not a whole GPU"),
    ],
)
def test_a_bad_setting_passes_nothing_and_is_named(survey, setting, problem):
    node = survey(scenarios.hgx_h100(), CUDA_VISIBLE_DEVICES=setting)
    assert node.inventory.gpu_problem(1) == problem
    results = node.results("gpus: {count: 8, model: H100}, gpu_links: NV18").values()
    assert [result.outcome for result in results] == ["fail", "error", "error"]
    assert all(problem in result.statement for result in results)


@pytest.mark.parametrize(
    ("gpus", "setting", "chosen", "problem"),
    [
        (ALIKE, " 2, 0,", [0, 2], None),
        (ALIKE, "-1", [], "`-1`"),
        (ALIKE, "0,-1,1", [0], "`-1`"),
        (ALIKE, "0,,1", [0], "an empty entry"),
        (ALIKE, ",0", [], "an empty entry"),
        (ALIKE, "1,1", [1], "`1`"),
        (ALIKE, "all", [], "`all`"),
        (ALIKE, "GPU-ab", [], "`GPU-ab`"),
        (ALIKE, "GPU-ee", [], "`GPU-ee`"),
        (MIXED, "GPU-cd", [2], None),
        (MIXED, "2,1,0", [0, 1, 2], None),
        (MIXED, "0", [], "is ambiguous among different GPU models"),
    ],
)
def test_settings(gpus, setting, chosen, problem):
    found, found_problem = select_visible(gpus, {"CUDA_VISIBLE_DEVICES": setting})
    assert found == chosen
    assert (problem in found_problem) if problem else (found_problem is None)


def test_indices_among_mixed_models_need_pci_order(survey):
    machine = scenarios.pcie_only()
    machine.gpus[0].name = "Tesla T4"
    guessed = survey(machine, CUDA_VISIBLE_DEVICES="1,2").judge("gpus: {model: L40S}")
    assert guessed.outcome == "error"
    assert "give UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID" in guessed.statement
    ordered = survey(machine, CUDA_VISIBLE_DEVICES="1,2", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert ordered.judge("gpus: {model: L40S}").outcome == "pass"


def in_cgroup_without(denied):
    machine = scenarios.hgx_h100()
    for index in denied:
        machine.gpus[index].failures[EVERY_CALL] = NVML_ERROR_NO_PERMISSION
    return machine


def test_gpus_of_other_jobs_are_no_fault_and_take_no_index(survey):
    node = survey(in_cgroup_without(range(4)), CUDA_VISIBLE_DEVICES="0,1,2,3")
    assert [gpu.uuid for gpu in node.inventory.gpus] == UUIDS[4:]
    assert node.inventory.gpu_problem(4) is None
    assert node.outcomes("gpus: {count: 4}, gpu_links: NV18") == {"gpus-count": "pass", "gpu_links": "pass"}
    result = node.judge("gpus: {count: 8}")
    assert result.outcome == "fail"
    assert result.statement == "4 GPUs (no permission to open 4, 8 on the PCI bus); required exactly 8"


def test_a_job_that_was_given_no_gpu_is_told_so(survey):
    problem = survey(in_cgroup_without(range(8))).inventory.gpu_problem(1)
    assert problem == "this job has no permission to open any of the node's GPUs"


def test_a_gpu_that_opens_and_then_refuses_is_not_passed_over(survey):
    machine = scenarios.hgx_h100()
    machine.gpus[1].failures["UUID"] = NVML_ERROR_NO_PERMISSION
    assert survey(machine).inventory.gpu_problem(1) == "a GPU does not answer (NVML index 0: Insufficient Permissions)"


def test_a_gpu_in_mig_mode_is_not_a_whole_gpu(survey):
    machine = scenarios.hgx_h100()
    machine.gpus[2].mig, machine.gpus[3].mig = (1, 1), (0, 1)
    node = survey(machine)
    assert node.inventory.gpu_problem(8) == "MIG is on for GPU 2, and CUDA can then use only a slice"
    assert node.outcomes("gpus: {count: 8, memory: 79 GiB}") == {"gpus-count": "error", "gpus-memory": "error"}
    assert survey(machine, CUDA_VISIBLE_DEVICES=UUIDS[3]).inventory.gpu_problem(1) is None
