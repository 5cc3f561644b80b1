"""What the survey records of the CPUs and devices that the job was given."""

import json
import os
import subprocess
import sys

import pytest

from pytest_fabric.node.inventory.cgroups import cpu_quota
from tests.support.hardware import scenarios
from tests.support.hardware.sysfs import write_files
from tests.support.running import DEADLINE, clean_environment


@pytest.mark.process
def test_the_cpus_are_those_of_the_process_and_of_the_real_machine(tmp_path):
    cpu = max(os.sched_getaffinity(0))
    script = f"""
import json, os
from pytest_fabric.node.inventory import survey

os.sched_setaffinity(0, [{cpu}])
print(json.dumps(survey()))
"""
    environment = clean_environment(scenarios.no_gpu().install(tmp_path))
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=DEADLINE))
    assert (found["cpus_allowed"], found["cpu_count"], found["cpu_quota"]) == ([cpu], os.cpu_count(), cpu_quota())


def version_1(microseconds):
    return {"cpu.cfs_quota_us": microseconds, "cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "root", "files", "quota"),
    [
        ("0::/", "/", {".": {"cpu.max": "250000 100000"}}, 2.5),
        ("0::/job/step", "/", {"job": {"cpu.max": "50000 50000"}, "job/step": {"cpu.max": "400000 100000"}}, 1),
        ("0::/job", "/", {"job": {"cpu.max": "max 100000"}, "other": {"cpu.max": "1000 100000"}}, None),
        ("0::/../elsewhere", "/", {".": {"cpu.max": "100000 100000"}}, None),
        ("4:cpu,cpuacct:/job/step\n3:cpuset:/", "/", {"job": version_1(300000), "job/step": version_1(-1)}, 3),
        ("4:cpu,cpuacct:/docker/abc", "/docker/abc", {".": version_1(50000)}, 0.5),
        ("4:cpu,cpuacct:/\n3:cpuset:/job", "/", {".": version_1(-1), "job": version_1(50000)}, None),
    ],
    ids=["v2", "v2 ancestor", "v2 no limit", "v2 outside", "v1 ancestor", "v1 container", "v1 no limit"],
)
def test_the_quota_is_the_tightest_among_the_cgroup_and_its_ancestors(tmp_path, membership, root, files, quota):
    kind = "cgroup2" if membership.startswith("0::") else "cgroup"
    mounts = f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 {root} {tmp_path}/cgroup rw shared:4 - {kind} cgroup rw"
    write_files(tmp_path / "process", {"cgroup": membership, "mountinfo": mounts})
    for folder, contents in files.items():
        write_files(tmp_path / "cgroup" / folder, contents)
    assert cpu_quota(tmp_path / "process") == quota


def test_a_process_without_cgroups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None


def test_a_port_can_be_opened_only_where_the_job_has_its_uverbs_file(survey):
    machine = scenarios.pcie_only()
    machine.nics[2].is_given = False
    assert [port.can_open for port in survey(machine).inventory.ports] == [True, True, False, True]


def test_the_compute_capability_is_recorded(h100, dgx1, gb200):
    assert [node.inventory.gpus[0].compute_capability for node in (h100, dgx1, gb200)] == ["9.0", "7.0", "10.0"]
