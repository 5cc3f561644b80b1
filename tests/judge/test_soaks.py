"""Every second of a soak is accounted for, and a replay of reduced evidence proves only what was kept."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from pytest_fabric.cluster.measure import soaking
from pytest_fabric.errors import InputError
from pytest_fabric.report.files import write_reports
from tests.support.simulator.job_model import JobModel, steps_between
from tests.support.simulator.simulation import judge, measure
from tests.support.simulator.soak_model import SoakModel

ENTRY = "collectives: {it: {op: all_reduce, size: 8 B, %s}}"
TAIL = ENTRY % "ceiling: {p95: 2 ms}, soak: 20 s, window: 2 s"
IN_TURNS = "bandwidth: {it: {between: %s, floor: 1 Gb/s, soak: 20 s, window: 2 s}}"


@pytest.fixture
def reduced_at_once(monkeypatch):
    monkeypatch.setattr(soaking, "RAW_SAMPLES", 1000)


def soak(folder, model, thresholds):
    folder.mkdir(exist_ok=True)
    measure(model, thresholds, folder)
    return judge(folder)


def result_of(run):
    return [result for result in run.results.values() if result.check.name == "it"][-1]


def seconds_of(result):
    [seconds] = [each for each in result.covered if each.of == "seconds"]
    return seconds


def outcomes_at(result, time):
    return {window.outcome for window in result.windows if window.start <= time < window.end}


def records_in(folder):
    return [json.loads(line) for line in (folder / "evidence.jsonl").read_text().splitlines()]


def rewrite(folder, records):
    (folder / "evidence.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def replay(folder, thresholds):
    (folder / "thresholds.yaml").write_text(thresholds)
    return result_of(judge(folder))


@pytest.mark.parametrize("raw_samples", [1000, 10**6], ids=["reduced", "whole"])
@pytest.mark.parametrize(
    ("thresholds", "place"),
    [(TAIL, "sample"), (TAIL, "between"), (IN_TURNS % "peers", "prepare"), (IN_TURNS % "nodes", "between")],
    ids=["timed", "untimed", "setting-up", "scan"],
)
def test_a_soak_that_stalls_for_14_of_20_seconds_is_not_green(tmp_path, monkeypatch, raw_samples, thresholds, place):
    monkeypatch.setattr(soaking, "RAW_SAMPLES", raw_samples)
    run = soak(tmp_path, SoakModel([2], rails=2, stalls_at={3.5: 14}, stalls_in=place), thresholds)
    result = result_of(run)
    assert (run.verdict, result.outcome) == ("inconclusive", "inconclusive")
    assert (seconds_of(result).asked, seconds_of(result).seen) == (20, pytest.approx(6.3, abs=1))
    assert "it stalled from" in result.message
    assert "within the limit" not in result.message
    assert all(outcomes_at(result, tenth / 10) for tenth in range(200))
    assert {outcome for second in range(5, 17) for outcome in outcomes_at(result, second)} == {"inconclusive"}


@pytest.mark.parametrize("place", ["sample", "between"])
def test_short_stalls_that_fill_a_window_add_up(tmp_path, place):
    model = SoakModel([2], stalls_at={20 + 2 * number: 1.5 for number in range(10)}, stalls_in=place)
    limits = ENTRY % "ceiling: {p50: 2 ms}, soak: 60 s, window: 4 s"
    assert soak(tmp_path, model, limits).verdict == "inconclusive"


def test_a_stall_that_fills_little_of_its_window_is_named_in_the_pass(tmp_path):
    result = result_of(soak(tmp_path, SoakModel([2], stalls_at={3: 2}), ENTRY % "ceiling: {p95: 2 ms}, soak: 60 s"))
    assert (result.outcome, seconds_of(result).seen) == ("pass", 60)
    assert "its longest stall was 2" in result.message


def test_operations_that_are_longer_than_a_window_are_no_stall(tmp_path):
    limits = ENTRY % "ceiling: {p50: 6 s}, soak: 100 s, window: 2 s"
    result = result_of(soak(tmp_path, SoakModel([2], operation=5, noise=0.05), limits))
    assert result.outcome == "pass"
    assert all(outcomes_at(result, second) == {"pass"} for second in range(100))


def test_a_window_with_few_samples_because_they_were_slow_is_not_outnumbered_by_the_next(tmp_path):
    result = result_of(soak(tmp_path, SoakModel([2], operation=0.0002, slowed=(5.9, 8.1, 200)), TAIL))
    assert (result.outcome, outcomes_at(result, 7)) == ("fail", {"fail"})


def test_a_hang_is_noticed_after_the_timeout_and_not_after_the_soak(tmp_path):
    model = SoakModel([2], operation=0.1, stalls_at={100: 10**6})
    result = result_of(soak(tmp_path, model, ENTRY % "ceiling: {p50: 1 s}, soak: 24 h, window: 90 s, timeout: 1 min"))
    assert (result.outcome, model.clock) == ("error", pytest.approx(165, abs=5))


def test_a_killed_soak_has_lost_seconds_and_still_shows_its_windows(tmp_path):
    soak(tmp_path, SoakModel([2], operation=0.01), ENTRY % "ceiling: {p95: 1 s}, soak: 600 s")
    records = records_in(tmp_path)
    written_at = [record["at"] for record in records if record["type"] == "samples"]
    assert np.diff([0, *written_at]).max() < 5
    rewrite(tmp_path, records[: next(place for place, record in enumerate(records) if record.get("at", 0) > 310)])
    result = result_of(judge(tmp_path))
    assert (result.outcome, seconds_of(result).seen) == ("error", pytest.approx(307.5, abs=2.5))
    assert [outcomes_at(result, time) for time in (0, 299, 599)] == [{"pass"}, {"pass"}, {"inconclusive"}]


def a_job(node, start, end):
    return steps_between(start, end), None


JOB = "step_time: {it: {command: x, pattern: '(?P<step>.) (?P<s>.)', budget: {p50: 1 s}, soak: 20 s, window: 2 s}}"
ACCEPTED = {
    "continuous": (SoakModel, {}, TAIL),
    "reduced": (SoakModel, {"operation": 0.0005}, TAIL),
    "each-node": (SoakModel, {}, TAIL.replace("soak", "scope: node, soak")),
    "rails": (SoakModel, {}, ENTRY % "scope: rail, ceiling: {p50: 2 ms}, soak: 20 s, window: 2 s"),
    "peers": (SoakModel, {}, IN_TURNS % "peers"),
    "pairs": (SoakModel, {}, IN_TURNS % "nodes"),
    "halves": (SoakModel, {}, IN_TURNS % "halves"),
    "job": (JobModel, {"output": a_job}, JOB),
}


@pytest.mark.parametrize("kind", ACCEPTED)
def test_accepted_evidence_without_any_one_window_is_not_accepted(tmp_path, monkeypatch, kind):
    """What is left is made to look whole, so that only the count of seconds can notice."""
    monkeypatch.setattr(soaking, "RAW_SAMPLES", 0 if kind == "reduced" else 10**6)
    model, options, thresholds = ACCEPTED[kind]
    assert soak(tmp_path, model([2], rails=2, seed=7, **options), thresholds).verdict == "accept"
    records = records_in(tmp_path)
    assert any("digests" in record for record in records) == (kind == "reduced")
    for window in (0, *random.Random(kind).sample(range(1, 9), 3), 9):
        end = 2 * window + 2 if window < 9 else float("inf")
        removed = [record for record in records if 2 * window <= record.get("at", -1) < end]
        rewrite(tmp_path, _without(removed, records))
        run = judge(tmp_path)
        assert run.verdict == "inconclusive", window
        assert any(each.of == "seconds" for each in result_of(run).shortfalls), window


def _without(removed, records):
    """Takes out those samples and corrects the counts of their flows."""
    lacking = {}
    for record in removed:
        count = len(record["seconds"]) + sum(digest["ranks"][-1] for digest in record.get("digests", ()))
        lacking[record["id"], record["flow"]] = lacking.get((record["id"], record["flow"]), 0) + count
    gone = set(map(id, removed))
    for record in records:
        if record["type"] == "verified":
            yield record | {"samples": record["samples"] - lacking.get((record["id"], record["flow"]), 0)}
        elif id(record) not in gone:
            yield record


@pytest.mark.parametrize(("stall", "verdict"), [(0, "accept"), (14, "inconclusive")])
def test_a_soak_in_format_1_keeps_its_windows_but_not_a_wrong_accept(tmp_path, stall, verdict):
    limits = ENTRY % "ceiling: {p50: 6 s}, soak: 20 s, window: 0.25 s"
    soak(tmp_path, SoakModel([2], operation=0.6, stalls_at={3: stall}), limits)
    run, *rest = ({key: value for key, value in each.items() if key != "since"} for each in records_in(tmp_path))
    rewrite(tmp_path, [run | {"format": 1}, *rest])
    judged = judge(tmp_path)
    assert (judged.verdict, result_of(judged).windows[0].start) == (verdict, 0.5)


@pytest.mark.parametrize(
    ("limit", "factor", "outcome"),
    [
        ("ceiling: {p95: 1.45 ms}", 1, "pass"),
        ("ceiling: {p95: 1.45 ms}", 1.03, "inconclusive"),
        ("ceiling: {p95: 1.45 ms}", 1.2, "fail"),
        ("ceiling: {p99.9: 3 ms}", 1, "pass"),
        ("ceiling: {max: 3 ms}", 2.5, "fail"),
        ("ceiling: {mean: 1.1 ms}", 1, "pass"),
        ("floor: {algbw: 7 KB/s}", 1, "pass"),
        ("floor: {algbw: 7 KB/s}", 1.3, "fail"),
    ],
)
def test_reduced_evidence_decides_each_window_as_the_whole_does(tmp_path, monkeypatch, limit, factor, outcome):
    is_batched = "floor" in limit or "mean" in limit
    limits = ENTRY % f"{limit}, soak: {400 if is_batched else 40} s, window: {100 if is_batched else 10} s"
    slowed = (100, 200, factor) if is_batched else (10, 20, factor)
    results = []
    for raw_samples in (10**6, 0):
        monkeypatch.setattr(soaking, "RAW_SAMPLES", raw_samples)
        run = soak(tmp_path / str(raw_samples), SoakModel([2], noise=0.215, slowed=slowed), limits)
        assert any("digests" in record for record in records_in(run.report.folder)) == (raw_samples == 0)
        results.append(result_of(run))
    whole, reduced = results
    assert (whole.outcome, reduced.outcome, reduced.samples) == (outcome, outcome, whole.samples)
    assert [replace(each, value=0) for each in reduced.windows] == [replace(each, value=0) for each in whole.windows]
    assert reduced.value == pytest.approx(whole.value, rel=1e-9 if "max" in limit or "mean" in limit else 0.04)


@pytest.mark.usefixtures("reduced_at_once")
def test_a_replay_with_other_limits_decides_only_what_the_true_samples_would(tmp_path):
    model = SoakModel([2], noise=0.2)
    soak(tmp_path, model, TAIL)
    true = float(np.quantile(np.concatenate(model.sampled), 0.9))

    def outcome(statistic, seconds):
        return replay(tmp_path, ENTRY % f"ceiling: {{{statistic}: {seconds!r} s}}, soak: 20 s, window: 20 s").outcome

    factors = (0.8, 0.999, 1.001, 1.3)
    assert [outcome("p90", true * each) for each in factors] == ["fail", "inconclusive", "inconclusive", "pass"]
    slowest = float(max(map(max, model.sampled)))
    assert [outcome("max", slowest * each) for each in (1 - 1e-9, 1 + 1e-9)] == ["fail", "pass"]


@pytest.mark.usefixtures("reduced_at_once")
def test_a_replay_with_other_windows_passes_only_if_they_fit_the_digests(tmp_path):
    soak(tmp_path, SoakModel([2]), TAIL)
    assert replay(tmp_path, TAIL.replace("window: 2", "window: 10")).outcome == "pass"
    finer = replay(tmp_path, TAIL.replace("window: 2", "window: 0.3"))
    assert (finer.outcome, "reduced for other windows" in finer.message) == ("inconclusive", True)


@pytest.mark.usefixtures("reduced_at_once")
def test_the_evidence_of_a_soak_does_not_grow_with_its_rate(tmp_path):
    run = soak(
        tmp_path, SoakModel([2], operation=20e-6, noise=0.3), ENTRY % "ceiling: {p95: 1 ms}, soak: 30 s, window: 30 s"
    )
    assert (run.verdict, result_of(run).samples) == ("accept", pytest.approx(1.4e6, rel=0.1))
    samples = [record for record in records_in(tmp_path) if record["type"] == "samples"]
    assert len(json.dumps(samples)) * 24 * 3600 / 30 < 200e6
    assert write_reports(run.report) is None


def test_rails_take_longer_turns_in_a_long_soak(tmp_path, monkeypatch):
    monkeypatch.setattr(soaking, "_TURNS", 10)
    run = soak(tmp_path, SoakModel([2], rails=2), ENTRY % "scope: rail, ceiling: {p95: 2 ms}, soak: 20 s, window: 20 s")
    assert (run.verdict, len(run.trials)) == ("accept", 10)


@pytest.mark.parametrize(
    "damage", [{"ranks": [2, 3]}, {"seconds": [1.0]}, {"total": float("nan")}, {"bursts": [[0, 10**9]]}]
)
@pytest.mark.usefixtures("reduced_at_once")
def test_a_damaged_digest_is_refused(tmp_path, damage):
    soak(tmp_path, SoakModel([2]), ENTRY % "ceiling: {p95: 2 ms}, soak: 4 s, window: 4 s")
    records = records_in(tmp_path)
    next(record for record in records if "digests" in record)["digests"][0].update(damage)
    rewrite(tmp_path, records)
    with pytest.raises(InputError, match="a damaged record"):
        judge(tmp_path)


@pytest.mark.parametrize(
    ("keys", "samples", "is_noted"),
    [("timeout: 2 min", 600, False), ("timeout: 30 s", 300, True), ("timeout: 30 s, min_samples: 200", 200, False)],
)
def test_a_tail_takes_600_samples_or_says_that_they_did_not_fit(tmp_path, keys, samples, is_noted):
    limits = f"step_time: {{it: {{workload: ddp-v1, budget: {{p95: 1 s}}, {keys}}}}}"
    result = result_of(soak(tmp_path, JobModel([2]), limits))
    assert (result.outcome, result.samples) == ("pass", pytest.approx(samples, abs=1))
    assert ("of the default 600 samples" in result.message) == is_noted
    run, *rest = records_in(tmp_path)
    rewrite(tmp_path, [run | {"format": 1}, *rest])
    assert result_of(judge(tmp_path)).met
