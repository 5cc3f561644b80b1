"""The example in docs/guide/compare.md, on real traffic."""

import json

import pytest

from tests.lab.placements import compare, measure
from tests.lab.scenarios import unmet


def test_the_placement_that_is_cheaper_by_the_hour_loses_on_work_per_dollar(project):
    runs = measure(project)
    for run in runs.values():
        assert (run.status, run.verdict) == (0, "accept"), run.output
    assert unmet(runs["two-leaves"])["rails-quiet"] == "fail"

    done = compare(project, "--json", capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["cheapest"] == report["fastest"] == report["choice"] == ["one-leaf"]
    near, far = report["ranked"]
    assert far["assumed"]["node_hour"] < near["assumed"]["node_hour"]
    assert far["work_per_cost"] < near["work_per_cost"]
    assert far["network_wait_cost"] > near["network_wait_cost"]
    assert far["break_even"]["node_hour"] < far["assumed"]["node_hour"]
    for run in (near, far):
        measured = run["measured"]
        assert (measured["nodes"], measured["ranks"], measured["tokens_per_step"]) == (2, 2, 2 * 4 * 32)
        stepping = report["job"]["work"] / measured["tokens_per_step"] * measured["mean_step"]["value"]
        nodes_and_storage = 2 * run["assumed"]["node_hour"] + 500 * 0.10 / 730
        assert run["cost_by_phase"]["steps"] == pytest.approx(stepping / 3600 * nodes_and_storage, rel=0.01)
