"""Nodes that die, freeze, are cut off, or never answer."""

import pytest

from tests.lab.cluster import Lab
from tests.lab.scenarios import RAILS, assert_rejected, causes
from tests.support.processes import assert_all_end, wait_for_samples
from tests.support.running import finish

BRIEF = RAILS.replace("20 s", "5 s")


def assert_only_lost(run, node):
    assert_rejected(run, [("unmeasured", node)], {f"nodes-{node}": "fail", f"rails-quiet-{node}": "error"})
    assert (run.folder / "bad_nodes.txt").read_text() == f"{node}\n"
    assert 0.5 <= run.checks["rails-quiet"]["coverage"] < 1


@pytest.mark.parametrize("fate", ["kill", "suspend"])
def test_a_node_killed_or_frozen_in_mid_run(project, fate):
    with Lab([2, 2]) as lab:
        process, folder = project.start_fabric(*lab.exec_options(), thresholds=BRIEF)
        started = wait_for_samples(process, folder)
        for each in reversed(lab.processes("n2")):
            getattr(each, fate)()
        run = finish(process, folder)
        assert_all_end(started)
    assert_only_lost(run, "n2")
    assert len(run.records("aborted")) == 1


def test_a_pair_cut_off_by_nftables(project):
    cluster_wide = "collectives: {sum: {op: all_reduce, size: 8 B, ceiling: {p50: 1 s}}}"
    with Lab([2, 2]) as lab:
        lab.cut_pair("n1", "n4")
        run = project.fabric(*lab.exec_options(), thresholds=RAILS + cluster_wide)
    expected = {"connectivity": "fail", "rails-quiet": "error", "sum-all_reduce-8B-p50-quiet": "error"}
    assert_rejected(run, [("unmeasured", "n1", "n4")], expected)
    assert run.records("aborted") == []


def test_a_node_cut_off_from_all_others(project):
    with Lab([2, 2]) as lab:
        lab.isolate("n1")
        assert_only_lost(project.fabric(*lab.exec_options(), thresholds=RAILS), "n1")


def test_a_host_that_never_answers(project):
    with Lab([2, 2]) as lab, lab.ssh() as access:
        lab.isolate("n4")
        options = [*access.options, "--fabric-connect-timeout=5s"]
        run = project.fabric(*options, thresholds=RAILS, prefix=access.prefix, env=access.env)
    assert_only_lost(run, "n4")


def test_two_names_for_one_machine_are_not_two_nodes(project):
    run = project.fabric("--fabric-hosts=a,b", "--fabric-exec=env NAME={host}", "-k", "nodes", thresholds=RAILS)
    assert run.verdict == "reject"
    assert "it is the same machine as a" in run.checks["nodes-b"]["message"]
    assert causes(run) == [("environment", "b")]


def test_a_killed_controller_leaves_no_process_and_a_scan_that_replays(project):
    with Lab([2]) as lab:
        process, folder = project.start_fabric(*lab.exec_options(), thresholds=RAILS.replace("128 KiB", "4 MiB"))
        wait_for_samples(process, folder)
        process.kill()
        finish(process, folder)
        assert_all_end([each for node in lab.nodes for each in lab.processes(node)])
    replay = project.fabric(f"--fabric-evidence={folder}")
    assert (replay.verdict, replay.outcomes["connectivity"]) == ("inconclusive", "pass")
    assert replay.summary["findings"] == []
