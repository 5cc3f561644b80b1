"""The first sentence of a finding ends a run's output, so it must name the culprit, its figure and the limit."""

import pytest

from pytest_fabric.cluster.transport.agents import Answer
from pytest_fabric.node.protocol import Failure
from tests.report.reading import simulated
from tests.support.simulator.model import Model

COPIES = "bandwidth: {copies: {between: peers, %s}}"
REFUSED = "ssh exited with status 255: Connection refused"


class WithAbsentNodes(Model):
    absent = ()

    def ask(self, requests):
        answers = super().ask({node: request for node, request in requests.items() if node not in self.absent})
        return answers | {node: Answer(Failure("lost", REFUSED), 1) for node in requests if node in self.absent}


def first_sentences(model, thresholds, folder):
    return [finding.message.partition(". ")[0] for finding in simulated(model, thresholds, folder).judgement.findings]


def test_a_node_that_is_slow_inside_is_named_with_its_figure_and_the_floor(tmp_path):
    model = Model([3], rails=2, noise=0, slow={("n2", "inside"): 0.5})
    [sentence] = first_sentences(model, COPIES % "floor: 40 GB/s", tmp_path)
    assert sentence.startswith("n2 fails bandwidth.copies: median bandwidth is 25 GB/s from GPU ")
    assert "required at least 40 GB/s" in sentence


def test_a_limit_that_no_node_meets_comes_with_one_nodes_figure(tmp_path):
    [sentence] = first_sentences(Model([3], rails=2, noise=0), COPIES % "floor: 60 GB/s", tmp_path)
    assert sentence.startswith("No node meets bandwidth.copies: on n1, median bandwidth is 50 GB/s ")
    assert "required at least 60 GB/s" in sentence


def test_each_node_that_lags_the_median_gets_its_own_figure(tmp_path):
    model = Model([5], rails=2, noise=0, slow={("n2", "inside"): 0.5, ("n4", "inside"): 0.7})
    assert first_sentences(model, COPIES % "floor: 1 GB/s, spread: 20%", tmp_path) == [
        f"{node} fails bandwidth.copies: GPU 0 -> GPU 1 runs at {figure} below the median of 50 GB/s; "
        "required at most 20% below."
        for node, figure in {"n2": "25 GB/s, 50.0%", "n4": "35 GB/s, 30.0%"}.items()
    ]


def test_a_node_that_differs_is_named_with_the_key_and_both_values(tmp_path):
    model = Model([3], inventories={"n3": {"driver": "535.2"}})
    assert first_sentences(model, "topology: {identical_nodes: true}", tmp_path) == [
        "n3 fails topology.identical_nodes: driver: 2 nodes have 580.1, n3 has 535.2."
    ]


@pytest.mark.parametrize(
    ("absent", "sentence"),
    [
        (["n3"], f"n3 could not be reached: {REFUSED}."),
        (["n1", "n2", "n3"], f"None of the 3 nodes could be used: on n1, {REFUSED}"),
    ],
)
def test_absent_nodes_are_named_with_the_cause(tmp_path, absent, sentence):
    model = WithAbsentNodes([3], rails=2)
    model.absent = absent
    assert first_sentences(model, COPIES % "floor: 1 GB/s", tmp_path) == [sentence]
