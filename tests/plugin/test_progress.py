"""The estimate, the time left and the plain lines, on a clock of the test's."""

from itertools import pairwise

import pytest

from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.cluster.estimate import plan_for
from pytest_fabric.cluster.scan.schedules import scan_rounds
from pytest_fabric.evidence import records
from pytest_fabric.plugin.progress.display import PlainLines
from pytest_fabric.plugin.progress.status import Progress, Status

SCAN = "ranks_per_node: 1\ncollectives: {scan: {op: sendrecv, size: 1 GB, scope: pairs, floor: {busbw: 10 GB/s}}}"


def names(count):
    return [f"n{number}" for number in range(count)]


@pytest.fixture
def plan(tmp_path):
    def plan(text, nodes=1):
        (tmp_path / "limits.yaml").write_text(text)
        thresholds = load_thresholds(tmp_path / "limits.yaml")
        return plan_for(expand_checks(thresholds, names(nodes)), thresholds, names(nodes), 0)

    return plan


def only_phase(plan):
    [phase] = plan.phases.values()
    return phase


@pytest.mark.parametrize(("nodes", "rounds", "pairs"), [(2, 1, 1), (17, 17, 136), (128, 127, 8128)])
def test_a_scan_takes_its_rounds_times_its_samples_at_the_floor(plan, nodes, rounds, pairs):
    phase = only_phase(plan(SCAN, nodes))
    assert (phase.waves, phase.trials) == (rounds, pairs)
    sampling = 8 * 20 * 0.1
    assert sampling < phase.seconds / rounds < 1.3 * sampling


@pytest.mark.parametrize(
    ("keys", "least", "most"),
    [
        ("budget: {p95: 500 ms}", 300, 320),
        ("budget: {p95: 500 ms}, min_samples: 1000", 500, 520),
        ("budget: {p50: 500 ms}, min_duration: 5 min", 300, 320),
        ("budget: {p50: 500 ms, p95: 600 ms}, soak: 2 h", 7200, 7200),
        ("budget: {p95: 500 ms}, min_samples: 100000, timeout: 1 min", 60, 70),
        ("budget: {p50: 24 h}", 8, 40),
    ],
)
def test_minimums_soaks_and_timeouts_set_the_length_and_a_loose_limit_does_not(plan, keys, least, most):
    assert least <= only_phase(plan(f"step_time: {{a: {{workload: ddp-v1, {keys}}}}}")).seconds <= most


def test_the_time_left_follows_a_scan_that_is_slower_than_planned_and_remeasuring_is_no_progress(plan):
    planned, now = plan(SCAN, 16), 0
    [(measurement, phase)] = planned.phases.items()
    progress, per_round = Progress(planned, lambda: now), 3 * phase.seconds / 15
    assert progress.status() == Status("surveying the nodes", 0, planned.seconds)

    def run(pairs, wave, purpose):
        nonlocal now
        for pair in pairs:
            progress.observe(
                records.TrialStart(id=1, measurement=measurement, nodes=pair, ranks=1, wave=wave, purpose=purpose)
            )
        now += per_round
        for _ in pairs:
            progress.observe(records.FlowEnd(id=1, flow="all", samples=8, faults=[]))
        return progress.status()

    for wave, pairs in enumerate(scan_rounds(names(16))[:5], 1):
        status = run(pairs, wave, "first")
        assert status.doing.endswith(f", round {wave} of 15")
        assert status.left == pytest.approx((15 - wave) * per_round, rel=0.1)
    later = run(pairs[:1], 6, "alone")
    assert later.doing == "collectives scan-sendrecv-1GB-busbw-quiet, round 5 of 15, remeasuring"
    assert later.left >= status.left


def test_a_cut_beyond_the_plan_is_not_numbered_as_a_planned_one(plan):
    planned, said = plan("bandwidth: {cut: {between: halves, floor: 1 GB/s}}", 4), []
    [measurement], progress = planned.phases, Progress(planned)
    for wave, purpose in enumerate(["first", "draw", "draw", "climb"], 1):
        for pair in scan_rounds(names(4))[0]:
            start = records.TrialStart(id=1, measurement=measurement, nodes=pair, ranks=1, wave=wave, purpose=purpose)
            progress.observe(start)
        said.append(progress.status().doing.partition(", ")[2])
    assert said == ["cut 1 of 3", "cut 2 of 3", "cut 3 of 3", "a further cut"]


def times_of_lines(form, seconds, wait):
    times = []
    for second in range(seconds):
        if form.show(Status("soaking", second, seconds - second), is_mid_line=True):
            times.append(second)
        if second % wait == wait - 1:
            form.clear()
    return times


def test_plain_lines_show_life_without_flooding_a_log():
    times = times_of_lines(PlainLines(is_quiet=False), 4 * 3600, wait=4 * 3600)
    assert times[0] == 10
    assert max(later - earlier for earlier, later in pairwise(times)) == 300
    assert len(times) < 70


def test_under_q_only_a_long_wait_brings_lines():
    assert times_of_lines(PlainLines(is_quiet=True), 600, wait=50) == []
    assert times_of_lines(PlainLines(is_quiet=True), 130, wait=130) == [60, 120]


def test_a_plain_line_starts_below_pytests_dots_and_holds_no_control_character():
    form = PlainLines(is_quiet=False)
    assert form.show(Status("a\x1b", 10, 7260), True) == "\nfabric: a\\x1b; 10 s gone, about 2 h 01 min left\n"
    assert form.show(Status("a", 120, 0), True) == "fabric: a; 2 min gone, past its estimate\n"


def test_a_log_gets_the_estimate_and_no_escape_code(smoke):
    assert "for a healthy run\n" in smoke.output
    assert "\x1b" not in smoke.output
