"""Options that contradict each other, or that leave nothing to measure, never end in a green run."""

import shutil

import pytest

from tests.support.simulator.model import Model
from tests.support.simulator.simulation import measure

LIMITS = "bandwidth: {it: {between: nodes, floor: 1 Gb/s}}\n"
ENV = "env: {MICRO_BATCH: '1'}\n"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """An accepted run on n1 and n2."""
    folder = tmp_path_factory.mktemp("recorded")
    measure(Model([2]), LIMITS, folder)
    return folder


def listed_nodes(run):
    return [line.rpartition("-")[2][:-1] for line in run.output.splitlines() if "test_node_works" in line]


@pytest.fixture
def collect(project, in_process):
    project.write("fabric.yaml", LIMITS)
    return lambda *arguments: in_process("--fabric", "--collect-only", "-q", "--fabric-exec=env {host}", *arguments)


def test_host_lists_add_up(project, collect):
    project.write("more", "gpu9\n")
    run = collect("--fabric-hosts=gpu1", "--fabric-hosts", "gpu[2-3]", "--fabric-hosts=@more", "--fabric-hosts=gpu1")
    assert listed_nodes(run) == ["gpu1", "gpu2", "gpu3", "gpu9"]


def test_the_command_line_overrides_addopts(project, collect):
    project.write("pytest.ini", "[pytest]\naddopts = --fabric-hosts=a --fabric-hosts b --fabric-python=/old")
    assert listed_nodes(collect()) == ["a", "b"]
    assert listed_nodes(collect("--fabric-hosts=c", "--fabric-python=/new")) == ["c"]


@pytest.mark.parametrize("name", ["thresholds", "out", "evidence", "python", "switches", "connect-timeout"])
def test_two_values_of_an_option_that_takes_one_are_refused(collect, name):
    run = collect("--fabric-hosts=a", f"--fabric-{name}=strict", f"--fabric-{name}=loose")
    assert run.status == 4
    assert f"--fabric-{name} is given more than once, as strict and loose" in run.output


def test_local_overrides_the_ini_file_but_contradicts_an_option(project, in_process, monkeypatch):
    project.write("fabric.yaml", LIMITS)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "0")
    assert "one of several" in in_process("--fabric", "--collect-only").output
    project.write("pytest.ini", "[pytest]\nfabric_hosts = a,b")
    assert len(listed_nodes(in_process("--fabric", "--collect-only", "-q", "--fabric-local"))) == 1
    assert "cannot go with --fabric-hosts" in in_process("--fabric", "--fabric-local", "--fabric-hosts=a").output


@pytest.mark.parametrize(
    ("ini", "arguments", "status"),
    [
        ("fabric_evidence = old", ["--fabric-hosts=n1,n2"], 4),
        ("fabric_evidence = old", ["--fabric-local"], 4),
        ("addopts = --fabric-evidence=old", ["--fabric-python=python3"], 4),
        ("fabric_evidence = old\nfabric_hosts = n3", [], 4),
        ("", ["--fabric-evidence=old", "--fabric-hosts=n1,n3"], 4),
        ("", ["--fabric-evidence=old", "--fabric-hosts=n[1-2]"], 0),
        ("fabric_hosts = n3", ["--fabric-evidence=old"], 0),
        ("fabric_evidence = old", [], 0),
    ],
)
def test_an_old_verdict_is_not_given_where_a_measurement_was_asked_for(
    project, in_process, recorded, ini, arguments, status
):
    shutil.copytree(recorded, project.path / "old")
    project.write("pytest.ini", f"[pytest]\n{ini}")
    run = in_process("--fabric", *arguments)
    assert (run.status, "measures nothing" in run.output) == (status, status == 4), run.output


def test_a_run_that_selects_no_check_does_not_succeed(project, in_process, recorded):
    project.write("pytest.ini", "[pytest]\naddopts = unit")
    project.write("unit/test_unit.py", "def test_it(): assert 1 + 1 == 2")
    run = in_process("--fabric", f"--fabric-evidence={recorded}")
    assert (run.status, run.verdict) == (5, "inconclusive")
    assert "No check was selected" in run.last_line


def test_evidence_taken_with_a_variable_does_not_stand_for_thresholds_without_it(project, in_process, recorded):
    evidence = shutil.copytree(recorded, project.path / "old") / "evidence.jsonl"
    evidence.write_text(evidence.read_text().replace('"env":{}', '"env":{"MICRO_BATCH":"1"}', 1))
    arguments = ("--fabric", "--fabric-evidence=old", "--fabric-thresholds=limits.yaml")
    project.write("limits.yaml", LIMITS + ENV)
    assert in_process(*arguments).verdict == "accept"
    project.write("limits.yaml", LIMITS)
    run = in_process(*arguments)
    assert (run.verdict, run.outcomes["it-quiet"]) == ("inconclusive", "error")
    assert "taken with MICRO_BATCH=1" in run.checks["it-quiet"]["message"]


def test_a_junit_file_that_cannot_be_written_still_leaves_a_verdict(in_process, recorded):
    run = in_process("--fabric", f"--fabric-evidence={recorded}", "--junitxml=/dev/full")
    assert (run.status, run.verdict) == (2, "accept")
    assert "No space left on device" in run.output
    assert run.last_line.startswith("Verdict: ACCEPT")


def test_a_pre_flight_adds_a_scan_and_an_all_reduce_and_leaves_out_the_rest(project, collect):
    project.write("fabric.yaml", "bandwidth: {copies: {between: peers, floor: 1 GB/s}}")
    listed = collect("--fabric-quick", "--fabric-hosts=a,b").output
    assert "test_spread[fabric_quick-spread-quiet]" in listed
    assert "test_ceiling[fabric_quick-all_reduce-1MiB-mean-quiet]" in listed
    assert "copies" not in listed
