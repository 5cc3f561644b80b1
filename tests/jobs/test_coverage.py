"""A pass needs every step that was asked for, every rank that prints, and a job that did not die."""

import json
import random

import pytest

from tests.jobs.conftest import PATTERN
from tests.jobs.outputs import TRACEBACK, cancelled, script, then
from tests.support.running import read_records

MEAN = "budget: {mean: 1 s}"
HEALTHY = script("megatron", [0.8] * 30)
ENDED_AT = HEALTHY[-1][0]


def test_all_the_steps_asked_for_are_judged(either):
    printed = script("megatron", [0.05] * 30 + [0.9] * 400)
    result = either("megatron", "steps: 200, budget: {p50: 100 ms}", printed)
    assert (result.outcome, result.samples, result.value) == ("fail", 200, 0.9)


def test_a_percentile_fails_without_an_interval_only_if_all_its_steps_were_seen(either):
    printed = script("megatron", [0.05] * 195 + [0.9] * 15)
    assert either("megatron", "steps: 200, budget: {p95: 100 ms}", printed).outcome == "fail"
    assert either("megatron", "steps: 201, budget: {p95: 100 ms}", printed).outcome == "inconclusive"
    assert either("megatron", "steps: 200, budget: {p90: 100 ms}", printed).outcome == "inconclusive"


def test_a_job_with_fewer_steps_than_asked_does_not_pass(either):
    result = either("megatron", f"steps: 500, {MEAN}", HEALTHY)
    assert (result.outcome, list(map(str, result.shortfalls))) == ("inconclusive", ["20 of 500 steps"])


def test_a_crash_before_the_last_step_asked_for_is_an_error(jobs):
    result = jobs.live("megatron", f"steps: 50, {MEAN}", HEALTHY, status=1)
    assert (result.outcome, "exited with status 1" in result.statement) == ("error", True)


def test_a_missing_line_does_not_double_the_duration(either):
    printed = script("megatron", [0.02] * 91, without=[50])
    result = either("megatron", f"min_duration: 3 s, {MEAN}", printed)
    assert (result.outcome, result.window) == ("inconclusive", pytest.approx(81 * 0.02))


def test_a_rank_that_is_slow_to_print_its_first_step_still_counts(either):
    fast, slow = script("megatron", [0.01] * 600), script("megatron", [3] * 25)
    result = either("megatron", "steps: 15, budget: {p50: 100 ms}", fast, slow)
    assert (result.outcome, result.value) == ("fail", 3)


@pytest.mark.parametrize("steps", [3, 20])
def test_a_rank_that_stops_printing_keeps_the_job_from_passing(either, steps):
    result = either("megatron", f"steps: 50, {MEAN}", script("megatron", [0.8] * 60), HEALTHY[:steps])
    assert (result.outcome, list(map(str, result.shortfalls))) == ("inconclusive", ["1 of 2 ranks"])


def test_one_printing_rank_is_enough_and_the_result_says_so(jobs):
    result = jobs.live("megatron", MEAN, HEALTHY, [])
    assert (result.outcome, "Only 1 of the 2 ranks printed" in result.statement) == ("pass", True)


def test_where_most_ranks_print_all_must(jobs):
    fast, late = script("megatron", [0.5] * 200), script("megatron", [40] + [3] * 20)
    assert jobs.live("megatron", MEAN, fast, fast, late).outcome == "fail"
    result = jobs.live("megatron", MEAN, HEALTHY, HEALTHY, [])
    assert (result.outcome, list(map(str, result.shortfalls))) == ("inconclusive", ["2 of 3 ranks"])


def test_silent_ranks_get_as_long_again_as_the_job_took_to_start(jobs):
    fast, late = script("megatron", [30] + [0.5] * 200), script("megatron", [55] + [3] * 20)
    assert jobs.live("megatron", MEAN, fast, late).outcome == "fail"


def test_a_job_that_goes_back_to_a_checkpoint_after_an_error_has_died(jobs, either):
    def resumed(kind, step):
        later = [(time + 40, text) for time, text in script(kind, [0.8] * 80)[step:]]
        return then(script(kind, [0.8] * 30), TRACEBACK) + later

    limits = "steps: 50, budget: {p50: 1 s}"
    assert either("megatron", limits, resumed("megatron", 0)).outcome == "error"
    assert jobs.live(PATTERN, limits, resumed("pattern", 20)).outcome == "error"
    assert jobs.live(PATTERN, limits, resumed("pattern", 0)).outcome == "pass"  # It may only be the next epoch.


def test_ranks_without_prefixes_are_one_job_whose_slowest_counts(either):
    both = zip(script("maxtext", [0.8] * 30), script("maxtext", [0.85] * 30), strict=True)
    result = either("maxtext", f"steps: 20, {MEAN}", [(time, fast + slow) for (_, fast), (time, slow) in both])
    assert (result.outcome, result.value) == ("pass", pytest.approx(0.85))


@pytest.mark.parametrize(
    "ending",
    [
        "srun: error: oak1: tasks 0-3: Out Of Memory\n" + cancelled(ENDED_AT, ""),
        cancelled(ENDED_AT, "") + "slurmstepd: error: Detected 1 oom_kill event in StepId=41.0.\n",
        cancelled(ENDED_AT, " DUE TO NODE FAILURE"),
        "mpirun noticed that process rank 3 with PID 0 on node oak2 exited on signal 9 (Killed).\n",
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n",
        "./run.sh: line 4:  911 Killed                  python train.py\n",
        "failed (exitcode: -9) local_rank: 1 (pid: 911)\n",
        "srun: error: oak2: task 9: Killed\n" + script("megatron", [0.8] * 31)[-1][1],
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)\n" + cancelled(ENDED_AT),
        TRACEBACK + cancelled(ENDED_AT),
    ],
)
def test_a_job_that_died_does_not_pass(jobs, either, ending):
    assert either("megatron", f"steps: 21, {MEAN}", then(HEALTHY, ending)).outcome == "error"
    assert jobs.imported("megatron", MEAN, then(HEALTHY, ending)).outcome == "error"


def test_the_death_of_a_rank_that_prints_no_steps_counts(either):
    assert either("megatron", f"steps: 21, {MEAN}", HEALTHY, [(ENDED_AT + 1, TRACEBACK)]).outcome == "error"


@pytest.mark.parametrize("prefix", ["", "1: "])
def test_a_death_counts_whichever_process_printed_steps_of_another_format(jobs, prefix):
    lines = [f"0: {text}" for _, text in HEALTHY] + [f"1: step={step}, skipped=0, lr=[0.1]\n" for step in (29, 30)]
    assert jobs.imported("megatron", MEAN, [(0, "".join(lines))]).outcome == "pass"
    assert jobs.imported("megatron", MEAN, [(0, "".join([*lines, prefix + TRACEBACK]))]).outcome == "error"


@pytest.mark.parametrize(
    "ranks",
    [
        [[*HEALTHY[:15], (HEALTHY[14][0], TRACEBACK), *HEALTHY[15:]]],
        [[(0, "./setup.sh: line 2: 7 Segmentation fault ./probe\n"), *HEALTHY]],
        [HEALTHY, [(0, TRACEBACK), (5, TRACEBACK), (ENDED_AT, "done\n")]],
        [then(HEALTHY, f"Exception ignored in atexit callback: <function f>\n{TRACEBACK}", after=0)],
    ],
    ids=["between steps", "before the first step", "on a silent rank", "in an exit handler"],
)
def test_an_error_that_the_job_survives_does_not_count(either, ranks):
    assert either("megatron", f"steps: 20, {MEAN}", *ranks).outcome == "pass"


@pytest.mark.parametrize(
    "ending",
    [
        cancelled(ENDED_AT + 1),
        cancelled(ENDED_AT + 1, "") + TRACEBACK + "srun: error: oak1: task 0: Terminated\n",
        TRACEBACK.replace("ValueError: no", "KeyboardInterrupt"),
    ],
    ids=["time limit", "scancel", "ctrl-c"],
)
def test_a_cancelled_job_keeps_its_steps_with_a_note(jobs, ending):
    result = jobs.imported("megatron", MEAN, then(HEALTHY, ending))
    assert (jobs.verdict, result.value) == ("accept", pytest.approx(0.8))
    assert "cancelled after step 30" in result.statement
    assert "its steps are kept" in read_records(jobs.folder, "source")[0]["notes"][0]


def test_a_cancellation_may_come_between_two_ranks_lines(jobs):
    assert jobs.imported("megatron", MEAN, then(HEALTHY, cancelled(ENDED_AT)), HEALTHY[:-1]).outcome == "pass"
    assert jobs.imported("megatron", MEAN, then(HEALTHY, cancelled(ENDED_AT)), HEALTHY[:-2]).outcome == "inconclusive"


@pytest.mark.parametrize("kind", ["megatron", "torchtitan"])
def test_a_job_that_hung_until_its_time_limit_does_not_pass(jobs, kind):
    result = jobs.imported(kind, MEAN, then(script(kind, [0.8] * 30), cancelled(ENDED_AT + 1200)))
    assert (result.outcome, "the job hung: it logged no step for 1200 s" in result.statement) == ("error", True)


def test_the_wait_of_a_requeued_job_is_no_step(jobs):
    printed = script("torchtitan", [0.8] * 30 + [7200] + [0.8] * 29)
    printed.insert(30, (ENDED_AT, cancelled(ENDED_AT, " DUE TO PREEMPTION") + "starting up\n" * 50))
    result = jobs.imported("torchtitan", MEAN, printed)
    assert (result.outcome, result.value) == ("pass", pytest.approx(0.8))


def test_a_soaks_steps_are_in_the_evidence_before_the_job_fails(jobs):
    result = jobs.live(PATTERN, "soak: 24 h, budget: {p50: 1 s}", script("pattern", [0.5] * 410), status=-9)
    written = read_records(jobs.folder, "samples")
    assert (result.outcome, sum(len(each["seconds"]) for each in written)) == ("error", 400)
    assert max(len(each["seconds"]) for each in written) <= 5


def test_a_stall_longer_than_the_timeout_ends_a_soak_however_long_its_windows_are(jobs):
    limits = "soak: 5 min, window: 5 min, timeout: 30 s, budget: {p50: 3 s}"
    result = jobs.live(PATTERN, limits, script("pattern", [2] * 20 + [60] + [2] * 150))
    assert (result.outcome, "has printed no step" in result.statement) == ("error", True)


def accepted_job(draw, jobs, run):
    kind = draw.choice(["megatron", "nemo", "maxtext", "torchtitan", "deepspeed"])
    steps, warmup, statistic = draw.randint(20, 40), draw.randint(1, 5), draw.choice(["mean", "p50", "max"])
    durations = [draw.uniform(0.2, 0.3) for _ in range(warmup + steps + draw.choice([0, 10]))]
    limits = f"steps: {steps}, warmup: {warmup}, min_samples: 10, budget: {{{statistic}: 1 s}}"
    scripts = [script(kind, durations)] * draw.randint(1, 3)
    run(kind, limits, *scripts)
    assert jobs.verdict == "accept"
    return kind, limits, scripts, range(warmup, warmup + steps)


@pytest.mark.parametrize("seed", range(4))
def test_without_any_one_step_in_the_output_the_job_is_not_accepted(jobs, either, seed):
    draw = random.Random(seed)
    kind, limits, scripts, asked = accepted_job(draw, jobs, either)
    for place in (asked[0], draw.choice(asked), asked[-1]):
        one = draw.randrange(len(scripts))
        without, cut_short = scripts[0][:place] + scripts[0][place + 1 :], scripts[0][:place]
        for changed in (
            [without] * len(scripts),
            *([*scripts[:one], each, *scripts[one + 1 :]] for each in (without, cut_short)),
        ):
            either(kind, limits, *changed)
            assert jobs.verdict != "accept"


def removals(record, draw):
    """Yields what is left of a record without one of its steps or ranks, or without any."""
    key = {"samples": "seconds", "step_lines": "lines", "profile": "ranks"}.get(record["type"])
    if key:
        place = draw.randrange(len(record[key]))
        if rest := record[key][:place] + record[key][place + 1 :]:
            yield [{**record, key: rest}]
        yield []
    if record.get("clock"):
        yield [{**record, "clock": record["clock"][1:]}]


@pytest.mark.parametrize("seed", range(3))
def test_without_any_one_step_or_printing_rank_the_evidence_is_not_accepted(jobs, either, seed):
    draw = random.Random(seed)
    accepted_job(draw, jobs, either)
    whole = read_records(jobs.folder)
    changed = [
        [*whole[:place], *rest, *whole[place + 1 :]]
        for place, each in enumerate(whole)
        for rest in removals(each, draw)
    ]
    assert len(changed) >= 2
    # The ranks' records come last, after the many of a live job's samples.
    for left in [*draw.sample(changed, min(10, len(changed))), *changed[-2:]]:
        (jobs.folder / "evidence.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in left))
        jobs.again()
        assert jobs.verdict != "accept"
