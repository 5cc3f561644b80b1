"""Spare workers start a long scan's next groups beside the current ones, and must never disturb or misplace blame."""

from collections import Counter
from dataclasses import dataclass, field

import pytest

from pytest_fabric.checks.devices import CPU, CUDA
from pytest_fabric.checks.measurements import Load, Measurement
from pytest_fabric.cluster.measure import waves
from pytest_fabric.cluster.spares import spare_pools_for
from pytest_fabric.cluster.transport.agents import Answer
from pytest_fabric.node.protocol import Failure
from tests.support.simulator.clock import Clocked, Costs
from tests.support.simulator.model import Model

RAILS = "bandwidth:\n  rails: {between: nodes, floor: 300 Gb/s}\n"


@pytest.fixture(autouse=True)
def spares_for_any_scan(monkeypatch):
    monkeypatch.setattr(waves, "spare_pools_for", lambda *_: 2)


@dataclass
class Watched(Model):
    """Keeps track of the pools as the agents would, and refuses to time anything while another pool is at work."""

    fails: object = None
    """Called with a node, a pool, a request's op and its method. Gives a Failure, or None."""
    pools: set = field(default_factory=set)
    posted: set = field(default_factory=set)
    trials: Counter = field(default_factory=Counter)

    def ask(self, requests):
        answers = super().ask(requests)
        for node, request in requests.items():
            op, pool = request.message["op"], request.message.get("pool", "main")
            method = next((call["method"] for _, call in request.message.get("calls", ())), None)
            if failure := self.fails and self.fails(node, pool, op, method):
                answers[node] = Answer(failure, 1)
            if method in ("prepare", "sample"):
                assert not self.posted
                self.trials[pool] += method == "prepare"
            assert op == "start" or not method or (node, pool) in self.pools
            if op == "start":
                self.pools.add((node, pool))
            if op == "post":
                self.posted.add((node, pool))
            has_ended = op == "stop" or isinstance(answers[node].value, Failure)
            if has_ended or op == "collect":
                self.posted.discard((node, pool))
            if has_ended:
                self.pools.discard((node, pool))
        return answers


def test_three_rounds_share_one_start_and_the_spares_end_with_the_scan(simulate):
    model = Watched([10], rails=2)
    clock = Clocked(model, Costs(group_start=3))
    run = simulate(clock, RAILS)
    assert (run.verdict, run.waves) == ("accept", {"first": 9})
    assert clock.spent["starting groups"] == pytest.approx(3 * 3, abs=0.1)
    assert model.trials["main"] == model.trials["spare 0"] == model.trials["spare 1"]
    assert {pool for _, pool in model.pools} == {"main"}


def test_faults_are_found_whichever_workers_meet_them(simulate):
    model = Watched([4, 4], rails=2).slow_node("n3", 0.5, rails=[1]).slow_pair("n2", "n8", 0.5)
    assert simulate(model, RAILS).causes == [("node", "n3"), ("pair", "n2", "n8")]


def test_a_node_that_hangs_costs_no_more_time_than_without_spares(simulate, monkeypatch):
    def run():
        clock = Clocked(Watched([10], hanging={"n4"}))
        return simulate(clock, RAILS), clock

    with_spares, clock = run()
    monkeypatch.setattr(waves, "spare_pools_for", lambda *_: 0)
    without, plain_clock = run()
    assert with_spares.causes == without.causes == [("unmeasured", "n4")]
    assert clock.starts == plain_clock.starts
    assert clock.spent["failures"] < plain_clock.spent["failures"] + 15
    assert clock.trials["spare 0"] > 0


def test_a_node_that_is_lost_while_groups_start_restarts_only_its_partner(simulate):
    lost = set()

    def fails(node, pool, op, method):
        if (node, op, method) == ("n4", "collect", "join"):
            lost.add(node)
        return Failure("lost", "the connection closed") if node in lost else None

    model = Watched([10], fails=fails)
    run = simulate(model, RAILS)
    assert run.causes == [("unmeasured", "n4")]
    assert [node for node, starts in model.starts.items() if starts > 1] == ["n7"]  # Its partner in that round.
    assert min(model.trials.values()) > 10


@pytest.mark.parametrize(
    "failing", [("start", "open_device"), ("call", "host_store"), ("post", "join"), ("collect", "join")]
)
@pytest.mark.parametrize("nodes", [{"n2"}, {f"n{number}" for number in range(1, 7)}], ids=["one", "all"])
def test_spares_that_cannot_start_count_against_nobody(simulate, failing, nodes):
    def fails(node, pool, op, method):
        return (
            Failure("exception", "out of memory")
            if node in nodes and pool != "main" and (op, method) == failing
            else None
        )

    model = Watched([6], fails=fails)
    run = simulate(model, RAILS)
    assert (run.verdict, run.findings, run.waves) == ("accept", [], {"first": 5})
    assert {pool for _, pool in model.pools} == {"main"}


def test_only_a_long_quiet_scan_on_gpus_gets_spares():
    scan = Measurement(probe="message", scope="pairs", under="quiet")
    assert [spare_pools_for(scan, rounds, CUDA) for rounds in (16, 63)] == [0, 2]
    assert spare_pools_for(scan, 127, CPU) == 0
    assert spare_pools_for(scan.model_copy(update={"load": Load()}), 63, CUDA) == 0


FORCING_SPARES = """
from pytest_fabric.cluster import spares
from pytest_fabric.cluster.measure import waves

call = spares.SparePool.call

def noting(pool, jobs, op="call"):
    with open("methods.txt", "a") as file:
        print(*{each["method"] for job in jobs.values() for each in job.calls.values()}, file=file)
    return call(pool, jobs, op)

spares.SparePool.call = noting
waves.Spares = lambda count, *others: spares.Spares(2, *others)
"""


@pytest.mark.process
@pytest.mark.slow
def test_real_spare_workers_measure_their_rounds(project):
    methods = project.write("conftest.py", FORCING_SPARES).with_name("methods.txt")
    thresholds = "{device: cpu, bandwidth: {rails: {between: nodes, size: 64 KiB, floor: 1 Mb/s}}}"
    run = project.fabric("--fabric-rehearse=5", thresholds=thresholds)
    assert (run.verdict, run.records("aborted"), len(run.records("workers"))) == ("smoke", [], 5), run.output
    assert len(run.records("verified")) == 2 * len(run.records("measurement")) >= 20
    # Three of the five rounds, each in two directions.
    assert methods.read_text().split().count("prepare") >= 6
