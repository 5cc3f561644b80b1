"""The links between GPUs."""

import pytest
from pynvml import NVML_ERROR_GPU_IS_LOST, NVML_ERROR_NO_PERMISSION, NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_UNKNOWN

from tests.support.hardware import scenarios
from tests.support.hardware.parts import ASLEEP, CPU, EVERY_CALL, INACTIVE, TRAFFIC_DISABLED, UNNAMED_GPU, Link, Slot


def test_one_dead_link_fails_and_is_named(survey):
    node = survey(scenarios.dead_link(gpu=3, link=7))
    result = node.judge("gpu_links: NV18")
    assert (result.outcome, result.value, result.coverage) == ("fail", "NV17", 1)
    assert result.statement == (
        "the farthest GPU pair is NV17; required at least NV18. "
        "7 of 28 pairs missed: 0-3 NV17, 1-3 NV17, 2-3 NV17, 3-4 NV17, 3-5 NV17, 3-6 NV17, 3-7 NV17. "
        "Inactive: GPU 3 (0000:86:00.0) link 7"
    )
    assert [gpu.nvlinks for gpu in node.inventory.gpus] == [18, 18, 18, 17, 18, 18, 18, 18]
    assert node.judge("gpu_links: NV17").outcome == "pass"


@pytest.mark.parametrize(("state", "outcome", "link"), [(ASLEEP, "pass", "NV18"), (TRAFFIC_DISABLED, "fail", "NV17")])
def test_a_sleeping_link_counts_and_one_without_traffic_does_not(survey, state, outcome, link):
    machine = scenarios.hgx_h100(gpus=2)
    machine.gpus[0].links[17].state = state
    result = survey(machine).judge("gpu_links: NV18")
    assert (result.outcome, result.value) == (outcome, link)


def test_a_gpu_with_every_link_down_is_left_with_pcie(survey):
    machine = scenarios.hgx_h100()
    for link in machine.gpus[0].links:
        link.state = INACTIVE
    node = survey(machine)
    assert node.inventory.gpu_links[0] == [None, "NODE", "NODE", "NODE", "SYS", "SYS", "SYS", "SYS"]
    assert node.judge("gpu_links: NV1").outcome == "fail"


def test_links_to_a_switch_that_does_not_route_are_no_connection(survey):
    machine = scenarios.hgx_h100(gpus=2)
    machine.gpus[1].has_nvlink_peer_access = False
    result = survey(machine).judge("gpu_links: NV18")
    assert (result.outcome, result.value) == ("fail", "NODE")
    assert "Fabric Manager" in result.advice


def test_a_cube_mesh_has_pairs_without_nvlink(dgx1):
    result = dgx1.judge("gpu_links: NV1")
    assert (result.outcome, result.value) == ("fail", "SYS")
    assert "12 of 28 pairs missed: 0-5 SYS, 0-6 SYS" in result.statement
    assert dgx1.judge("gpu_links: SYS").outcome == "pass"


def test_a_direct_link_counts_only_if_both_ends_are_up(survey):
    machine = scenarios.dgx1_v100()
    next(link for link in machine.gpus[3].links if link.far_end == machine.gpus[0].bus_id).state = INACTIVE
    links = survey(machine).inventory.gpu_links
    assert (links[0][3], links[3][0], links[0][4]) == ("NV1", "NV1", "NV2")


def test_a_node_without_nvlink_is_judged_by_its_pci_tree(pcie_only):
    assert [(gpu.nvlinks, gpu.nvlinks_down) for gpu in pcie_only.inventory.gpus] == [(0, [])] * 4
    outcomes = [pcie_only.judge(f"gpu_links: {limit}").outcome for limit in ("SYS", "NODE", "NV1")]
    assert outcomes == ["pass", "fail", "fail"]


def test_pci_distances_are_ranked(survey):
    machine = scenarios.pcie_only()
    for gpu, ports in zip(machine.gpus, [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1,)], strict=True):
        gpu.slot = Slot(0, 0x10, ports)
    node = survey(machine)
    assert node.inventory.gpu_links[0] == [None, "PIX", "PXB", "PHB"]
    assert [node.judge(f"gpu_links: {limit}").outcome for limit in ("PXB", "PHB", "NODE")] == ["fail", "pass", "pass"]


def test_one_gpu_has_no_links_to_pass(survey):
    result = survey(scenarios.hgx_h100(gpus=1)).judge("gpu_links: NV18")
    assert (result.outcome, result.statement) == ("error", "not observable: the node has only one GPU")


@pytest.mark.parametrize(
    "failures",
    [{"Field165 4": NVML_ERROR_UNKNOWN, "NvLinkState 4": NVML_ERROR_UNKNOWN}, {"P2PStatus": NVML_ERROR_NOT_SUPPORTED}],
)
def test_links_that_cannot_be_read_are_neither_met_nor_missed(survey, failures):
    machine = scenarios.hgx_h100()
    machine.gpus[0].failures = failures
    result = survey(machine).judge("gpu_links: NV18")
    assert result.outcome == "error"
    assert result.statement == "not observable: the links of 7 GPU pairs are not given"


def test_unknown_links_hide_no_dead_one(survey):
    machine = scenarios.dead_link()
    machine.gpus[0].failures["P2PStatus"] = NVML_ERROR_NOT_SUPPORTED
    result = survey(machine).judge("gpu_links: NV18")
    assert (result.outcome, result.value, result.coverage) == ("fail", "NV17", 21 / 28)


def test_links_to_a_gpu_without_an_address_are_unknown(survey):
    machine = scenarios.hgx_h100(gpus=2)
    for gpu in machine.gpus:
        gpu.links = [Link(UNNAMED_GPU) for _ in range(12)]
    assert survey(machine).judge("gpu_links: NV12").outcome == "error"


def test_an_older_driver_gives_the_same_links(survey, h100, dgx1):
    switched = survey(scenarios.older_driver()).inventory
    assert switched.gpu_links == h100.inventory.gpu_links
    assert (switched.gpus[0].mig, h100.inventory.gpus[0].mig) == (None, False)
    assert survey(scenarios.older_driver(scenarios.dgx1_v100())).inventory.gpu_links == dgx1.inventory.gpu_links


def test_an_older_driver_shows_a_dead_link(survey):
    result = survey(scenarios.older_driver(scenarios.dead_link())).judge("gpu_links: NV18")
    assert (result.outcome, result.value) == ("fail", "NV17")


@pytest.mark.parametrize("driver", [lambda machine: machine, scenarios.older_driver], ids=["newer", "older"])
def test_links_to_the_cpu_are_not_taken_for_a_switch(survey, driver):
    machine = scenarios.dgx1_v100()
    a, b = machine.gpus = machine.gpus[:2]
    a.links, b.links = ([Link(peer.bus_id)] * 3 + [Link(CPU)] * 3 for peer in (b, a))
    assert survey(driver(machine)).inventory.gpu_links[0][1] == "NV3"


@pytest.mark.parametrize(("kept", "link"), [((0, 1), "NV1"), ((0, 5), "SYS")])
def test_links_to_another_jobs_gpus_are_not_taken_for_a_switch(survey, kept, link):
    machine = scenarios.older_driver(scenarios.dgx1_v100())
    machine.has_sysfs = False
    for index in set(range(8)) - set(kept):
        machine.gpus[index].failures[EVERY_CALL] = NVML_ERROR_NO_PERMISSION
    assert survey(machine).inventory.gpu_links == [[None, link], [link, None]]


def test_the_neighbours_of_a_lost_gpu_are_not_lost(survey):
    machine = scenarios.older_driver(scenarios.dgx1_v100())
    machine.has_sysfs = False
    machine.gpus[2].failures[EVERY_CALL] = NVML_ERROR_GPU_IS_LOST
    inventory = survey(machine).inventory
    assert (len(inventory.gpus), inventory.lost_gpus) == (7, ["NVML index 1: GPU is lost"])
