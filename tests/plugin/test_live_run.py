"""What a real run on two gloo ranks decides and reports."""

import json
import re
import statistics

import pytest
import yaml
from junitparser import JUnitXml

from pytest_fabric.node.inventory.pci import nvidia_gpus
from tests.support.running import NODE, junit_cases, label_of

without_gpu = pytest.mark.skipif(bool(nvidia_gpus()), reason="is about a machine with no GPU")

IMPOSSIBLE = {
    "impossible-quiet",
    "latency-broadcast-8B-p95-quiet",
    "rate-broadcast-8B-algbw-quiet",
    "tiny-p50-quiet",
}


def test_the_smoke_profile_measures_everything_and_says_that_no_gpu_was_tested(smoke):
    assert (smoke.status, smoke.verdict) == (0, "smoke")
    assert smoke.last_line.startswith("Verdict: SMOKE.")
    assert "no GPU was tested" in smoke.last_line
    files = {"evidence.jsonl", "thresholds.yaml", "summary.json", "junit.xml", "report.html"}
    assert {path.name for path in smoke.folder.iterdir()} == files
    assert len({check["op"] for check in smoke.checks.values()} - {None}) == 7
    [workers] = smoke.records("workers")
    assert len({rank["pid"] for rank in workers["ranks"]}) == 2


@without_gpu
def test_with_no_thresholds_and_no_gpu_the_smoke_profile_is_chosen(project):
    assert "fabric: cpu-smoke (chosen because there is no GPU)" in project.pytest("--fabric", "--co").output


@without_gpu
def test_a_gpu_profile_without_a_gpu_is_rejected_not_skipped(project):
    run = project.fabric("--fabric-thresholds=hgx-h100")
    assert (run.status, run.verdict) == (1, "reject")
    assert {label for label, outcome in run.outcomes.items() if outcome == "fail"} == {"nodes", "gpus-count"}
    assert set(run.outcomes.values()) == {"fail", "error"}
    assert "no GPU" in run.checks["nodes"]["message"]
    [finding] = run.summary["findings"]
    assert (finding["kind"], finding["nodes"]) == ("node", [NODE])
    assert run.checks["nvlink-quiet"]["id"] in finding["checks"]


def test_impossible_limits_fail_exactly_their_own_tests(mixed):
    assert (mixed.status, mixed.verdict) == (1, "reject")
    missed = {label: outcome for label, outcome in mixed.outcomes.items() if outcome != "pass"}
    assert missed == dict.fromkeys({*IMPOSSIBLE, "wished-quiet"}, "fail")
    assert "4 failed, 6 passed, 1 skipped" in mixed.output


def test_what_checks_share_is_measured_once(mixed):
    measured = [record["measurement"] for record in mixed.records("measurement")]
    assert [(each["probe"], each.get("between") or each["timing"]) for each in measured] == [
        ("copy", "peers"),
        ("copy", "host"),
        ("collective", "each"),
        ("collective", "batch"),
        ("training", "each"),
    ]
    assert len(mixed.records("workers")) == 1


def test_the_reported_value_comes_from_the_raw_samples_of_the_worst_flow(mixed):
    flows = {}
    for record in mixed.records("samples"):
        if record["id"] == 1:
            flows.setdefault(record["flow"], []).extend(65536 / seconds for seconds in record["seconds"])
    assert set(flows) == {"0>1", "1>0"}
    check = mixed.checks["easy-quiet"]
    assert check["value"] == pytest.approx(min(map(statistics.median, flows.values())))
    assert (check["limit"], check["unit"], check["statistic"], check["coverage"]) == (1000, "B/s", "p50", 1)


def test_a_failure_says_what_where_how_much_and_what_to_try(mixed):
    message = mixed.checks["impossible-quiet"]["message"]
    assert re.match(rf"bandwidth.impossible on {NODE} \(clause A.2\): median bandwidth is [\d.]+ .?B/s from", message)
    for part in ("required at least 100 TB/s", "95% confidence bound", "2 of 2 flows missed", "\nTry: "):
        assert part in message
    assert message in mixed.output
    assert not re.search(r"Traceback|AssertionError|^E  |\.py:\d+:", mixed.output, re.MULTILINE)
    assert mixed.last_line.startswith("Verdict: REJECT. 4 failed, 6 met of 10 required checks")


def test_mean_and_max_are_labelled_as_plain(mixed):
    for label in ("latency-broadcast-8B-mean-quiet", "tiny-max-quiet"):
        assert "no confidence bound" in mixed.checks[label]["message"]
        assert mixed.checks[label]["bound"] is None


@pytest.mark.parametrize("name", ["run1/junit.xml", "own.xml"])
def test_junit_carries_the_figures_and_the_environment(mixed, name):
    path = mixed.folder.parent / name
    cases = junit_cases(path)
    kinds = dict.fromkeys(mixed.checks, "passed") | dict.fromkeys(IMPOSSIBLE, "failure") | {"wished-quiet": "skipped"}
    assert {label: kind for label, (kind, _, _) in cases.items()} == kinds
    for label in ("easy-quiet", "impossible-quiet", "wished-quiet"):
        for key in ("value", "limit", "unit", "bound", "samples", "clause"):
            assert cases[label][1][key] == str(mixed.checks[label][key] or "")
    assert "required at least 100 TB/s" in cases["wished-quiet"][2]
    [suite] = JUnitXml.fromfile(str(path))
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (11, 4, 0, 1)
    assert {case.classname for case in suite} >= {"suites.test_bandwidth", "suites.test_step_time"}
    environment = {each.name: each.value for each in suite.properties()}
    expected = {"verdict": "reject", "device": "cpu", "nodes": NODE, "env.NCCL_DEBUG": "WARN", "env.NCCL_ALGO": "Ring"}
    assert expected.items() <= environment.items()
    assert environment["torch"].startswith("2.")


def test_no_secret_reaches_the_runs_folder(mixed):
    assert not any("hunter2" in path.read_text() for path in mixed.folder.iterdir())


def test_the_workloads_sizes_are_in_the_resolved_thresholds(smoke):
    resolved = yaml.safe_load((smoke.folder / "thresholds.yaml").read_text())
    assert resolved["step_time"]["reference"]["model"]["hidden"] == 64


def test_pytest_benchmark_gets_the_very_samples(mixed):
    written = json.loads((mixed.folder.parent / "bench.json").read_text())
    benchmarks = {label_of(each["fullname"]): each for each in written["benchmarks"]}
    assert set(benchmarks) == set(mixed.checks) - {"nodes"}
    steps = [seconds for record in mixed.records("samples") if record["id"] == 5 for seconds in record["seconds"]]
    assert benchmarks["tiny-p50-quiet"]["stats"]["data"] == steps
    assert benchmarks["tiny-p50-quiet"]["extra_info"]["limit"] == 1e-6


def test_benchmarks_can_be_saved_and_compared(project, smoke):
    replay = f"--fabric-evidence={smoke.folder}"
    assert project.fabric(replay, "--benchmark-autosave").status == 0
    compared = project.fabric(replay, "--benchmark-compare")
    assert compared.status == 0
    assert re.search(r"test_budget\[reference-p95-quiet\] \(0001", compared.output)
    assert "test_budget[reference-p95-quiet] (NOW)" in compared.output


def test_what_cannot_be_measured_or_decided_is_never_green(project):
    run = project.fabric(
        "--junitxml=own.xml",
        thresholds="""
        device: cpu
        bandwidth:
          rails: {between: nodes, floor: 1 B/s}
        collectives:
          empty: {op: all_gather, size: 8 B, ceiling: {p50: 60 s}}
          rushed: {op: all_reduce, size: 8 B, ceiling: {p99.999: 60 s}, timeout: 0.5 s, min_duration: 0 s}
          huge: {op: all_reduce, size: 1 TiB, ceiling: {p50: 60 s}}
        """,
    )
    assert (run.status, run.verdict) == (1, "inconclusive")
    expected = {
        "rails-quiet": ("error", "at least two nodes"),
        "empty-all_gather-8B-p50-quiet": ("error", "at least 32 B"),
        "rushed-all_reduce-8B-p99.999-quiet": ("inconclusive", "a pass needs at least 460,515 samples"),
        "huge-all_reduce-1TiB-p50-quiet": ("error", "allocate"),
    }
    for label, (outcome, reason) in expected.items():
        assert run.outcomes[label] == outcome
        assert reason in run.checks[label]["message"]
        assert junit_cases(run.folder / "junit.xml")[label][0] == "error"
        assert junit_cases(project.path / "own.xml")[label][0] == "error"
    assert "Traceback" not in run.output


def test_one_rank_has_no_collective_to_measure(project):
    run = project.fabric(
        thresholds="""
        device: cpu
        nodes: 2
        ranks_per_node: 1
        bandwidth: {peers: {between: peers, floor: 1 B/s}}
        collectives: {sum: {op: all_reduce, size: 8 B, ceiling: {p50: 60 s}}}
        """
    )
    assert [check["outcome"] for check in run.summary["checks"]] == ["fail", "pass", "error", "error"]
    assert "1 node answered; required exactly 2" in run.output
    assert "at least two ranks" in run.checks["peers-quiet"]["message"]
