import re

import pytest

from pytest_fabric.cluster.launchers import Site, SiteOptions
from pytest_fabric.cluster.launchers.slurm import SlurmLauncher
from pytest_fabric.cluster.launchers.switches import discover_switches, read_switches
from pytest_fabric.errors import InputError

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]"}
SITE = Site(SlurmLauncher(["n1", "n2"], SiteOptions(), JOB, []))


@pytest.fixture
def read(tmp_path):
    def read(text, nodes=("n1", "n2")):
        (tmp_path / "topology.conf").write_text(text)
        return read_switches(tmp_path / "topology.conf", list(nodes))

    return read


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("azure-tree", {"hpcbench-hpc-1": ("sw05", "sw01"), "hpcbench-hpc-48": ("sw05", "sw04")}),
        ("tara-tree-ranges", {"tara-c-005": ("s4", "s1"), "tara-dgx1-002": ("s4", "s3")}),
        ("azure-nvl-blocks", {"ccw-1-3-gpu-21": ("block1",), "ccw-1-3-gpu-7": ("block2",)}),
        ("topograph-tree-SIMULATED", {"srv2103": ("switch.3.1", "switch.2.2", "switch.1.3")}),
    ],
)
def test_captured_files(captures, name, expected):
    assert read_switches(captures / f"slurm/{name}.conf", [*expected, "unlisted"]) == expected


def test_a_map_of_guids_names_none_of_the_nodes(captures):
    with pytest.raises(InputError, match=r"names none of this run's nodes, such as `n1`\. It has names such as `0x"):
        read_switches(captures / "slurm/azure-sharp-guids.conf", ["n1", "n2"])


def test_a_map_that_lists_each_link_from_both_ends_is_no_tree(captures):
    with pytest.raises(InputError, match=r"guids\.conf:\d+: the switches form a cycle"):
        read_switches(captures / "slurm/azure-sharp-guids.conf", ["0x155dfffd33ff7d"])


def test_slurms_syntax(read):
    text = 'switchname=a NODES="n1" LinkSpeed=4 # x\r\nSwitchName=b \\\n  Nodes=n0,\\\n  n2\nSwitchName=c Nodes=\n'
    assert read(text + "SwitchName=top Switches=a,b,c") == {"n1": ("top", "a"), "n2": ("top", "b")}


def test_of_several_leaves_or_spines_the_first_counts(read):
    text = """
        SwitchName=rail0 Nodes=n1
        SwitchName=rail1 Nodes=n[1-2]
        SwitchName=spine0 Switches=rail[0-1]
        SwitchName=spine1 Switches=rail[0-1]
    """
    assert read(text) == {"n1": ("spine0", "rail0"), "n2": ("spine0", "rail1")}


def test_a_full_host_name_matches_its_short_one(read):
    assert read("SwitchName=a Nodes=n1,10", ["n1.example.org", "10.0.0.1"]) == {"n1.example.org": ("a",)}


@pytest.mark.parametrize(
    ("second_line", "problem"),
    [
        ("SwitchName=b Switches=c\nSwitchName=c Switches=a,b", "the switches form a cycle"),
        ("SwitchName=b Switches=b", "the switches form a cycle: `b > b`"),
        ("SwitchName=b Switches=a,z", "the switch `z` is not defined"),
        ("SwitchName=a Nodes=n2", "`a` was already defined on line 1"),
        ("SwitchName=b Node=n2", "`b` has neither Nodes nor Switches"),
        ("SwitchName=b Nodes=n2 Switches=a", "`b` has both"),
        ("SwitchName=b Nodes=n2 Nodes=n3", "Nodes is given twice"),
        ("SwitchName=b Nodes=n[2", "the brackets"),
        ("SwitchName=b Nodes=n[1-99999999999]", "limit of 1,000,000"),
        ("NodeName=n2", "no SwitchName or BlockName"),
        ("- topology: tree", "expected KEY=VALUE"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, second_line, problem):
    with pytest.raises(InputError, match=rf"topology\.conf:[23]: .*{re.escape(problem)}"):
        read(f"SwitchName=a Nodes=n1\n{second_line}")


@pytest.mark.parametrize(
    ("script", "variables", "expected"),
    [
        ("echo BlockName=b BlockIndex=0 Nodes=n1 BlockSize=18", JOB, {"n1": ("b",)}),
        ("echo SwitchName=a Nodes=n1", {}, {}),
        ("echo SwitchName=a Nodes=n1; exit 1", JOB, {}),
        ("echo No topology information available", JOB, {}),
        ("true", JOB, {}),
    ],
)
def test_discovery_gives_a_map_only_where_slurm_has_one(programs, script, variables, expected):
    programs.add("scontrol", script)
    assert discover_switches(SITE, programs.environment(**variables)) == expected


@pytest.mark.parametrize("empty", ["SwitchName=c", "SwitchName=c LinkSpeed=4", "SwitchName=c Nodes=  LinkSpeed = 4"])
def test_a_switch_may_have_no_members(read, empty):
    assert read(f"SwitchName=a Nodes=n1\n{empty}\nSwitchName=top Switches=a,c") == {"n1": ("top", "a")}


def test_spaces_may_stand_around_the_equals_sign(read):
    text = 'SwitchName = a Nodes =n1\nSwitchName= b Nodes\t=\t"n2" LinkSpeed = 4\nSwitchName=top Switches  =  a,b'
    assert read(text) == {"n1": ("top", "a"), "n2": ("top", "b")}


SEVERAL_TOPOLOGIES = """
    case "$*" in
    *"show partition gpu") printf 'PartitionName=gpu\\n   OverSubscribe=NO\\n   Topology=racks\\n   State=UP\\n';;
    *"show partition cpu") printf 'PartitionName=cpu\\n   OverSubscribe=NO\\n   State=UP\\n';;
    "show topology racks") echo BlockName=rack BlockIndex=0 Nodes=n[1-2] BlockSize=18;;
    "show topology") echo SwitchName=usual Level=0 LinkSpeed=1 Nodes=n[1-2];;
    *) exit 1;;
    esac
"""


@pytest.mark.parametrize(("partition", "leaf"), [("gpu", "rack"), ("cpu", "usual"), ("private", "usual")])
def test_discovery_asks_for_the_topology_of_the_jobs_partition(programs, partition, leaf):
    programs.add("scontrol", SEVERAL_TOPOLOGIES)
    environment = programs.environment(**JOB, SLURM_JOB_PARTITION=partition)
    assert discover_switches(SITE, environment) == {"n1": (leaf,), "n2": (leaf,)}


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo 'error: No topology information available' >&2", "listed nothing: error: No topology information"),
        ("echo 'Unable to contact slurm controller' >&2; exit 1", "ended with status 1: Unable to contact"),
        ("exec sleep 30", "`scontrol show topology` did not answer within 2 s"),
        ("echo RingName=r Nodes=n1", "topology:1: the line has no SwitchName or BlockName"),
        ("echo SwitchName=a Nodes=other", "names none of this run's nodes, such as `n1`"),
    ],
)
def test_discovery_says_why_slurms_answer_cannot_be_used(programs, monkeypatch, script, reason):
    monkeypatch.setattr("pytest_fabric.cluster.launchers.slurm.SCONTROL_SECONDS", 2)
    programs.add("scontrol", script)
    problems = []
    assert discover_switches(SITE, programs.environment(**JOB), problems.append) == {}
    [problem] = problems
    assert reason in problem
