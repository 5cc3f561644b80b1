"""Two live runs on a real terminal: one with a team's own checks, and one that is interrupted."""

import ast
import re
import statistics

import pytest

from pytest_fabric.run.stored import judge_folder
from tests.plugin.terminal import on_terminal
from tests.support.faults import planted
from tests.support.running import NODE, ROOT, Project

THRESHOLDS = """
    device: cpu
    bandwidth:
      slow: {between: peers, size: 64 KiB, floor: 1 kB/s, min_duration: 0.8 s}
"""
WRONG_BROADCAST = """
    broadcast = dist.broadcast
    def spoiling(tensor, *arguments, **options):
        broadcast(tensor, *arguments, **options)
        if dist.get_rank() == 1 and tensor.numel() == 256:
            tensor[-1] += 1
    dist.broadcast = spoiling
"""
MORE_CHECKS = """
    import pytest

    def test_shared(fabric):
        figure = fabric.bandwidth(between="peers", size="64 KiB", node=fabric.nodes[0])
        open("figure", "w").write(repr((figure.value, figure.unit, figure.seconds)))

    @pytest.mark.fabric(required=False)
    def test_wrong_data(fabric):
        try:
            figure = fabric.collective(op="broadcast", size="1 KiB")
        except BaseException:
            return
        open("leaked", "w").write(repr(figure))

    def test_unmeasurable(fabric):
        figure = fabric.bandwidth(between="nodes")
        open("leaked", "w").write(repr(figure))

    def test_late(request):
        assert request.getfixturevalue("fabric").nodes

    @pytest.mark.fabric
    def test_left_out(): ...
"""


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("own"))
    project.write("fabric.yaml", THRESHOLDS)
    project.write("pytest.ini", "[pytest]\naddopts = --strict-markers\nfabric_own_tests = fabric_checks.py more.py")
    project.write("more.py", MORE_CHECKS)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/guide/own-checks.md").read_text(), re.DOTALL)[1]
    project.write("fabric_checks.py", example)
    return on_terminal(project, "-k", "not left_out", env=planted(project, WRONG_BROADCAST))


def own_results(run):
    return {check["name"]: check for check in run.summary["checks"] if check["family"] == "own"}


def test_the_manuals_example_runs_with_the_suites_and_its_measurements_are_evidence(live):
    results = own_results(live)
    kernel = results["test_all_nodes_run_one_kernel"]
    assert (kernel["outcome"], kernel["clause"]) == ("pass", "C.4")
    assert results["test_large_messages_are_faster_than_small"]["outcome"] == "pass"
    steady = results["test_host_copies_are_steady"]
    assert (steady["outcome"] in ("pass", "fail"), steady["required"]) == (True, False)
    measured = [record["measurement"] for record in live.records("measurement")]
    assert [(each.get("op") or each["between"], each["size"] // 1024) for each in measured] == [
        ("peers", 64),
        ("all_reduce", 1),
        ("all_reduce", 1024),
        ("host", 4096),
        ("broadcast", 1),
    ]


def test_the_fixture_gives_the_figure_that_the_suite_was_judged_on(live):
    value, unit, seconds = ast.literal_eval((live.folder.parent / "figure").read_text())
    [suite] = [check for check in live.summary["checks"] if check["name"] == "slow"]
    assert (value, unit, len(seconds)) == (suite["value"], "B/s", suite["samples"])
    assert value == pytest.approx(statistics.median(65536 / each for each in seconds))


def test_wrong_data_rejects_even_if_caught_and_not_required_and_no_number_gets_out(live):
    results = own_results(live)
    assert (live.status, live.verdict) == (1, "reject")
    assert [name for name, each in results.items() if each["outcome"] == "fail" and each["required"]] == [
        "test_wrong_data"
    ]
    assert f"on {NODE}, " in results["test_wrong_data"]["message"]
    assert "wrong data in 1 of 256" in results["test_wrong_data"]["message"]
    assert results["test_unmeasurable"]["outcome"] == "error"
    assert "at least two nodes" in results["test_unmeasurable"]["message"]
    assert not (live.folder.parent / "leaked").exists()


def test_the_evidence_alone_gives_the_same_results(live, in_process):
    assert own_results(live)["test_late"]["outcome"] == "pass"
    assert live.summary["not_selected"] == ["more.py::test_left_out"]
    assert judge_folder(live.folder).judgement.verdict == "reject"
    replay = in_process("--fabric", f"--fabric-evidence={live.folder}")
    assert replay.status == 1
    for key in ("verdict", "checks", "not_selected"):
        assert replay.summary[key] == live.summary[key]


def test_a_replay_that_passes_erases_no_recorded_failure_and_keeps_out_what_was_left_out(live, project, in_process):
    tests = "def test_wrong_data(): ...\ndef test_left_out(): assert 0"
    project.write("more.py", f"import pytest\npytestmark = pytest.mark.fabric\n{tests}")
    replay = in_process("--fabric", f"--fabric-evidence={live.folder}", "suites", "more.py")
    assert "3 passed, 1 deselected" in replay.output
    assert (replay.status, replay.summary["checks"]) == (1, live.summary["checks"])


def test_progress_shows_under_capture_and_leaves_only_pytests_own_lines(live):
    for shown in (r"round 1 of 2; about \d+ s left", "round 2 of 2"):
        assert any(re.search(f"bandwidth slow-quiet, {shown}", line) for line in live.seen), live.seen
    assert not re.search(
        "round [12]|left$|estimate$|workers|preparing", live.output.partition("FAILURES")[0], re.MULTILINE
    )
    assert re.search(r"^fabric: estimated \d+ s for a healthy run$", live.output, re.MULTILINE)
    lines = r"\nsuites/test_topology.py \. +\[ \d+%\]\nsuites/test_bandwidth.py \. +\[ \d+%\]\nfabric_checks.py \.\."
    assert re.search(lines, live.output), live.output


@pytest.mark.slow
def test_ctrl_c_in_a_soak_under_v_and_s_leaves_a_clean_screen_and_a_verdict(project):
    project.write("fabric.yaml", "device: cpu\nbandwidth: {long: {between: host, floor: 1 B/s, soak: 10 min}}")
    project.write("mine.py", "def test_never_reached(fabric): ...")
    run = on_terminal(project, "-v", "-s", "suites", "mine.py", interrupt_at="soaked 0%; about 10 min left")
    assert (run.status, run.verdict) == (2, "inconclusive")
    assert "the longest part is bandwidth long-quiet, 10 min" in run.output
    assert f"\nsuites/test_topology.py::test_node_works[nodes-{NODE}] PASSED\n" in run.output
    assert "soaked 0%;" not in run.output
    assert "not run: the run was stopped (SIGINT)" in own_results(run)["test_never_reached"]["message"]
