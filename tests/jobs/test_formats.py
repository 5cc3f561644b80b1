"""Each named format, live and imported."""

import pytest

from pytest_fabric.checks.entries import STEP_FORMATS
from pytest_fabric.node.step_formats import FORMATS
from tests.jobs.outputs import LINES, TRACEBACK, bar, script, then

KINDS = [kind for kind in LINES if kind != "pattern"]
BARS = ["huggingface", "lightning", "tqdm"]
STEADY = [9.0] * 10 + [0.8] * 50
WITH_A_TAIL = [0.4 if step % 12 == 0 else 0.05 for step in range(1, 400)]


def test_every_format_has_a_reader_and_a_sample():
    assert set(STEP_FORMATS) == set(FORMATS) == {kind.split()[0] for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_the_mean_is_measured_after_the_warm_up(either, kind):
    result = either(kind, "steps: 50, budget: {mean: 900 ms}", script(kind, STEADY))
    assert (result.outcome, result.value) == ("pass", pytest.approx(0.8, rel=0.03))
    assert "50 of 50 steps" in map(str, result.covered)
    assert either(kind, "steps: 50, budget: {mean: 700 ms}", script(kind, STEADY)).outcome == "fail"


@pytest.mark.parametrize("kind", KINDS)
def test_a_slow_tail_is_found_unless_the_log_has_only_whole_seconds(either, kind):
    result = either(kind, "budget: {p95: 200 ms}", script(kind, WITH_A_TAIL))
    if kind in BARS and either.__name__ == "imported":
        assert result.outcome == "inconclusive"
    else:
        assert result.outcome != "pass"
        assert result.value == pytest.approx(0.4, abs=0.002)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_that_is_not_finite_rejects(jobs, either, kind):
    result = either(kind, "steps: 50, budget: {mean: 900 ms}", script(kind, STEADY, bad_step=4))
    assert (jobs.verdict, result.has_wrong_data) == ("reject", True)
    assert "the loss is not finite" in result.statement


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_that_died_does_not_pass_though_its_wrapper_exits_with_0(either, kind):
    printed = script(kind, STEADY)
    # A bar is drawn once more while Python exits.
    result = either(kind, "budget: {p95: 900 ms}", then(printed, f"\n{TRACEBACK}{printed[-1][1]}"))
    assert (result.outcome, "Traceback" in result.statement) == ("error", True)


@pytest.mark.parametrize("kind", ["megatron", "torchtitan", "deepspeed pipeline"])
def test_a_line_for_every_tenth_step_proves_a_mean_and_no_percentile(either, kind):
    printed = script(kind, [0.5] * 310, every=10)
    result = either(kind, "steps: 300, budget: {mean: 1 s}", printed)
    assert (result.outcome, result.value, result.window) == ("pass", pytest.approx(0.5), pytest.approx(150))
    assert either(kind, "budget: {p50: 1 s}", printed).outcome == "inconclusive"


def test_the_trainers_bar_is_told_from_a_loop_over_the_data_and_from_evaluation(either):
    printed = [(step / 100, bar(step, 500, step / 100)) for step in range(501)]
    for step in range(61):
        time = 6 + 2 * step
        printed.append((time, bar(step, 60, time - 6)))
        if step % 20 == 10:
            printed += [(time + each / 100, bar(each, 30, 0)) for each in range(31)]
            printed.append((time + 0.5, f"\r{{'eval_loss': 2.0}}\n{bar(step, 60, time - 6)}"))
    result = either("huggingface", "budget: {mean: 1 s}", then(printed, "\r{'train_runtime': 120}\n"))
    assert (result.outcome, result.value) == ("fail", pytest.approx(2))


def test_the_trainers_plan_lets_its_steps_count_before_any_metrics(jobs):
    printed = [(0, "  Total optimization steps = 1,000\n")] + [(step, bar(step, 1000, step)) for step in range(40)]
    result = jobs.live("huggingface", "budget: {p50: 2 s}", printed, status=None)
    assert (result.outcome, result.value) == ("pass", pytest.approx(1))


def test_a_resumed_bar_does_not_count_the_steps_that_it_jumps_over(either):
    printed = [(0, bar(0, 900, 0))] + [(2 * step + 1, bar(500 + step, 900, 2 * step + 1)) for step in range(30)]
    assert either("tqdm", "warmup: 0, budget: {mean: 1 s}", printed).value == pytest.approx(2)


def test_lightnings_validation_between_epochs_is_no_step(either):
    printed = []
    for epoch in range(3):
        began = 100 * epoch
        printed += [(began + 2 * step, bar(step, 20, 2 * step, f"Epoch {epoch}: ")) for step in range(21)]
        printed += [(began + 41 + step, bar(step, 50, step, "Validation DataLoader 0: ")) for step in range(51)]
    result = either("lightning", "steps: 50, budget: {mean: 3 s}", printed)
    assert (result.outcome, result.value, result.samples) == ("pass", pytest.approx(2), 50)


def test_of_two_plain_bars_neither_is_taken_for_the_training(either):
    printed = [(step, bar(step, 5, step, "Loading shards: ")) for step in range(6)]
    printed += [(10 + step, bar(step, 40, step, "Train: ")) for step in range(41)]
    assert either("tqdm", "steps: 30, budget: {mean: 2 s}", printed).outcome == "pass"
    other = [(time, text.replace("Loading shards", "Train")) for time, text in printed]
    result = either("tqdm", "steps: 30, budget: {mean: 2 s}", other)
    assert (result.outcome, "progress bars of 5 and of 40 steps" in result.statement) == ("error", True)


def test_a_bar_that_skips_steps_gives_the_mean_of_the_steps_and_not_of_the_lines(either):
    steps = [*range(30), 130]
    printed = [(time, bar(step, 900, time)) for step in steps for time in [step if step < 30 else 529]]
    result = either("tqdm", "steps: 120, budget: {mean: 2 s}", printed)
    assert (result.outcome, result.value) == ("fail", pytest.approx(519 / 120))


@pytest.mark.parametrize(
    ("limit", "outcome"), [(830, "pass"), (810, "inconclusive"), (790, "inconclusive"), (770, "fail")]
)
def test_rounded_time_stamps_decide_nothing_within_their_rounding(jobs, limit, outcome):
    assert (
        jobs.imported("tqdm", f"budget: {{mean: {limit} ms}}", script("tqdm", [9] * 10 + [0.805] * 50)).outcome
        == outcome
    )


def test_whole_seconds_prove_no_percentile_even_of_slow_steps(jobs):
    result = jobs.imported("tqdm", "budget: {p50: 4 s}", script("tqdm", [3] * 40))
    assert (result.outcome, "whole seconds" in result.statement) == ("inconclusive", True)


def test_a_log_without_times_or_time_stamps_says_so(jobs):
    printed = [(time, text.partition("INFO - ")[2]) for time, text in script("torchtitan", STEADY)]
    result = jobs.imported("torchtitan", "budget: {mean: 1 s}", printed)
    assert (result.outcome, "neither a step time nor a time stamp" in result.statement) == ("error", True)
    stamped = [(time, f"2031-05-06T07:{int(time) // 60:02}:{time % 60:09.6f}Z {text}") for time, text in printed]
    assert jobs.imported("torchtitan", "budget: {mean: 1 s}", stamped).value == pytest.approx(0.8)
