"""Modes, memory, NVLinks, the fabric, the host and versions."""

import ctypes
from dataclasses import replace

import pynvml
import pytest

from pytest_fabric.evidence import records
from pytest_fabric.node.inventory.nvidia import gpu_health
from tests.support.hardware import scenarios
from tests.support.hardware.parts import ASLEEP, INACTIVE, Disk, Fabric
from tests.support.hardware.surveying import NODE, judge_nodes

HEALTHY = (
    "gpus: {ecc: true, remapped_rows: healthy, mig: false, virtualization: passthrough, throttling: false, p2p: true}, "
    "nvlink: {links: 18, speed: 25 GB/s, switches: 4, fabric: true, errors: 0}, "
    "nics: {rate: 400 Gb/s, mtu: 4096 B, errors: 0}, host: {sockets: 2, memory: 2 TB, nvme: 30 TB}, "
    "versions: {driver: 535.104}"
)


def started(cuda="12.8", nccl="2.27.3"):
    return (records.WorkersStart(node=NODE, ranks=[records.Rank(pid=1, torch="2.8", cuda=cuda, nccl=nccl)]),)


def test_a_healthy_node_meets_every_limit(h100):
    outcomes = h100.outcomes(HEALTHY)
    assert (len(outcomes), set(outcomes.values())) == (17, {"pass"}), outcomes
    assert h100.judgement(HEALTHY).findings == []


@pytest.fixture(scope="module")
def sick(survey):
    machine = scenarios.hgx_h100()
    gpus = machine.gpus
    gpus[0].ecc, gpus[1].ecc_errors = (0, 1), {(1, 0): 2}
    gpus[2].remapped_rows, gpus[3].remapped_rows = (0, 1, 1, 0), (0, 9, 0, 1)
    gpus[4].mig, gpus[5].virtualization, gpus[6].p2p = (1, 1), 2, (0, 3)
    gpus[7].links[4].megabytes = 13281
    gpus[0].fabric, gpus[1].fabric = Fabric(state=2), Fabric(status=pynvml.NVML_ERROR_NOT_READY)
    gpus[2].fabric = Fabric(health=1)
    machine.nics[3].mtu, machine.cpus, machine.gibibytes = 1024, ("0-47", ""), 1000
    machine.nvswitches.popitem()
    machine.disks.popitem()
    machine.driver = "535.54.03"
    return survey(machine).results(HEALTHY)


@pytest.mark.parametrize(
    ("label", "statement"),
    [
        ("gpus-ecc", "GPU 0 (0000:53:00.0) has ECC off, GPU 1 (0000:64:00.0) has 2 uncorrected errors;"),
        ("gpus-remapped_rows", "GPU 2 (0000:75:00.0) has a pending remapping, GPU 3 (0000:86:00.0) has a failed"),
        ("gpus-mig", "GPU 4 (0000:97:00.0) has MIG on;"),
        ("gpus-virtualization", "GPU 5 (0000:a8:00.0) has mode vgpu;"),
        ("gpus-p2p", "49 of 56 ordered GPU pairs have peer access; required all. Without: 6 -> 0,"),
        ("nvlink-speed", "GPU 7 (0000:ca:00.0) has a link at 13.28 GB/s;"),
        ("nvlink-switches", "NVSwitches on the PCI bus: 3;"),
        (
            "nvlink-fabric",
            "GPU 0 (0000:53:00.0) has fabric state in progress, GPU 1 (0000:64:00.0) has fabric status error 27, "
            "GPU 2 (0000:75:00.0) has degraded fabric bandwidth;",
        ),
        ("nics-mtu", "mlx5_5:1 has an MTU of 1024 B;"),
        ("host-sockets", "1 CPU socket;"),
        ("host-memory", "1000 GiB (1.074 TB) of memory;"),
        ("host-nvme", "24.45 TiB (26.89 TB) of local NVMe drives;"),
        ("versions-driver", "the driver is 535.54.03;"),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_each_fault_fails_its_key_and_is_named(sick, label, statement):
    assert sick[label].outcome == "fail"
    assert sick[label].statement.startswith(statement)


def test_one_dead_link_fails_and_its_gpu_is_blamed(survey):
    judgement = survey(scenarios.dead_link(gpu=3, link=7)).judgement("nvlink: {links: 18}")
    [result], [finding] = judgement.results, judgement.findings
    assert (result.outcome, result.value, finding.kind, finding.gpu) == ("fail", 17, "node", 3)
    assert "has 17 active links (inactive: 7)" in result.statement


def test_a_gpu_with_every_link_down_has_no_speed_to_pass_on(survey):
    machine = scenarios.hgx_h100(gpus=2)
    for link in machine.gpus[1].links:
        link.state = INACTIVE
    outcomes = survey(machine).outcomes("nvlink: {links: 1, speed: 1 GB/s, errors: 0}")
    assert outcomes == {"nvlink-links": "fail", "nvlink-speed": "fail", "nvlink-errors": "error"}


def test_a_stopped_fabric_manager_fails(survey):
    machine = scenarios.hgx_h100()
    machine.absent_symbols = {"nvmlDeviceGetGpuFabricInfoV"}  # As in driver 535.
    for gpu in machine.gpus:
        gpu.fabric = Fabric(state=2)
    result = survey(machine).judge("nvlink: {fabric: true}")
    assert (result.outcome, result.value) == ("fail", "fabric state in progress")
    assert "Fabric Manager" in result.advice


@pytest.mark.parametrize(
    ("part", "value", "fault"),
    [
        ("ROUTE_UNHEALTHY", "TRUE", "unhealthy route"),
        ("ACCESS_TIMEOUT_RECOVERY", "TRUE", "access timeout recovery"),
        ("INCORRECT_CONFIGURATION", "INCORRECT_SYSGUID", "incorrect configuration"),
        ("INCORRECT_CONFIGURATION", "GPU_STATE_INVALID", "incorrect configuration"),
        ("PARTITION_ASSIGNED", "FALSE", "no partition"),
        ("ROUTE_UNHEALTHY", "FALSE", None),
        ("ACCESS_TIMEOUT_RECOVERY", "FALSE", None),
        ("INCORRECT_CONFIGURATION", "NONE", None),
        ("PARTITION_ASSIGNED", "TRUE", None),
        ("ROUTE_RECOVERY", "TRUE", None),
    ],
)
def test_the_health_mask_is_read_as_pynvml_defines_it(part, value, fault):
    code, shift = (
        getattr(pynvml, f"NVML_GPU_FABRIC_HEALTH_MASK_{name}") for name in (f"{part}_{value}", f"SHIFT_{part}")
    )
    assert gpu_health._fault_in(code << shift) == fault


def test_a_fabric_that_completed_and_is_now_unhealthy_fails(survey):
    machine = scenarios.gb200()
    machine.gpus[1].fabric = machine.gpus[1].fabric._replace(health=0b10_01_10_10)
    result = survey(machine).judge("nvlink: {fabric: true}")
    assert (result.outcome, result.gpu, result.value) == ("fail", 1, "fabric status unhealthy route")


def test_a_driver_without_the_newer_calls_is_still_surveyed(survey):
    machine = scenarios.hgx_h100(gpus=2)
    calls = ("ComputeRunningProcesses_v3", "GpuFabricInfo", "GpuFabricInfoV", "CurrentClocksEventReasons")
    machine.absent_symbols = {f"nvmlDeviceGet{call}" for call in calls}
    node = survey(machine)
    assert node.judgement("gpus: {count: 2, ecc: true, throttling: false}, gpu_links: NV18").verdict == "accept"
    assert {gpu.processes for gpu in node.inventory.gpus} == {None}


def test_the_fabric_structures_are_laid_out_as_in_pynvml():
    def layout(structure):
        return [getattr(structure, name).offset for name, _ in structure._fields_], ctypes.sizeof(structure)

    assert layout(gpu_health._FabricInfo) == layout(pynvml.c_nvmlGpuFabricInfo_t)
    assert layout(gpu_health._FabricInfo2) == layout(pynvml.c_nvmlGpuFabricInfo_v2_t)
    assert pynvml.nvmlGpuFabricInfo_v2 == gpu_health._FABRIC_VERSION_2


def test_a_partial_vm_that_is_halved_evenly_fails(survey):
    machine = scenarios.hgx_h100(gpus=4)
    machine.nvswitches = dict(list(machine.nvswitches.items())[:2])
    for link in (link for gpu in machine.gpus for link in gpu.links[9:]):
        link.state = INACTIVE
    results = survey(machine).results("nvlink: {links: 18, switches: 4}").values()
    assert [(result.outcome, result.value) for result in results] == [("fail", 9), ("fail", 2)]


def test_twelve_links_by_design_and_old_wounds_are_no_alarm(survey):
    machine = scenarios.hgx_h100(gpus=2)
    for gpu in machine.gpus:
        gpu.name, gpu.remapped_rows, gpu.ecc_errors = "NVIDIA H100 PCIe", (3, 1, 0, 0), {(0, 0): 40, (1, 1): 1}
        gpu.links[0].state = ASLEEP
        for link in gpu.links[12:]:
            link.state, link.megabytes = INACTIVE, 1
    limits = "gpus: {ecc: true, remapped_rows: healthy}, nvlink: {links: 12, speed: 25 GB/s, errors: 0}"
    assert survey(machine).judgement(limits).verdict == "accept"


def test_what_a_gpu_does_not_have_is_off_or_unknown(dgx1):
    limits = "gpus: {mig: false, remapped_rows: healthy, c2c: 1}, nvlink: {speed: 25 GB/s, switches: 1, fabric: true}"
    assert list(dgx1.outcomes(limits).values()) == ["error", "pass", "error", "pass", "fail", "error"]


def test_a_grace_tray_is_judged_by_what_it_shows(gb200):
    assert gb200.outcomes("gpus: {c2c: 5}, nvlink: {switches: 1, fabric: true, clique: true, errors: 0}") == {
        "gpus-c2c": "pass",
        "nvlink-switches": "error",
        "nvlink-fabric": "pass",
        "nvlink-clique": "pass",
        "nvlink-errors": "pass",
    }
    assert gb200.inventory.memory == 2 * 478 * 2**30, "the GPUs' memory is not the host's"


def test_an_inactive_c2c_link_fails(survey):
    machine = scenarios.gb200()
    machine.gpus[2].c2c[4] = 0
    result = survey(machine).judge("gpus: {c2c: 5}")
    assert (result.outcome, result.value, result.gpu) == ("fail", 4, 2)


def test_bare_metal_can_be_required(h100):
    assert h100.judge("gpus: {virtualization: none}").outcome == "fail"


def test_one_clique_is_one_test_and_the_node_outside_it_is_blamed(survey, gb200, h100, dgx1):
    def judged(*nodes):
        judgement = judge_nodes("nvlink: {clique: true}", *nodes)
        [result] = judgement.results
        return result.outcome, [finding.nodes for finding in judgement.findings]

    assert judged(gb200, gb200, gb200) == ("pass", [])
    assert judged(gb200, survey(scenarios.gb200(clique=3)), gb200) == ("fail", [["n2"]])
    assert judged(h100, h100) == ("fail", []), "an all-zero UUID is no clique"
    assert judged(h100, h100, gb200) == ("fail", [])
    assert judged(gb200, dgx1) == ("error", [])


def test_only_local_nvme_drives_count_and_each_once(survey):
    machine = scenarios.no_gpu()
    machine.disks = {
        "nvme0n1": Disk(),
        "nvme0c0n1": Disk(),
        "nvme1n1": Disk(model="Amazon Elastic Block Store"),
        "nvme2n1": Disk(transport="tcp"),
        "sda": Disk(),
    }
    assert survey(machine).judge("host: {nvme: 3.8 TB}").value == 512 * Disk().sectors


def test_a_sandbox_that_shows_nothing_neither_passes_nor_fails(survey):
    node = survey(replace(scenarios.hgx_h100(), has_sysfs=False))
    limits = "nvlink: {switches: 4}, nics: {mtu: 4096 B, errors: 0}, host: {sockets: 1, memory: 1 B, nvme: 1 B}"
    assert set(node.outcomes(limits).values()) == {"error"}


def test_the_mtu_of_a_storage_port_is_no_alarm_and_an_unread_one_is_unknown(survey):
    machine = scenarios.hgx_h100()
    machine.nics[8].mtu = machine.nics[9].mtu = 1024
    node = survey(machine)
    assert node.judge("nics: {rate: 400 Gb/s, mtu: 4096 B}").outcome == "pass"
    assert node.outcomes("nics: {distance: PXB, mtu: 4096 B}")["nics-mtu"] == "pass"
    assert node.judge("nics: {mtu: 4096 B}").outcome == "fail"
    assert node.judge("nics: {rate: 800 Gb/s, mtu: 4096 B}").outcome == "error"
    machine.nics[0].mtu = None
    assert "the MTU of mlx5_0:1 takes" in survey(machine).judge("nics: {rate: 400 Gb/s, mtu: 4096 B}").statement


def test_each_port_has_its_guid(h100):
    guids = {port.guid for port in h100.inventory.ports}
    assert (len(guids), {guid[:14] for guid in guids}, set(map(len, guids))) == (10, {"0xa088c2030001"}, {18})


@pytest.mark.parametrize(
    ("limit", "outcome", "value"),
    [
        ("driver: 580.105.8", "pass", "580.105.08"),
        ("driver: 580.20", "pass", "580.105.08"),
        ("driver: 580.110", "fail", "580.105.08"),
        ("cuda: 12.8.0", "pass", "12.8"),
        ("cuda: 12.10", "fail", "12.8"),
        ("nccl: 2.9", "pass", "2.27.3"),
        ("nccl: 2.27.4", "fail", "2.27.3"),
    ],
)
def test_versions_are_compared_number_by_number(h100, limit, outcome, value):
    result = replace(h100, others=started()).judge(f"versions: {{{limit}}}")
    assert (result.outcome, result.value) == (outcome, value)


def test_an_old_torch_is_the_tenants_and_an_old_driver_the_nodes(h100):
    def kinds(limit, **versions):
        return [each.kind for each in replace(h100, others=started(**versions)).judgement(limit).findings]

    assert kinds("versions: {nccl: 2.28}") == kinds("versions: {cuda: 13.0}") == ["environment"]
    assert kinds("versions: {cuda: 13.1}", cuda="13.1") == ["node"]


def test_versions_that_no_rank_told_are_not_passed(h100):
    for node in (h100, replace(h100, others=started(cuda=None, nccl=None))):
        assert set(node.outcomes("versions: {cuda: 12.2, nccl: 2.18}").values()) == {"error"}
