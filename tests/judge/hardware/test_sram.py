"""The SRAM threshold flag and pending repairs, from NVML and from nvidia-smi's XML."""

import ctypes
import json
import subprocess
import sys

import pynvml
import pytest

from pytest_fabric.cli import main
from pytest_fabric.node.inventory.nvidia import gpu_health
from pytest_fabric.run.stored import judge_folder
from tests.support.hardware import scenarios
from tests.support.hardware.parts import Fabric
from tests.support.running import DEADLINE, clean_environment

USUAL, STRICT = "gpus: {ecc: true, remapped_rows: healthy}", "gpus: {sram: healthy}"
NEWER_CALLS = ("SramEccErrorStatus", "RepairStatus", "UnrepairableMemoryFlag_v1")


@pytest.mark.parametrize(
    ("field", "value", "label", "found"),
    [
        ("sram_threshold_exceeded", 1, "gpus-ecc", "more SRAM errors than NVIDIA's threshold"),
        ("repairs", (1, 0), "gpus-remapped_rows", "a pending channel repair"),
        ("repairs", (0, 1), "gpus-remapped_rows", "a pending TPC repair"),
        ("unrepairable_memory", 1, "gpus-remapped_rows", "unrepairable memory"),
    ],
)
def test_a_flag_that_is_set_rejects_and_names_its_gpu(h100, survey, field, value, label, found):
    machine = scenarios.hgx_h100()
    setattr(machine.gpus[2], field, value)
    node = survey(machine)
    [missed] = [result for result in node.results(USUAL).values() if not result.met]
    assert (missed.check.label, missed.outcome, missed.gpu) == (f"{label}-n1", "fail", 2)
    assert missed.statement.startswith(f"GPU 2 (0000:75:00.0) has {found};")
    assert node.judge(STRICT).outcome == "fail"
    assert h100.ending_as(node).judgement(USUAL).verdict == h100.ending_as(node).judgement(STRICT).verdict == "reject"


def test_a_driver_without_the_flags_is_accepted_with_a_note_unless_the_file_asks_for_them(h100, survey):
    machine = scenarios.hgx_h100()
    machine.absent_symbols = {f"nvmlDeviceGet{call}" for call in NEWER_CALLS}
    node = survey(machine)
    ecc, rows = node.results(USUAL).values()
    assert (node.judgement(USUAL).verdict, node.judge(STRICT).outcome) == ("accept", "error")
    assert ecc.statement.endswith("does not show whether the GPUs have more SRAM errors than NVIDIA's threshold")
    assert "does not show whether the GPUs have a pending channel repair or a pending TPC repair" in rows.statement
    assert h100.judge(STRICT).outcome == "pass"
    assert not any("does not show" in result.statement for result in h100.results(USUAL).values())


def test_a_gpu_that_withholds_the_flag_is_named_and_hides_no_other(survey):
    machine = scenarios.hgx_h100()
    machine.gpus[1].failures["SramEccErrorStatus"] = pynvml.NVML_ERROR_NO_PERMISSION
    assert "whether any of GPU 1 has more SRAM errors" in survey(machine).judge("gpus: {ecc: true}").statement
    machine.gpus[4].sram_threshold_exceeded = 1
    assert survey(machine).judge(STRICT).gpu == 4


def test_the_structures_are_laid_out_as_in_pynvml():
    for ours, theirs in [
        (gpu_health._SramStatus, pynvml.c_nvmlEccSramErrorStatus_v1_t),
        (gpu_health._RepairStatus, pynvml.c_nvmlRepairStatus_t),
        (gpu_health._UnrepairableMemory, pynvml.c_nvmlUnrepairableMemory_v1_t),
    ]:
        assert (gpu_health._version_1(ours).version, ctypes.sizeof(ours)) == (theirs().version, ctypes.sizeof(theirs))
        assert getattr(ours, ours._fields_[-1][0]).offset == getattr(theirs, theirs._fields_[-1][0]).offset


@pytest.mark.process
def test_a_pynvml_that_is_older_than_the_driver_hides_no_fault(tmp_path):
    machine = scenarios.gb200()
    machine.gpus[0].fabric, machine.gpus[0].repairs = Fabric(health=1), (0, 1)
    script = f"""
import json, pynvml
for call in {("GpuFabricInfoV", *NEWER_CALLS)}:
    delattr(pynvml, "nvmlDeviceGet" + call)
from pytest_fabric.node.inventory import survey
print(json.dumps(survey()["gpus"][0]))
"""
    environment = clean_environment(machine.install(tmp_path))
    gpu = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=DEADLINE))
    assert (gpu["fabric"]["degraded"], gpu["tpc_repair_pending"]) == (True, True)


@pytest.mark.parametrize(
    ("capture", "profile", "tag", "missed"),
    [
        ("h100x8", "hgx-h100", "sram_threshold_exceeded", "ecc"),
        ("h100x8", "hgx-h100", "channel_repair_pending", "remapped_rows"),
        ("h100x8", "hgx-h100", "tpc_repair_pending", "remapped_rows"),
        ("gb200x4", "gb200-nvl72", "unrepairable_memory", "remapped_rows"),
    ],
)
def test_a_flag_in_a_real_dump_rejects_under_its_profile(captures, tmp_path, capture, profile, tag, missed):
    healthy = (captures / f"nvidia-smi-xml/{capture}.xml").read_text()
    (tmp_path / "limits.yaml").write_text(f"extends: {profile}")

    def failed(name, text):
        (tmp_path / f"{name}.xml").write_text(text)
        assert main(["import", str(tmp_path / f"{name}.xml"), "--node=n1", f"--out={tmp_path / name}"]) == 0
        results = judge_folder(tmp_path / name, tmp_path / "limits.yaml").judgement.results
        return [(each.check.statistic, each.check.required) for each in results if each.outcome == "fail"]

    assert failed("healthy", healthy) == []
    assert failed("flagged", healthy.replace(f"<{tag}>No<", f"<{tag}>Yes<", 1)) == [(missed, True)]
