"""A node is blamed only where others succeed. One that could not be measured is no such contrast."""

import pytest

from pytest_fabric.cluster.transport.agents import Answer
from pytest_fabric.node.protocol import Failure
from tests.support.simulator.model import Model

RAILS = "bandwidth: {rails: {between: nodes, floor: 300 Gb/s}}\n"
ABSENT = ("survey", Failure("lost", "No route to host"))
OLD_DRIVER = ("start", Failure("torch_newer_than_driver", "torch needs a newer driver"))
ONE_OF_8_CPUS = {"cpu_count": 8, "cpus_allowed": [0]}


class Failing(Model):
    """`failures` has, by node, the request that fails and how."""

    def __init__(self, failures, leaves=(4,), **fields):
        super().__init__(list(leaves), **fields)
        self.failures = failures

    def ask(self, requests):
        answers = super().ask(requests)
        for node, (op, failure) in self.failures.items():
            if node in requests and requests[node].message["op"] == op:
                answers[node] = Answer(failure, 1)
        return answers


def bad_nodes(run):
    return [finding.nodes[0] for finding in run.findings if finding.is_bad_node]


@pytest.mark.parametrize(
    ("fields", "bad"),
    [
        ({"failures": {"n2": ABSENT}}, ["n2"]),
        ({"failures": {"n2": ("survey", Failure("python", "no such file"))}}, []),
        ({"failures": {}, "inventories": {"n2": ONE_OF_8_CPUS}}, []),
    ],
    ids=["absent", "no Python", "short of CPUs"],
)
def test_a_limit_that_all_the_other_nodes_miss_blames_none_of_them(simulate, fields, bad):
    run = simulate(Failing(**fields), "bandwidth: {pcie: {between: host, floor: 1 TB/s}}")
    assert (run.verdict, bad_nodes(run)) == ("reject", bad)


def test_a_cuda_error_on_every_node_that_answers_blames_none_of_them(simulate):
    no_gpu = ("start", Failure("gpu", "No CUDA GPUs are available"))
    run = simulate(Failing({"n1": ABSENT} | dict.fromkeys(["n2", "n3", "n4"], no_gpu)), RAILS)
    assert (run.verdict, {"n2", "n3", "n4"}.intersection(bad_nodes(run))) == ("reject", set())


@pytest.mark.parametrize(("driver", "verdict", "bad"), [("535.1", "reject", ["n2"]), ("580.1", "inconclusive", [])])
def test_a_torch_that_fails_on_one_node_blames_it_only_if_its_driver_differs(simulate, driver, verdict, bad):
    run = simulate(Failing({"n2": OLD_DRIVER}, inventories={"n2": {"driver": driver}}), RAILS)
    assert (run.verdict, bad_nodes(run)) == (verdict, bad)


def test_a_node_whose_groups_hang_for_want_of_its_rdma_devices_is_not_blamed(simulate):
    port = {"name": "mlx5_0:1", "physical": "0", "state": "ACTIVE", "distances": ["PIX"], "can_open": False}
    run = simulate(Model([6], inventories={"n2": {"ports": [port]}}, hanging={"n2"}), RAILS)
    assert (run.verdict, run.causes) == ("inconclusive", [("environment", "n2")])
    assert "/dev/infiniband" in run.findings[0].hint


def test_a_shortage_that_does_not_slow_the_others_does_not_excuse_a_slow_node(simulate):
    model = Model([6], inventories={f"n{number}": ONE_OF_8_CPUS for number in range(1, 7)})
    run = simulate(model.slow_node("n5", 0.1), RAILS)
    assert (run.verdict, bad_nodes(run)) == ("reject", ["n5"])


def test_gpus_that_the_tenant_hid_do_not_make_a_node_the_odd_one(simulate):
    hidden = {"gpus": [{"uuid": "GPU-a", "name": "H100"}], "hidden_gpus": ["H100"]}
    run = simulate(Model([4], rails=2, inventories={"n2": hidden}), "topology: {identical_nodes: true}")
    assert (run.verdict, bad_nodes(run)) == ("reject", [])


def test_trays_that_reach_their_own_rack_over_nvlink_are_not_blamed_for_it(simulate):
    both = [{"transport": "MNNVL", "gpudirect": False}, {"transport": "IB", "nic": "mlx5_0:1", "gpudirect": True}]
    model = Model([4], channels={(node, 0): both for node in ("n1", "n2", "n3")})
    run = simulate(model, RAILS.replace("Gb/s", "Gb/s, transport: IB"))
    assert (run.verdict, run.causes) == ("reject", [("environment", "n1", "n2", "n3")])
    assert "NCCL_MNNVL_ENABLE" in run.findings[0].hint
