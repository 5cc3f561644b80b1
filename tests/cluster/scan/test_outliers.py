"""A `spread` with no floor, and floors that are shares of the rated speed, on modelled clusters of 400 Gb/s links."""

import random

import pytest

from pytest_fabric.errors import InputError
from pytest_fabric.report.hosts import bad_nodes, fold
from tests.support.simulator.model import Model

NODES = "bandwidth: {a: {between: nodes, spread: 25%}}"
PEERS = "bandwidth: {a: {between: peers, spread: 25%}}"
HOST = "bandwidth: {a: {between: host, spread: 25%}}"
SUMS = "collectives: {a: {op: all_reduce, size: 1 GiB, scope: %s, spread: 25%%}}"
RATED = "bandwidth: {a: {between: %s, floor: 75%%}}"


def on_every_node(model, **inventory):
    model.inventories = {node: dict(inventory) for node in model.nodes}
    return model


def ports(count, rate=50e9, **fields):
    return [{"name": f"p{n}", "physical": f"p{n}", "state": "ACTIVE", "rate": rate, **fields} for n in range(count)]


class Copies(Model):
    """`share` gives each copy's share of the full rate, from its node and its flow's name."""

    def with_shares(self, share):
        self._share = share
        return self

    def _times(self, members):
        times = super()._times(members)
        return {
            member: {flow: seconds / self._share(member[0], flow) for flow, seconds in flows.items()}
            for member, flows in times.items()
        }


@pytest.mark.parametrize(
    ("model", "causes", "rail"),
    [
        (Model([4]).slow_node("n3", 0.5), [("node", "n3")], 0),
        (Model([3]).slow_node("n1", 0.5), [("node", "n1")], 0),
        (Model([4], rails=2).slow_node("n2", 0.5, rails=[1]), [("node", "n2")], 1),
        (Model([5]).slow_pair("n2", "n4", 0.5), [("pair", "n2", "n4")], 0),
        (Model([2], rails=4).slow_node("n2", 0.5, rails=[3]), [("pair", "n1", "n2")], 3),
    ],
)
def test_a_spread_alone_names_the_slow_node_rail_or_pair(simulate, model, causes, rail):
    run = simulate(model, NODES)
    assert (run.verdict, run.causes, run.findings[0].rail) == ("reject", causes, rail)
    assert run.results["a-spread-quiet"].confidence == 0.95


@pytest.mark.parametrize("thresholds", [NODES, SUMS % "pairs", PEERS, SUMS % "node"])
@pytest.mark.parametrize("slow", [1, 4, 6])
def test_slow_nodes_do_not_drag_the_reference_down(simulate, thresholds, slow):
    model = Model([8], rails=2, noise=0.02, variation=0.05, seed=slow)
    names = sorted(random.Random(slow).sample(model.nodes, slow))
    for node in names:
        model.slow_node(node, 0.6).slow[node, "inside"] = 0.6
    run = simulate(model, thresholds)
    assert (run.verdict, bad_nodes(run.report)) == ("reject", fold(names))


def test_one_node_that_is_faster_than_many_blames_none_of_them(simulate):
    assert simulate(Model([8], rails=2, slow={("n1", "inside"): 2}), PEERS).verdict == "accept"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("thresholds", [NODES, PEERS])
def test_noise_on_healthy_nodes_is_sampled_until_it_passes(simulate, thresholds, seed):
    run = simulate(Model([2, 2], rails=2, noise=0.15, variation=0.1, stalls=0.02, seed=seed), thresholds)
    assert (run.verdict, run.findings) == ("accept", [])


@pytest.mark.parametrize(("share", "verdict"), [(0.77, "accept"), (0.71, "reject")])
@pytest.mark.parametrize(("thresholds", "purpose"), [(NODES, "alone"), (PEERS, "again")])
def test_a_node_near_the_floor_is_retested_until_it_is_decided(simulate, thresholds, purpose, share, verdict):
    model = Model([4], rails=2, noise=0.04, slow={("n2", "inside"): share}).slow_node("n2", share)
    run = simulate(model, thresholds)
    assert (run.verdict, bad_nodes(run.report)) == (verdict, "n2" if verdict == "reject" else "")
    assert any(each.purpose == purpose and "n2" in each.nodes for each in run.trials)


def test_a_figure_that_stays_undecided_is_no_pass(simulate):
    model = Model([4], rails=2, noise=0.05, slow={("n2", "inside"): 0.75})
    run = simulate(model, PEERS.replace("25%", "25%, timeout: 10 s"))
    assert (run.verdict, run.findings) == ("inconclusive", [])
    assert "Undecided: n2 GPU" in run.results["a-spread-quiet"].message


@pytest.mark.parametrize(
    ("model", "thresholds"),
    [
        (Model([2], rails=2).slow_node("n2", 0.5), NODES),
        (Model([1], rails=2, slow={("n1", "inside"): 0.5}), PEERS),
        (Model([1]), HOST),
    ],
)
def test_too_few_peers_are_said_and_prove_nothing(simulate, model, thresholds):
    run = simulate(model, thresholds)
    assert (run.verdict, run.findings) == ("inconclusive", [])
    assert "too few peers to tell who is slow" in run.results["a-spread-quiet"].message
    assert simulate(model, thresholds.replace("spread", "floor: 1 Gb/s, spread")).verdict == "accept"


def test_a_slow_gpu_is_named(simulate):
    model = Copies([2], rails=4).with_shares(lambda node, flow: 0.5 if node == "n2" and "3" in flow else 1)
    [finding] = simulate(model, PEERS).findings
    assert (finding.kind, finding.nodes, finding.gpu) == ("node", ["n2"], 3)


def test_a_gpu_that_is_slow_on_every_node_blames_no_node(simulate):
    run = simulate(Copies([3], rails=4).with_shares(lambda node, flow: 0.5 if "3" in flow else 1), PEERS)
    assert (run.verdict, run.causes) == ("reject", [("environment", "n1", "n2", "n3")])


def links(of_pair, gpus=4):
    return [[None if a == b else of_pair({a, b}) for b in range(gpus)] for a in range(gpus)]


def test_only_like_paths_are_compared(simulate):
    def bridged(ends):
        return "NV12" if ends in ({0, 1}, {2, 3}) else "SYS"

    def share(node, flow):
        return 1 if bridged(set(map(int, flow.split(">")))) == "NV12" else 0.1

    model = on_every_node(Copies([3], rails=4).with_shares(share), gpu_links=links(bridged))
    assert simulate(model, PEERS).verdict == "accept"
    # A node that has lost its bridges is still compared with those that have them.
    model.inventories["n2"] = {"gpu_links": links(lambda ends: "SYS")}
    model.with_shares(lambda node, flow: 0.1 if node == "n2" else share(node, flow))
    assert simulate(model, PEERS).causes == [("node", "n2")]

    to_host = Copies([2], rails=2).with_shares(lambda node, flow: 0.6 if flow.endswith("host") else 1)
    assert simulate(to_host, HOST).verdict == "accept"
    one_port = Model([4], rails=2, slow={(f"n{number}", "bus"): 1 for number in range(1, 5)})
    assert simulate(one_port, NODES).verdict == "accept"


def test_a_gpu_without_its_nvlinks_is_no_design(simulate):
    model = Copies([1], rails=4).with_shares(lambda node, flow: 0.1 if "3" in flow else 1)
    [finding] = simulate(
        on_every_node(model, gpu_links=links(lambda ends: "SYS" if 3 in ends else "NV18")), PEERS
    ).findings
    assert (finding.nodes, finding.gpu) == (["n1"], 3)


@pytest.mark.parametrize("between", ["nodes", "halves"])
def test_a_share_of_the_rated_speed_catches_what_all_nodes_share(simulate, between):
    healthy = simulate(on_every_node(Model([4], rails=2), ports=ports(2)), RATED % between)
    result = healthy.results["a-quiet"]
    assert (healthy.verdict, result.limit) == ("accept", 37.5e9)
    assert result.required == ">= 300 Gb/s (75% of the rated 400 Gb/s)"
    assert simulate(on_every_node(Model([4], rails=2, rate=25e9), ports=ports(2)), RATED % between).verdict == "reject"


def test_a_degraded_port_does_not_lower_its_nodes_floor(simulate):
    model = on_every_node(Model([4], rails=2).slow_node("n1", 0.5), ports=ports(2))
    model.inventories["n1"] = {"ports": ports(2, 25e9)}
    assert simulate(model, RATED % "nodes").causes == [("node", "n1")]


def test_gpus_that_share_a_port_divide_its_rated_speed_only_when_all_send(simulate):
    model = on_every_node(Model([3], rails=2, slow={(f"n{n}", "bus"): 1 for n in (1, 2, 3)}), ports=ports(1))
    assert simulate(model, RATED % "nodes").verdict == "accept"
    assert simulate(model.slow_node("n2", 0.6), RATED % "nodes").causes == [("node", "n2")]
    assert simulate(on_every_node(model, ports=ports(2)), RATED % "nodes").results["a-quiet-n1"].outcome != "pass"


@pytest.mark.parametrize(("between", "floor"), [("host", 0.75 * 16 * 4e9 * 128 / 130), ("peers", 0.75 * 2 * 25e9)])
def test_copies_are_held_to_the_best_nodes_links(simulate, between, floor):
    model = Model([2], rails=2, slow={("n2", "inside"): 0.5})
    for node, width, link in (("n1", 16, "NV2"), ("n2", 8, "NV1")):
        gpu = {"name": "H100", "pcie_max_generation": 5, "pcie_max_width": width, "nvlink_speed": 25e9}
        gpus = [gpu | {"uuid": f"{node}{index}", "bus_id": str(index)} for index in range(2)]
        model.inventories[node] = {"gpus": gpus, "gpu_links": [[None, link], [link, None]]}
    run = simulate(model, RATED % between)
    assert (run.unmet, run.results["a-quiet-n2"].limit) == ({"a-quiet-n2": "fail"}, pytest.approx(floor))


@pytest.mark.parametrize("between", ["nodes", "host", "peers"])
def test_a_share_of_an_unknown_speed_is_an_error(simulate, between):
    run = simulate(Model([3], rails=2), RATED % between)
    result = run.results["a-quiet-n1"]
    assert (run.verdict, result.outcome, result.limit) == ("inconclusive", "error", None)
    assert "75% of the rated speed, and no node shows" in result.message


@pytest.mark.parametrize(
    ("thresholds", "message"),
    [
        ("bandwidth: {a: {between: nodes}}", "needs the key `floor` or `spread`"),
        ("bandwidth: {a: {between: halves, spread: 10%}}", "needs the key `floor`"),
        ("bandwidth: {a: {between: nodes, floor: 120%}}", "at most 100%"),
        ("bandwidth: {a: {between: nodes, floor: 0%}}", "greater than zero"),
        ("bandwidth: {a: {between: nodes, spread: 10%, soak: 1 h}}", "soak: is judged by the entry's floor"),
        ("{device: cpu, bandwidth: {a: {between: host, floor: 75%}}}", "no rated speed"),
    ],
)
def test_limits_that_could_check_nothing_are_refused(simulate, thresholds, message):
    with pytest.raises(InputError, match=message):
        simulate(Model([3]), thresholds)


def test_rails_timed_singly_do_not_raise_the_floor_of_those_that_share_an_unseen_link(simulate):
    buses = {(f"n{number}", "bus"): 0.5 if number == 2 else 1 for number in range(1, 5)}
    assert simulate(Model([4], rails=4, slow=buses), NODES).causes == [("node", "n2")]
