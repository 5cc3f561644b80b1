"""Timing by the lines' arrival, and printed times held against it."""

from itertools import accumulate

import pytest

from tests.jobs.conftest import PATTERN, STEP_ONLY
from tests.jobs.outputs import bar, script

WITH_A_TAIL = [0.4 if step % 12 == 0 else 0.05 for step in range(1, 1500)]


def printing(claims, durations):
    times = [time for time, _ in script("pattern", durations)]
    return [(time, text) for time, (_, text) in zip(times, script("pattern", claims), strict=True)]


def after_waits(lines):
    return list(zip(accumulate(wait for wait, _ in lines), (f"{text}\n" for _, text in lines), strict=True))


def buffered(printed, lines):
    lots = [printed[start : start + lines] for start in range(0, len(printed), lines)]
    return [(lot[-1][0], "".join(text for _, text in lot)) for lot in lots]


def smoothed(durations):
    mean = durations[0]
    return [mean := 0.3 * each + 0.7 * mean for each in durations]


def test_a_pattern_with_only_a_step_number_is_timed_by_arrival(jobs):
    result = jobs.live(STEP_ONLY, "budget: {p95: 200 ms}", printing([0.001] * len(WITH_A_TAIL), WITH_A_TAIL))
    assert (result.outcome, result.value) == ("fail", pytest.approx(0.4))
    assert "timed by their lines' arrival" in result.statement


@pytest.mark.parametrize("lines", [2, 50, 1500])
def test_buffered_output_is_noticed_and_not_measured(jobs, lines):
    result = jobs.live(STEP_ONLY, "budget: {p50: 40 ms}", buffered(script("pattern", WITH_A_TAIL), lines))
    assert (result.outcome, result.value, "buffered" in result.statement) == ("error", None, True)


def test_a_few_lines_that_arrive_together_are_not_taken_for_buffering(jobs):
    printed = script("pattern", [0.1 if step % 50 == 1 else 0 if step % 50 == 2 else 0.05 for step in range(300)])
    result = jobs.live(STEP_ONLY, "steps: 250, budget: {p50: 60 ms}", printed)
    assert (result.outcome, result.value) == ("pass", pytest.approx(0.05))


def test_buffered_output_with_its_own_times_is_checked_in_sum(jobs):
    limits = "steps: 200, budget: {p50: 60 ms}"
    honest = jobs.live(PATTERN, limits, buffered(script("pattern", [0.05] * 300), 40))
    assert (honest.outcome, "came in bursts" in honest.statement) == ("pass", True)
    assert jobs.live(PATTERN, limits, buffered(printing([0.05] * 300, [0.2] * 300), 40)).outcome == "inconclusive"


def test_a_number_with_a_thousands_separator_is_read_whole(jobs):
    result = jobs.live(PATTERN, "budget: {p50: 100 ms}", script("pattern", [1.1] * 30))
    assert (result.outcome, result.value) == ("fail", pytest.approx(1.1))


@pytest.mark.parametrize("statistic", ["p50", "mean"])
def test_times_that_the_clock_does_not_bear_out_do_not_pass(jobs, statistic):
    result = jobs.live(PATTERN, f"budget: {{{statistic}: 100 ms}}", printing([0.01] * 60, [0.3] * 60))
    assert result.outcome == "inconclusive"
    assert f"a {statistic} of 10 ms, but by the arrival of its lines it is 300 ms" in result.statement


def test_a_moving_average_proves_no_percentile(jobs):
    printed = printing(smoothed(WITH_A_TAIL), WITH_A_TAIL)
    assert jobs.live(PATTERN, "budget: {p95: 200 ms}", printed).outcome == "inconclusive"
    result = jobs.live(PATTERN, "budget: {p95: 500 ms}", printed)
    assert (result.outcome, result.value, result.bound) == ("pass", pytest.approx(0.4), pytest.approx(0.4))


def test_tqdms_rate_is_never_taken_for_a_step_time(jobs):
    times = [time for time, _ in script("pattern", WITH_A_TAIL)]
    printed = [(time, bar(step, 2000, time, rate="0.08s/it")) for step, time in enumerate(times, 1)]
    result = jobs.live(r"(?P<step>\d+)/\d+ .* (?P<s>[\d.]+)s/it", "budget: {p95: 200 ms}", printed)
    assert (result.outcome, result.value) == ("fail", pytest.approx(0.4))
    result = jobs.live(r"(?P<s>[\d.]+)s/it", "budget: {p95: 200 ms}", printed)
    assert (result.outcome, "neither a step's number nor its own time" in result.statement) == ("error", True)


def test_times_above_the_clock_count_as_printed_with_a_note(jobs):
    result = jobs.live(PATTERN, "budget: {p50: 100 ms}", printing([50] * 60, [0.05] * 60))
    assert (result.outcome, "by the arrival of its lines it is 50 ms" in result.statement) == ("fail", True)


@pytest.mark.parametrize("word", ["eval ", "[Validation] ", "val_"])
def test_the_steps_of_an_evaluation_are_not_taken_for_training(jobs, word):
    evaluation = [(0.01, f"{word}step {step}") for step in range(1, 51)]
    lines = [line for step in range(1, 40) for line in [(1, f"step {step}"), *(evaluation if step % 5 == 0 else [])]]
    result = jobs.live(STEP_ONLY, "budget: {p50: 100 ms}", after_waits(lines))
    assert (result.outcome, result.value) == ("fail", pytest.approx(1))
    assert jobs.live(STEP_ONLY, "budget: {p50: 100 ms}", after_waits(evaluation)).outcome == "pass"


def test_a_jump_in_the_numbering_does_not_lower_the_mean(jobs):
    lines = [(1, "warming up until step 100"), *((1, f"step {step}") for step in range(5001, 5040))]
    result = jobs.live(STEP_ONLY, "budget: {mean: 100 ms}", after_waits(lines))
    assert (result.outcome, "jumps over 4,900 steps" in result.statement) == ("inconclusive", True)


def test_the_few_steps_that_end_an_epoch_are_not_counted_as_a_full_interval(jobs):
    lines = [(10 if step else 1, f"step {step}") for _ in range(9) for step in (0, 10, 20)]
    result = jobs.live(STEP_ONLY, "budget: {mean: 850 ms}", after_waits(lines))
    assert (result.outcome, result.value) == ("fail", pytest.approx(1))


@pytest.mark.parametrize("pattern", [STEP_ONLY, PATTERN])
def test_a_stall_at_the_start_of_a_soak_is_not_covered(jobs, pattern):
    printed = printing([0.2] * 400, [0.2] * 10 + [20] + [0.2] * 389)
    result = jobs.live(pattern, "soak: 50 s, budget: {p50: 300 ms}", printed)
    assert (result.outcome, "reported no step from 0" in result.statement) == ("inconclusive", True)


def test_each_window_of_a_soak_is_held_against_the_clock(jobs):
    limits, claims = "soak: 60 s, window: 20 s, budget: {p50: 300 ms}", [0.2] * 400
    result = jobs.live(PATTERN, limits, printing(claims, [0.2] * 110 + [1] * 20 + [0.2] * 270))
    assert (result.outcome, "from 20 s to 40 s of the soak" in result.statement) == ("inconclusive", True)
    assert jobs.live(PATTERN, limits, printing(claims, [0.2] * 150 + [2] + [0.2] * 249)).outcome == "pass"
