"""Lost GPUs, dead drivers, and surveys that never finish."""

from contextlib import closing

import pynvml
import pytest
from pydantic import ValidationError

from pytest_fabric.cluster import fleet
from pytest_fabric.cluster.launchers import SiteOptions, find_site
from pytest_fabric.cluster.transport.agents import Agents, StopRequest
from pytest_fabric.evidence.inventory import Inventory
from tests.support.hardware import scenarios
from tests.support.hardware.parts import HANG
from tests.support.hardware.surveying import H100_LIMITS, Node


def test_a_lost_gpu_fails_the_count_and_the_others_pass_nothing_for_it(survey):
    node = survey(scenarios.lost_gpu(gpu=5))
    assert node.inventory.gpu_problem(1) == "a GPU does not answer (NVML index 4: GPU is lost)"
    results = node.results(f"{H100_LIMITS}, nics: {{count: 8, distance: PXB}}")
    assert results.pop("nics-count").outcome == "pass"
    count = results.pop("gpus-count")
    assert count.outcome == "fail"
    assert count.statement == "7 GPUs (NVML index 4: GPU is lost, 8 on the PCI bus); required exactly 8"
    assert [(result.outcome, result.statement) for result in results.values()] == 5 * [
        ("error", "not observable: a GPU does not answer (NVML index 4: GPU is lost)")
    ]
    assert node.judge("gpus: {count: 7}").outcome == "error"
    assert node.judge("gpus: {model: H200}").outcome == "fail"


@pytest.mark.parametrize(
    ("call", "status", "lost"),
    [
        ("Handle", pynvml.NVML_ERROR_UNKNOWN, "NVML index 0: Unknown Error"),
        ("MemoryInfo", pynvml.NVML_ERROR_GPU_IS_LOST, "NVML index 0: GPU is lost"),
        ("MaxPcieLinkWidth", pynvml.NVML_ERROR_RESET_REQUIRED, "NVML index 0: GPU requires restart"),
        ("NvLinkRemoteDeviceType", pynvml.NVML_ERROR_GPU_IS_LOST, "NVML index 0: GPU is lost"),
        ("P2PStatus", pynvml.NVML_ERROR_GPU_IS_LOST, "while the links were read: GPU is lost"),
    ],
)
def test_a_fault_in_any_call_is_a_fault_and_not_an_unknown(survey, call, status, lost):
    machine = scenarios.hgx_h100(gpus=2)
    machine.gpus[1].failures[call] = status
    assert survey(machine).inventory.gpu_problem(1) == f"a GPU does not answer ({lost})"


def test_a_dead_driver_is_told_from_a_lack_of_gpus(survey):
    node = survey(scenarios.dead_driver())
    problem = "8 NVIDIA GPUs are on the PCI bus, but the driver does not work (Driver Not Loaded)"
    assert node.inventory.gpu_problem(1) == problem
    results = node.results(H100_LIMITS).values()
    assert [(result.outcome, result.statement) for result in results] == 5 * [("error", f"not observable: {problem}")]


def test_a_library_that_does_not_match_the_driver_is_named(survey):
    machine = scenarios.hgx_h100(gpus=1)
    machine.failures["Init"] = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    problem = survey(machine).inventory.gpu_problem(1)
    assert problem.startswith("1 NVIDIA GPU is on the PCI bus, but the driver does not work")
    assert "version mismatch" in problem


def test_a_node_without_gpus_fails_the_count(survey):
    count, *others = survey(scenarios.no_gpu()).results(H100_LIMITS).values()
    assert (count.outcome, count.value) == ("fail", 0)
    assert [result.outcome for result in others] == ["error"] * 4
    assert "no GPU: none is on the PCI bus" in others[0].statement


def test_trouble_in_closing_nvml_loses_nothing(survey):
    machine = scenarios.hgx_h100()
    machine.failures["Shutdown"] = pynvml.NVML_ERROR_UNKNOWN
    assert survey(machine).judgement(H100_LIMITS).verdict == "accept"


@pytest.mark.process
def test_a_survey_that_hangs_in_the_driver_is_ended_and_the_agent_lives(tmp_path, monkeypatch):
    machine = scenarios.hgx_h100()
    machine.gpus[3].failures["Name"] = HANG
    site = find_site(SiteOptions(), {})
    with closing(Agents(site, machine.install(tmp_path / "stuck"), StopRequest())) as agents:
        with monkeypatch.context() as patch:
            patch.setattr(fleet, "SURVEY_SECONDS", 1)
            failure = fleet.survey(agents, site.nodes)[site.nodes[0]]
        assert (failure.kind, failure.message) == ("hang", "no answer from the hardware survey within 1 s")
        scenarios.hgx_h100().install(tmp_path / "well")
        (tmp_path / "well/nvml.tsv").replace(tmp_path / "stuck/nvml.tsv")
        assert len(fleet.survey(agents, site.nodes)[site.nodes[0]].gpus) == 8


@pytest.mark.parametrize(
    "change",
    [
        {"gpu_links": [[None, "NV18"], ["NV18", None]]},
        {"gpu_links": [["fast"] * 8] * 8},
        {"ports": [{"name": "a", "physical": "a", "distances": ["PIX"] * 9}]},
        {"ports": [{"name": "a", "physical": "a", "distances": ["NV18"] * 8}]},
    ],
)
def test_a_recorded_inventory_whose_tables_make_no_sense_is_refused(h100, change):
    with pytest.raises(ValidationError, match=r"one entry for each GPU|should match pattern"):
        Inventory(**h100.inventory.model_dump() | change)


def test_tables_that_a_recorded_inventory_leaves_out_are_unknown(h100, tmp_path):
    recorded = h100.inventory.model_dump(exclude={"gpu_links": True, "ports": {"__all__": {"distances"}}})
    outcomes = Node(Inventory(**recorded), tmp_path).outcomes("gpu_links: NV18, nics: {distance: PXB}")
    assert outcomes == {"gpu_links": "error", "nics-distance": "error"}
