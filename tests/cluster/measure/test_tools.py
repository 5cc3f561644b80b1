"""Stock tools as the probe. Programs that print real and made-up logs stand in for them."""

import shlex
import sys

import pytest

from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.tools import tool_arguments
from pytest_fabric.cli import main
from tests.importers import logs
from tests.support.running import Project


@pytest.fixture(scope="module")
def run(captures, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("tools"))
    project.write("wrong.log", logs.nccl_log(["n"], "all_reduce", {2**33: 100}, ranks=8, wrong=7))
    project.write("elsewhere.log", logs.nccl_log(["elsewhere"], "all_reduce", {2**33: 100}, ranks=8))
    project.write("few.log", logs.nccl_log(["localhost"], "all_reduce", {2**33: 100}, ranks=4))
    real, copies = captures / "nccl-tests/old-allreduce-a100x8.log", captures / "nvbandwidth/h800x8-v0.2-one-test.txt"
    tools = {
        "filled": f"{shlex.join([sys.executable, logs.__file__])} {{slots}} {{op}} {{size}}",
        "wrong": "sh -c 'cat wrong.log; exit 1'",
        "elsewhere": "cat elsewhere.log",
        "few": "cat few.log",
        "other": f"cat {captures}/nccl-tests/old-allgather-a100x8.log",
        "crash": f"sh -c 'cat {real}; exit 3'",
        "cut": f"head -n 30 {real}",
        "absent": "no_such_perf",
        "chatter": "echo hello",
    }
    floor = "op: all_reduce, size: 8 GiB, floor: {busbw: 60 GB/s}"
    means = "op: all_reduce, size: 8 GiB, ceiling: {mean: 63.9 ms, p95: 1 s}"
    entries = [f'{name}: {{{floor}, tool: "{tool}"}}' for name, tool in tools.items()]
    entries += [
        f"hang: {{{floor}, timeout: 0.3 s, tool: sleep 100}}",
        f"real: {{op: all_reduce, size: [8 GiB, 12 GiB], floor: {{busbw: 235 GB/s}}, tool: cat {real}}}",
        f"tail: {{{means}, columns: in-place, tool: cat {real}}}",
        "after: {op: all_reduce, size: 8 B, ceiling: {mean: 10 s}, min_samples: 1}",
    ]
    return project.fabric(
        thresholds=f"""
        device: cpu
        ranks_per_node: 8
        bandwidth:
          peers: {{between: peers, floor: 172 GB/s, tool: cat {copies}}}
          host: {{between: host, floor: 1 GB/s, tool: cat {copies}}}
        collectives: {{{", ".join(entries)}}}
        """
    )


@pytest.mark.process
@pytest.mark.parametrize(
    ("label", "outcome", "message"),
    [
        ("real-all_reduce-8GiB-busbw", "pass", "is 235.3 GB/s; required at least 235 GB/s (the single figure from the"),
        ("filled-all_reduce-8GiB-busbw", "pass", "is 70 GB/s"),
        ("tail-all_reduce-8GiB-mean", "fail", "is 63.96 ms"),
        ("tail-all_reduce-8GiB-p95", "inconclusive", "a mean cannot prove p95"),
        ("peers", "fail", "is 171.9 GB/s"),
        ("wrong-all_reduce-8GiB-busbw", "fail", "#wrong is 7"),
        ("real-all_reduce-12GiB-busbw", "error", "no figure for 12 GiB all_reduce"),
        ("host", "error", "no figure for host>0"),
        ("few-all_reduce-8GiB-busbw", "error", "it is from 4 ranks"),
        ("elsewhere-all_reduce-8GiB-busbw", "error", "on each of elsewhere"),
        ("other-all_reduce-8GiB-busbw", "error", "not those of all_reduce"),
        ("crash-all_reduce-8GiB-busbw", "error", "exited with status 3"),
        ("cut-all_reduce-8GiB-busbw", "error", "is cut off"),
        ("absent-all_reduce-8GiB-busbw", "error", "no_such_perf: not found"),
        ("chatter-all_reduce-8GiB-busbw", "error", "| hello"),
        ("hang-all_reduce-8GiB-busbw", "error", "did not end within 0.3 s"),
        ("after-all_reduce-8B-mean", "pass", "no confidence bound"),
    ],
)
def test_a_tools_output_counts_only_for_the_measurement_that_it_is_about(run, label, outcome, message):
    check = run.checks[f"{label}-quiet"]
    assert check["outcome"] == outcome, check["message"]
    assert message in check["message"]


def test_a_hosts_name_stays_one_argument():
    tool = "run -H {slots} '{op}_perf ${size}' -b {size}"
    measurement = Measurement(probe="collective", scope="pairs", under="quiet", op="all_to_all", size=64, tool=tool)
    arguments = tool_arguments(measurement, ["a; rm x", "{op}"], 8)
    assert arguments == ["run", "-H", "a; rm x:8,{op}:8", "alltoall_perf ${size}", "-b", "64"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("bandwidth: {b: {between: nodes, floor: 1 GB/s, tool: x}}", "use it on a sendrecv collective"),
        ("bandwidth: {b: {between: host, floor: 1 GB/s, size: 4 MiB, tool: x}}", "`-b {size_mib}`"),
        ("bandwidth: {b: {between: host, floor: 1 GB/s, tool: x, soak: 1 h}}", "needs the built-in probe"),
        ("bandwidth: {b: {between: host, floor: 1 GB/s, tool: 'x {host}'}}", "Did you mean `hosts`?"),
        ("bandwidth: {b: {between: host, floor: 1 GB/s, tool: 'x | y'}}", "runs without a shell"),
        ("bandwidth: {b: {between: nodes, floor: 1 GB/s, at_once: true}}", "is for copies inside a node"),
        ("collectives: {c: {op: reduce, size: 8 B, scope: rail, ceiling: {mean: 1 s}, tool: x}}", "not show the rail"),
    ],
)
def test_what_a_tool_cannot_do_is_refused(tmp_path, capsys, entry, message):
    (tmp_path / "limits.yaml").write_text(entry)
    assert main(["validate", str(tmp_path / "limits.yaml")]) == 2
    assert message in capsys.readouterr().err
