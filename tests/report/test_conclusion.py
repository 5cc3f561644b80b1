"""The last lines of a run name the culprit, its figure and the limit, and count the nodes."""

import json
import re

import pytest

from pytest_fabric.report.conclusion import conclusion
from pytest_fabric.report.summary import summary_json
from pytest_fabric.report.terminal import terminal_lines
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import judge, measure

THRESHOLDS = """
    name: Order 12
    bandwidth:
      rails: {between: nodes, floor: 300 Gb/s}
      cut: {between: halves, floor: 300 Gb/s}
"""


@pytest.fixture
def report_of(tmp_path):
    return lambda model, limits=THRESHOLDS: judge(tmp_path, measure(model, limits, tmp_path, switches=True)).report


def test_a_healthy_run_only_counts_its_nodes_and_shows_the_name_of_its_thresholds(report_of):
    report = report_of(Model([4, 4]))
    *_, (count, _), (verdict, _) = terminal_lines(report)
    assert conclusion(report) == [count] == ["All 8 nodes passed."]
    assert '"Order 12"' in verdict
    assert json.loads(summary_json(report))["name"] == "Order 12"


@pytest.mark.parametrize(
    ("model", "culprits", "count"),
    [
        (Model([4, 4]).slow_node("n3", 0.25), ["n3"], "7 of 8 nodes passed; 1 failed."),
        (Model([4, 4]).slow_pair("n1", "n2", 0.25), ["n1", "n2"], "All 8 nodes passed their own checks."),
        (Model([4, 4]).slow_uplink(0, 1), [], "All 8 nodes passed their own checks."),
    ],
    ids=["node", "pair", "uplink"],
)
def test_a_miss_is_told_with_its_figure_and_its_limit(report_of, model, culprits, count):
    problem, counted = conclusion(report_of(model))
    assert all(culprit in problem for culprit in culprits)
    assert re.search(r"\b(9\d|10\d)(\.\d+)? Gb/s", problem)
    assert "300 Gb/s" in problem
    assert counted == count


def test_many_problems_are_cut_short(report_of):
    model = Model([16])
    for node in model.nodes[:5]:
        model.slow_node(node, 0.25)
    *problems, more, count = conclusion(report_of(model))
    assert (len(problems), more) == (3, "Not repeated here: 2 more problems.")
    assert count == "11 of 16 nodes passed; 5 failed."


def test_a_miss_that_no_finding_explains_is_told_too(report_of):
    limits = "collectives: {all: {op: all_reduce, size: 1 GiB, scope: cluster, floor: {busbw: 9 TB/s}}}"
    problem, _ = conclusion(report_of(Model([4]), limits))
    assert problem.startswith("collectives.all: ")
    assert "9 TB/s" in problem
