"""Accelerators that are not NVIDIA's end a run with "not supported"."""

from dataclasses import replace

import pytest

from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.cluster.admission import refuse_unsupported, unfit_nodes
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.records import RunStart, Survey
from tests.support.hardware import scenarios
from tests.support.hardware.parts import PciDevice

MI300X = PciDevice("0x1002", "0x74a1", "0x120000")


def having(*devices):
    return replace(scenarios.no_gpu(), other_devices=list(devices))


@pytest.mark.parametrize(
    ("devices", "found"),
    [
        ([MI300X] * 8, "8 AMD GPUs"),
        ([PciDevice("0x1002", "0x740f", "0x038000")], "1 AMD GPU"),
        ([PciDevice("0x1002", "0x744c", "0x030000", bridge=("0x1002", "0x1479"))], "1 AMD GPU"),
        ([PciDevice("0x1002", "0x744c", "0x030000")] * 2, "2 AMD GPUs"),
        ([PciDevice("0x1da3", "0x1020", "0x120000")], "1 Intel Gaudi accelerator"),
        ([PciDevice("0x1d0f", "0x7164", "0x088000")], "1 AWS Neuron device"),
        ([PciDevice("0x1ae0", "0x0063", "0xff0000")], "1 Google TPU"),
        ([PciDevice("0x8086", "0x0bd5", "0x038000")], "1 Intel Data Center GPU"),
    ],
    ids=["MI300X", "MI210", "Radeon", "Radeons in a VM", "Gaudi 2", "Trainium", "TPU v5e", "Max 1550"],
)
def test_another_maker_s_accelerator_is_refused(survey, devices, found):
    inventories = {"n1": survey(having()).inventory, "n2": survey(having(*devices)).inventory}
    with pytest.raises(InputError, match=f"^n2 has {found} and no NVIDIA GPU. That hardware is not supported"):
        refuse_unsupported(inventories)


def test_such_a_node_among_nvidia_nodes_is_a_wrong_delivery(h100, survey):
    amd = survey(having(MI300X)).inventory.model_copy(update={"hostname": "n2", "boot_id": "n2"})
    evidence = Evidence(RunStart(version="0", device="cuda", nodes=["n1", "n2"]))
    evidence.add(Survey(node="n1", inventory=h100.inventory))
    evidence.add(Survey(node="n2", inventory=amd))
    refuse_unsupported(evidence.inventories)
    faults = unfit_nodes(Thresholds(device="cuda"), evidence)
    assert [fault.node for fault in faults if fault.kind == "gpu"] == ["n2"]


def test_displays_npus_and_a_cloud_s_other_devices_are_no_accelerators(survey):
    devices = {
        "ASPEED management display": PciDevice("0x1a03", "0x2000", "0x030000"),
        "ES1000 management display": PciDevice("0x1002", "0x515e", "0x030000"),
        "Ryzen graphics": PciDevice("0x1002", "0x164e", "0x030000", bridge=("0x1022", "0x14dd")),
        "Intel graphics": PciDevice("0x8086", "0x7d55", "0x030000"),
        "Intel NPU": PciDevice("0x8086", "0x7d1d", "0x120000"),
        "Amazon ENA": PciDevice("0x1d0f", "0xec20", "0x020000"),
        "Google gVNIC": PciDevice("0x1ae0", "0x0042", "0x020000"),
    }
    assert survey(having(*devices.values())).inventory.other_accelerators == []


@pytest.mark.parametrize("build", [scenarios.hgx_h100, scenarios.dead_driver])
def test_a_node_that_also_has_nvidia_gpus_is_judged_by_those(survey, build):
    inventory = survey(replace(build(), other_devices=[MI300X])).inventory
    assert inventory.other_accelerators == ["AMD GPU"]
    refuse_unsupported({"n1": inventory})


def test_a_run_exits_4_unless_its_file_is_for_the_cpu(project, tmp_path):
    variables = having(*[MI300X] * 8).install(tmp_path / "node")
    run = project.fabric(env=variables)
    assert (run.status, "not supported" in run.output, run.folder.exists()) == (4, True, False), run.output
    run = project.fabric("--fabric-thresholds=hgx-h100", env=variables)
    assert (run.status, run.verdict, run.summary["findings"]) == (4, "inconclusive", []), run.output
    assert "8 AMD GPUs and no NVIDIA GPU. That hardware is not supported" in run.last_line
    run = project.fabric(thresholds="device: cpu\ntopology: {host: {sockets: 2}}", env=variables)
    assert (run.status, run.verdict) == (0, "accept"), run.output
