import math

import numpy as np
import pytest
from scipy.stats import binom

CHEAP = "node_hour: $1"


def noisy(seed, mean=1.0):
    return np.random.default_rng(seed).normal(mean, 0.1, 200).tolist()


def test_a_case_worked_out_by_formula(desk):
    desk.record("fast", [0.5] * 40, ranks=4, compute=0.4)
    desk.record("slow", [1.0] * 40, ranks=4, compute=0.4)
    desk.job(
        "work: 72M tokens\ndeadline: 12 h",
        fast="gpu_hour: $2.50, network_hour: $3, network_fee: $40, setup: 30 min, billing_increment: 1 h,"
        "egress: {size: 2 TB, per_gb: $0.05}, storage: {size: 7.3 TB, per_gb_month: $0.10, fee: $6}",
        slow="node_hour: 12 USD, egress: $10",
    )
    report = desk.json("slow", "fast")
    fast, slow = report["ranked"]
    # 72,000 steps. `fast` takes 0.5 + 10 h, billed as 11, at 8 x 2.50 + 3 + 1 = $24 an hour. `slow` takes 20 h.
    items = {"compute": 11 * 20, "network": 11 * 3 + 40, "egress": 100, "storage": 11 + 6}
    phases = {"setup": 12, "steps": 240, "checkpoints": 0, "failures": 0, "rounding": 12, "fixed": 146}
    assert (fast["cost_by_item"], fast["cost_by_phase"]) == (pytest.approx(items), pytest.approx(phases))
    assert fast["cost"] == pytest.approx({"value": 410, "low": 410, "high": 410})
    assert (fast["work_per_cost"], slow["work_per_cost"]) == pytest.approx((72e6 / 410, 72e6 / 490))
    assert [run["p95_completion"]["value"] / 3600 for run in (fast, slow)] == pytest.approx([10.5, 20])
    assert (fast["network_wait_cost"], slow["network_wait_cost"]) == pytest.approx((0.2 * 240, 0.6 * 480))
    assert (fast["break_even"], slow["break_even"]) == (None, {"node_hour": pytest.approx((410 - 10) / (2 * 20))})
    assert (fast["meets_deadline"], slow["meets_deadline"], report["choice"]) == (True, False, ["fast"])
    assert slow["assumed"] == {"node_hour": 12, "egress.fee": 10}
    text = desk.text("slow", "fast")
    assert "slow would break even with fast at 10.00 USD a node-hour; it asks 12 USD." in text
    assert "measured: 8 ranks on 2 nodes, 40 samples with a mean step of 500 ms, 1,000 tokens a step, 20%" in text
    assert "assumed:  node_hour 12 USD, egress.fee $10\n  not given, so taken as none: network_hour," in text


def test_failures_cost_what_the_formula_says(desk):
    desk.record("a")
    failures = "failures: {mtbf: 5 h, checkpoint_interval: 1 h, checkpoint_time: 6 min, restart: 30 min}"
    desk.job("work: 360k steps", a=f"{CHEAP}, {failures}")
    [run] = desk.json("a")["ranked"]
    hours = 5 * math.exp(0.5 / 5) * (99 * math.expm1(1.1 / 5) + math.expm1(1 / 5))
    assert run["cost"]["value"] == pytest.approx(2 * hours, rel=0.002)
    assert run["cost_by_phase"]["failures"] == pytest.approx(2 * (hours - 109.9), rel=0.01)
    assert run["p95_completion"]["value"] > 1.05 * run["p50_completion"]


def test_p95_completion_is_not_steps_times_the_p95_step(desk):
    desk.record("a", (1.0 + 2 * (np.random.default_rng(1).permutation(4000) < 400)).tolist())
    desk.job("work: 200 steps", a=CHEAP)
    [run] = desk.json("a")["ranked"]
    assert run["p95_completion"]["value"] == pytest.approx(200 + 2 * binom.ppf(0.95, 200, 0.1), abs=3)


def test_each_simulated_duration_is_billed_by_itself(desk):
    steps = np.array(noisy(1))
    desk.record("a", (steps / steps.mean()).tolist())
    desk.job(a=f"{CHEAP}, billing_increment: 1 h")
    [run] = desk.json("a")["ranked"]
    # The job takes an hour on average, so half of the trials pay for a second one.
    assert (run["cost"]["value"], run["p95_cost"]) == pytest.approx((3, 4), rel=0.02)


def test_a_gap_within_the_noise_is_a_tie_however_long_the_job(desk):
    for name, steps in {"a": noisy(1), "b": noisy(2), "c": noisy(3, 1.1)}.items():
        desk.record(name, steps)
    desk.job("work: 500M steps\ndeadline: 2000 weeks", a=CHEAP, b=CHEAP, c=CHEAP)
    report = desk.json("a", "b", "c")
    assert [(run["cost_rank"], run["time_rank"]) for run in report["ranked"]] == [(1, 1), (1, 1), (3, 3)]
    assert len({run["cost"]["value"] for run in report["ranked"]}) == 3
    assert sorted(report["choice"]) == ["a", "b"]
    assert desk.json("c", "b", "a") == report
    assert desk.text("b", "c", "a").count("a tie between a and b.") == 3


def test_bad_luck_with_failures_does_not_hide_a_lower_price(desk):
    failures = "failures: {mtbf: 2 h, checkpoint_interval: 1 h, restart: 10 min}"
    desk.record("a")
    desk.record("b")
    desk.job(a=f"node_hour: $1.03, {failures}", b=f"{CHEAP}, {failures}")
    report = desk.json("a", "b")
    assert (report["cheapest"], report["fastest"]) == (["b"], ["b", "a"])


def test_the_deadline_can_rule_out_the_cheapest_or_all(desk):
    desk.record("slow")
    desk.record("fast", [0.5] * 40)
    for deadline, status, choice in (("1 h", 0, ["slow"]), ("59 min", 0, ["fast"]), ("29 min", 1, [])):
        desk.job(f"work: 3600 steps\ndeadline: {deadline}", slow=CHEAP, fast="node_hour: $5")
        report = desk.json("slow", "fast", status=status)
        assert (report["cheapest"], report["choice"]) == (["slow"], choice)
    assert "No run finishes within 29 min at p95." in desk.text("slow", "fast", status=1)


def test_no_hourly_price_makes_up_for_fixed_fees(desk):
    desk.record("a")
    desk.record("b")
    desk.job(a=CHEAP, b="gpu_hour: $0.10, network_fee: $2")
    assert desk.json("a", "b")["ranked"][1]["break_even"] == {"gpu_hour": None}
    assert "b cannot break even with a" in desk.text("a", "b")


@pytest.mark.parametrize(
    ("work", "terms"),
    [("1e18", CHEAP), ("1M", f"{CHEAP}, failures: {{mtbf: 1 s, checkpoint_interval: 1 day, restart: 1 day}}")],
)
def test_a_job_that_never_finishes(desk, work, terms):
    desk.record("a")
    desk.job(f"work: {work} steps", a=terms)
    assert "Not ranked: a: it never finishes" in desk.text("a", status=1)
