"""The survey, held against what nvidia-smi and sysfs showed on real nodes."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tests.support.hardware import scenarios
from tests.support.hardware.parts import Slot
from tests.support.hardware.surveying import survey_with


def captured_tables(captures, name):
    """Each GPU's links to the GPUs, and its distances to the NICs."""
    lines = (captures / "nvidia-smi-topo" / name).read_text().splitlines()
    rows = [re.findall(r"\b(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS)\b", line) for line in lines if re.match(r"GPU\d", line)]
    links = [[None if cell == "X" else cell for cell in row[: len(rows)]] for row in rows]
    return links, [row[len(rows) :] for row in rows]


def surveyed_tables(inventory):
    distances = [[port.distances[index] for port in inventory.ports] for index in range(len(inventory.gpus))]
    return inventory.gpu_links, distances


def without_nics():
    return replace(scenarios.hgx_h100(), nics=[])


def two_gpus_and_two_ports_on_each_switch():
    machine = scenarios.hgx_h100()
    machine.nics = machine.nics[:8]
    for index, (gpu, nic) in enumerate(zip(machine.gpus, machine.nics, strict=True)):
        gpu.slot, nic.slot = (Slot(index // 4, 0x10 + index // 2, (0, first + index % 2)) for first in (0, 2))
    return machine


def eight_links_and_four_ports():
    machine = scenarios.hgx_h100()
    for gpu in machine.gpus:
        gpu.links = gpu.links[:8]
    machine.nics = [machine.nics[index] for index in (1, 3, 6, 7)]
    machine.nics[2].slot = machine.nics[3].slot
    return machine


def workstation():
    machine = scenarios.pcie_only()
    machine.gpus, machine.nics = machine.gpus[:2], machine.nics[:2]
    for root_port, gpu in enumerate(machine.gpus):
        gpu.slot = Slot(0, 0x10, (root_port,))
    return machine


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("x8-nv18-no-nics-spaces.txt", without_nics),
        ("h200x8-gcp-roce-ansi.txt", two_gpus_and_two_ports_on_each_switch),
        ("a800x8-nv8-crlf.txt", eight_links_and_four_ports),
        ("dgx1-v100-cube-mesh-mlx5-columns.txt", scenarios.dgx1_v100),
        ("rtx6000ada-x4-pcie.txt", scenarios.pcie_only),
        ("workstation-x2-phb.txt", workstation),
    ],
)
def test_links_and_distances_are_those_of_nvidia_smi(captures, survey, name, build):
    assert surveyed_tables(survey(build()).inventory) == captured_tables(captures, name)


def test_the_h100_scenario_reads_as_the_real_node_did(captures, h100):
    log = ElementTree.parse(captures / "nvidia-smi-xml/h100x8.xml").getroot()
    paths = ["product_name", "pci/pci_bus_id", "fb_memory_usage/total", ".//max_link_gen", ".//max_link_width"]
    assert h100.inventory.driver == log.findtext("driver_version")
    assert [
        [
            gpu.name,
            f"0000{gpu.bus_id.upper()}",
            f"{gpu.memory // 2**20} MiB",
            str(gpu.pcie_max_generation),
            f"{gpu.pcie_max_width}x",
        ]
        for gpu in h100.inventory.gpus
    ] == [[gpu.findtext(path) for path in paths] for gpu in log.findall("gpu")]


@pytest.mark.parametrize(("name", "build"), [("h100x8.xml", scenarios.hgx_h100), ("gb200x4.xml", scenarios.gb200)])
def test_the_scenarios_are_as_healthy_as_the_real_nodes(captures, survey, name, build):
    log = ElementTree.parse(captures / "nvidia-smi-xml" / name).getroot()
    inventory = survey(build()).inventory
    assert (inventory.driver, inventory.cuda) == (log.findtext("driver_version"), log.findtext("cuda_version"))
    for gpu, real in zip(inventory.gpus, log.findall("gpu"), strict=True):
        surveyed = {
            "fabric/state": gpu.fabric.state.title(),
            "fabric/status": gpu.fabric.problem or "Success",
            "fabric/clusterUuid": gpu.fabric.cluster,
            "fabric/cliqueId": str(gpu.fabric.clique),
            ".//current_ecc": gpu.ecc and "Enabled",
            ".//current_mig": gpu.mig is False and "Disabled",
            ".//remapped_row_pending": gpu.remap_pending is False and "No",
            ".//virtualization_mode": gpu.virtualization == "passthrough" and "Pass-Through",
        }
        assert surveyed == {path: real.findtext(path) for path in surveyed}


def survey_of_captured_ports(captures, name, folder):
    variables = scenarios.no_gpu().install(folder)
    for path, content in json.loads((captures / "sysfs-infiniband" / name).read_text()).items():
        file = folder / "sys/class/infiniband" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    return survey_with(variables, folder)


def described(inventory):
    return {port.name: (port.state, port.rate * 8 / 1e9, port.link_layer) for port in inventory.ports}


@pytest.mark.process
def test_the_ports_of_a_real_h100_node(captures, tmp_path):
    node = survey_of_captured_ports(captures, "h100-gpud.json", tmp_path)
    rails = {f"mlx5_{number}:1": ("ACTIVE", 400, "InfiniBand") for number in (0, 1, 4, 5, 6, 7, 8, 9)}
    assert described(node.inventory) == rails | {"mlx5_bond_0:1": ("ACTIVE", 200, "Ethernet")}
    assert node.judge("nics: {count: 8, rate: 400 Gb/s, link_layer: InfiniBand}").outcome == "pass"
    result = node.judge("nics: {count: 9, rate: 400 Gb/s}")
    assert result.outcome == "fail"
    assert result.statement.endswith("Not counted: mlx5_bond_0:1 (ACTIVE, 200 Gb/s, Ethernet)")


@pytest.mark.process
def test_real_counters_since_boot_are_no_alarm_and_a_saturated_one_is_unknown(captures, tmp_path):
    node = survey_of_captured_ports(captures, "h100-gpud.json", tmp_path)
    first = node.inventory.ports[0]
    assert (first.errors["port_rcv_errors"], first.traffic) == (14, 4 * (230539874932483 + 230442669431839))
    result = node.judge("nics: {errors: 0, link_layer: InfiniBand}")
    assert (result.outcome, result.statement) == ("error", "not observable: mlx5_1:1 link_downed is saturated at 255")
    del node.inventory.ports[1]
    assert node.judge("nics: {errors: 0, link_layer: InfiniBand}").outcome == "pass"


@pytest.mark.process
def test_the_ports_of_older_adapters(captures, tmp_path):
    assert described(survey_of_captured_ports(captures, "procfs-fixture.json", tmp_path).inventory) == {
        "hfi1_0:1": ("ACTIVE", 100, "InfiniBand"),
        "mlx4_0:1": ("ACTIVE", 40, "InfiniBand"),
        "mlx4_0:2": ("ACTIVE", 40, "InfiniBand"),
        "mlx5_0:1": ("ACTIVE", 25, "InfiniBand"),
    }
