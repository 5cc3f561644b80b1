"""Ways in which a job, a load or a soak could look fine without having been measured."""

import pytest

from tests.support.simulator.job_model import JobModel, steps_between

WORKLOAD = "step_time: {a: {workload: ddp-v1, %s}}"
COMMAND = "step_time: {a: {command: x, pattern: '(?P<step>.) (?P<s>.)', %s}}"
SHARED = "\ncontention: {s: {pattern: all_to_all, share_gpus: true, duty: 10%}}"
UNDER_LOAD = "collectives: {a: {op: reduce, size: 1 GiB, floor: {busbw: 1 GB/s}, under: s}}" + SHARED


def test_scaling_is_against_the_fastest_node_and_needs_them_all(simulate):
    run = simulate(JobModel([2], step_alone={"n1": 0.05}), WORKLOAD % "scaling: 90%")
    assert (run.verdict, run.results["a-scaling-quiet"].value) == ("reject", pytest.approx(0.5))
    assert simulate(JobModel([2], step_alone={"n1": "crash"}), WORKLOAD % "scaling: 90%").verdict == "inconclusive"


def test_a_fault_in_a_run_made_for_comparison_counts(simulate):
    assert simulate(JobModel([2], step_alone={"n1": "nan"}), WORKLOAD % "budget: {p50: 1 s}").verdict == "reject"
    model = JobModel([2], corrupting={"n1"}, when_loaded=lambda model: model.corrupting.clear())
    assert simulate(model, UNDER_LOAD).verdict == "reject"


def test_a_figure_waits_for_its_min_duration(simulate):
    result = simulate(JobModel([2]), WORKLOAD % "throughput: 100 tokens/s, min_duration: 1 min").results[
        "a-throughput-quiet"
    ]
    assert (result.outcome, result.value, result.window >= 60) == ("pass", pytest.approx(20_000), True)


def test_a_measurement_spans_several_duty_cycles_of_a_load(simulate):
    assert simulate(JobModel([2], load_cycle=5), UNDER_LOAD).results["a-reduce-1GiB-busbw-s"].window >= 20


@pytest.mark.parametrize(("share", "verdict"), [(0.6, "reject"), (1, "accept")])
def test_an_oversubscribed_spine_does_not_hide_a_slowdown(simulate, share, verdict):
    model = JobModel([4, 4], uplink=1, when_loaded=lambda model: model.slow_pair("n2", "n7", share))
    thresholds = "bandwidth: {a: {between: nodes, floor: 25 GB/s, under: s, slowdown: 20%}}" + SHARED
    assert simulate(model, thresholds).verdict == verdict


def test_setting_up_is_no_part_of_a_soak(simulate):
    result = simulate(JobModel([2], set_up=61), WORKLOAD % "budget: {p50: 1 s}, soak: 60 s").results["a-p50-quiet"]
    assert (result.outcome, len(result.windows), result.window) == ("pass", 10, pytest.approx(60, rel=0.05))


def with_a_hole(node, start, end):
    return steps_between(*(min(time, 5) + max(0, time - 58) for time in (start, end))), None


@pytest.mark.parametrize(
    ("output", "outcome", "message"),
    [
        (lambda node, start, end: (steps_between(start, end, 1.3), None), "pass", "windows of the soak are within"),
        (lambda node, start, end: (steps_between(start, end), 0 if end > 9 else None), "inconclusive", "soak ended"),
        (lambda node, start, end: (steps_between(start, min(end, 9)), None), "error", "has printed no step"),
        (with_a_hole, "inconclusive", "reported no step"),
    ],
    ids=["steady", "short", "hanging", "silent"],
)
def test_a_users_job_must_fill_its_soak(simulate, output, outcome, message):
    run = simulate(JobModel([2], output=output), COMMAND % "budget: {p50: 2 s}, soak: 60 s, timeout: 60 s")
    assert (run.results["a-p50-quiet"].outcome, message in run.results["a-p50-quiet"].message) == (outcome, True)


def test_steps_after_another_rank_has_ended_still_count(simulate):
    def output(node, start, end):
        return [(number, 0.1 if number <= 30 else 5) for number in range(1, 31 if node == "n1" else 101)], 0

    assert simulate(JobModel([2], output=output), COMMAND % "budget: {max: 1 s}, min_samples: 20").verdict == "reject"


def test_a_rank_that_prints_late_and_numbers_differently(simulate):
    def output(node, start, end):
        if node == "n1" or start > 3:
            return steps_between(start, end), None
        return [(0, 0.1), *steps_between(0, end)] if end > 3 else [], None

    assert simulate(JobModel([2], output=output), COMMAND % "budget: {p95: 2 s}").verdict == "accept"


def test_a_straggler_cannot_be_ruled_out_among_ranks_that_do_not_print(simulate):
    model = JobModel([4], output=lambda node, start, end: (steps_between(start, end) if node < "n3" else [], None))
    assert simulate(model, COMMAND % "straggler: 10%").unmet == {"a-straggler-quiet": "error"}


@pytest.mark.parametrize("limit", ["budget: {p50: 1 s}", "scaling: 10%"])
def test_a_loss_that_is_not_finite_rejects_even_where_the_check_is_optional(simulate, limit):
    text = WORKLOAD % f"required: false, {limit}"
    text += "\ncollectives: {c: {op: reduce, size: 1 GiB, floor: {busbw: 1 GB/s}}}"
    assert simulate(JobModel([2]), text).verdict == "accept"
    assert simulate(JobModel([2], diverging={"n1"}), text).verdict == "reject"
