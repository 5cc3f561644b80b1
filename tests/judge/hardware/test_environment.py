"""What is the tenant's own to fix."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence import records
from tests.support.hardware import scenarios
from tests.support.hardware.surveying import NODE, judge_nodes
from tests.support.running import DEADLINE

LIMITS = "gpus: {count: 8}"
SMALL = 64 * 2**20


def changed(node, **fields):
    return replace(node, inventory=node.inventory.model_copy(update={"memlock": None, "shm": 2**30} | fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"memlock": SMALL}, "locked memory is limited to 64 MiB"),
        ({"shm": SMALL}, "/dev/shm holds only 64 MiB"),
        ({"variables": {"CUDA_LAUNCH_BLOCKING": "1"}}, "CUDA_LAUNCH_BLOCKING=1 makes"),
        ({"variables": {"TORCH_NCCL_BLOCKING_WAIT": "1"}}, "TORCH_NCCL_BLOCKING_WAIT=1 makes"),
    ],
    ids=["memlock", "shm", "launch", "wait"],
)
def test_a_hazard_is_one_finding_that_changes_no_outcome_and_blames_no_node(h100, fields, message):
    judgement = judge_nodes(LIMITS, changed(h100), changed(h100, **fields), changed(h100, **fields))
    [finding] = judgement.findings
    assert (judgement.verdict, finding.kind, finding.nodes) == ("accept", "environment", ["n2", "n3"])
    assert finding.message.startswith(f"On 2 nodes, such as n2, {message}")


def test_other_processes_on_a_gpu_are_told(survey):
    machine = scenarios.hgx_h100()
    machine.gpus[5].processes = 2
    [finding] = changed(survey(machine)).judgement(LIMITS).findings
    assert (finding.kind, finding.is_bad_node) == ("environment", False)
    assert finding.message.startswith("On n1 other processes were on GPU 5 at the start")


@pytest.mark.parametrize(
    ("how", "queues", "is_told"),
    [
        ({"at_once": True}, "1", True),
        ({"direction": "both"}, "1", True),
        ({}, "1", False),
        ({"at_once": True}, "8", False),
    ],
)
def test_one_work_queue_is_told_where_copies_run_together(h100, how, queues, is_told):
    copies = Measurement(probe="copy", scope="node", under="quiet", between="peers", size=4096, **how)
    trial_start = records.TrialStart(id=0, measurement=copies, nodes=(NODE,), ranks=8, wave=0)
    node = replace(changed(h100, variables={"CUDA_DEVICE_MAX_CONNECTIONS": queues}), others=(trial_start,))
    assert ["one work queue" in finding.message for finding in node.judgement(LIMITS).findings] == (
        [True] if is_told else []
    )


def test_what_does_no_harm_is_not_told(h100):
    assert changed(h100, memlock=SMALL, variables={"CUDA_LAUNCH_BLOCKING": "0"}).judgement(LIMITS).findings == []
    for without_rdma in ({"ports": []}, {"variables": {"NCCL_IB_DISABLE": "1"}}):
        assert judge_nodes(LIMITS, *[changed(h100, memlock=SMALL, **without_rdma)] * 2).findings == []


@pytest.mark.process
def test_the_limits_are_those_of_the_process():
    script = """
import json, resource, shutil
from pathlib import Path
from pytest_fabric.node.inventory import host

resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
may_lock = bool(int(status["CapEff"], 16) & 0x4000) and "4294967295" in Path("/proc/self/uid_map").read_text()
expected = [None if may_lock else 4096, shutil.disk_usage("/dev/shm").total or None]
print(json.dumps([[host.memlock(), host.shm()], expected]))
"""
    found, expected = json.loads(subprocess.check_output([sys.executable, "-c", script], timeout=DEADLINE))
    assert found == expected
