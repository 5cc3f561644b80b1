"""Too few CPUs, and RDMA devices that cannot be opened, are the tenant's set-up and blame no node."""

from dataclasses import replace

import pytest
from pynvml import NVML_ERROR_NO_PERMISSION

from pytest_fabric.checks.checks import NO_LIMIT, PathCheck, TimedCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Gpu, Inventory, Port
from pytest_fabric.judge.findings.environment import environment_findings
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.shortage_effects import affected_nodes, unless_caused_by_shortage
from tests.support.hardware import scenarios

ONE_CPU = {"cpus_allowed": [0]}
GIB = 2**30
MEASUREMENTS = {
    name: Measurement(under="quiet", **fields)
    for name, fields in {
        "rails": {"probe": "message", "scope": "pairs", "size": GIB},
        "cluster": {"probe": "collective", "scope": "cluster", "size": GIB},
        "latency": {"probe": "collective", "scope": "node", "size": 8},
        "step time": {"probe": "training", "scope": "node", "timing": "each"},
        "host copies": {"probe": "copy", "scope": "node", "between": "host", "size": GIB},
        "peer copies": {"probe": "copy", "scope": "node", "between": "peers", "size": GIB},
        "nvlink": {"probe": "collective", "scope": "node", "size": GIB},
    }.items()
}
RAILS = MEASUREMENTS["rails"]


def ports(*closed, **changes):
    """Two rails, and a storage port."""
    usual = {"state": "ACTIVE", "rate": 50e9, "link_layer": "InfiniBand"} | changes
    distances = (["PIX", "SYS"], ["SYS", "PIX"], ["NODE", "SYS"])
    return [
        Port(name=f"mlx5_{number}:1", physical=str(number), can_open=number not in closed, distances=near, **usual)
        for number, near in enumerate(distances)
    ]


def cluster(device="cuda", nodes=3, env=None, **second):
    """Each node has 8 CPUs and two ranks. `second` is what differs on n2."""
    names = [f"n{number + 1}" for number in range(nodes)]
    evidence = Evidence(records.RunStart(version="0", device=device, nodes=names, env=env or {}))
    usual = {"gpus": [Gpu(cpus=[0, 1, 2, 3]), Gpu(cpus=[4, 5, 6, 7])], "ports": ports()}
    usual |= {"cpu_count": 8, "cpus_allowed": list(range(8))}
    for name in names:
        inventory = Inventory(**usual | (second if name == "n2" or nodes == 1 else {}))
        evidence.add(records.Survey(node=name, inventory=inventory))
        evidence.add(records.WorkersStart(node=name, ranks=[records.Rank(pid=1, torch="2.8")] * 2))
    return evidence


def miss(evidence, measurement, *places, node=None):
    """A failed result, with one trial that missed on each of those groups of nodes."""
    trials = []
    for place in places:
        trials.append(len(evidence.trials))
        evidence.add(records.TrialStart(id=trials[-1], measurement=measurement, nodes=place, ranks=2, wave=0))
    common = {"family": "bandwidth", "test": "test_floor", "name": "a", "timeout": 1}
    check = TimedCheck(**common, node=node, measurement=measurement, limit=NO_LIMIT)
    return Result(check, "fail", "it is 1 GB/s", trials=trials)


def path_miss(node):
    common = {"family": "bandwidth", "test": "test_path", "name": "a", "timeout": 1, "measurement": RAILS}
    check = PathCheck(**common, node=node, transports=("IB",), gpudirect=False, nic_per_rail=True)
    return Result(check, "fail", "GPU 0 used Socket")


@pytest.mark.parametrize(
    ("device", "fields", "message", "command"),
    [
        ("cuda", ONE_CPU, "the job's CPU affinity gives it 1 of 8 CPUs, and it needs 4 for 2 ranks", "--exclusive"),
        ("cuda", {"cpu_quota": 3.5}, "the job's CPU quota gives it 3.5 of 8 CPUs", "resources.limits.cpu"),
        ("cuda", {"cpus_allowed": [0, 1, 2, 3]}, "the job's CPU affinity gives it no CPU near GPU 1", "--exclusive"),
        ("cpu", ONE_CPU, "the job's CPU affinity gives it 1 of 8 CPUs, and it needs 2", "--exclusive"),
        ("cuda", {"ports": ports(1, 2)}, "the job cannot open mlx5_1:1, so", "--device=/dev/infiniband"),
        ("cuda", {"ports": ports(0, 1, 2)}, "the job cannot open mlx5_0:1, mlx5_1:1, so", "device plugin"),
    ],
)
def test_a_shortage_is_one_finding_with_the_command_that_mends_it(device, fields, message, command):
    [finding] = environment_findings(cluster(device, **fields))
    assert (finding.kind, finding.nodes, finding.is_bad_node) == ("environment", ["n2"], False)
    assert finding.message.startswith(f"On n2 {message}")
    assert command in finding.hint


NO_SHORTAGE = {
    "two CPUs a rank": {"cpus_allowed": [2, 3, 4, 5], "cpu_quota": 4},
    "one CPU a rank on cpu": {"device": "cpu", "cpus_allowed": [0, 1]},
    "a small machine": {"cpu_count": 2, "cpus_allowed": [0, 1], "cpu_quota": 2},
    "unknown CPUs": {"cpu_count": None, "cpus_allowed": []},
    "a closed storage port": {"ports": ports(2)},
    "closed ports that are down": {"ports": ports(0, 1, 2, state="DOWN")},
    "one node": {"nodes": 1, "ports": ports(0, 1)},
    "gloo": {"device": "cpu", "ports": ports(0, 1)},
    "IB disabled": {"ports": ports(0, 1), "env": {"NCCL_IB_DISABLE": "1"}},
    "sockets chosen": {"ports": ports(0, 1), "nccl_conf": {"/etc/nccl.conf": "NCCL_NET=Socket"}},
    "a virtual function": {"ports": [*ports(1), ports()[1].model_copy(update={"name": "mlx5_9:1"})]},
}


@pytest.mark.parametrize("fields", NO_SHORTAGE.values(), ids=NO_SHORTAGE)
def test_what_is_no_shortage_excuses_nothing(fields):
    evidence = cluster(**fields)
    assert list(environment_findings(evidence)) == []
    assert not any(affected_nodes(each, evidence) for each in MEASUREMENTS.values())


@pytest.mark.parametrize(
    ("selection", "is_used"),
    [("mlx5", True), ("=mlx5", False), ("=mlx5_0,mlx5_1:1", True), ("mlx5_1:2", False), ("^mlx5_1", False)],
)
def test_a_closed_port_matters_only_if_nccl_ib_hca_selects_it(selection, is_used):
    evidence = cluster(ports=ports(1), variables={"NCCL_IB_HCA": selection})
    assert bool(affected_nodes(RAILS, evidence)) == is_used


@pytest.mark.parametrize(
    ("fields", "slowed"),
    [
        (ONE_CPU, set(MEASUREMENTS) - {"peer copies", "nvlink"}),
        (ONE_CPU | {"device": "cpu"}, set(MEASUREMENTS)),
        ({"ports": ports(0, 1)}, {"rails", "cluster"}),
    ],
    ids=["CPUs", "CPUs on cpu", "RDMA"],
)
def test_only_a_measurement_that_the_shortage_can_slow_is_excused(fields, slowed):
    evidence = cluster(**fields)
    places = {"node": ("n2",), "pairs": ("n1", "n2"), "cluster": ("n1", "n2", "n3")}
    for name, measurement in MEASUREMENTS.items():
        result = unless_caused_by_shortage(miss(evidence, measurement, places[measurement.scope]), evidence)
        expected = ("error", ["n2"]) if name in slowed else ("fail", [])
        assert (result.outcome, list(affected_nodes(measurement, evidence))) == expected, name


def test_the_error_names_the_cause_keeps_the_figure_and_is_listed_by_the_finding():
    evidence = cluster(**ONE_CPU)
    result = unless_caused_by_shortage(miss(evidence, RAILS, ("n1", "n2"), ("n2", "n3"), node="n2"), evidence)
    assert result.statement.startswith("not judged, because on n2 the job's CPU affinity gives it 1 of 8 CPUs")
    assert result.statement.endswith("it is 1 GB/s")
    [finding] = environment_findings(evidence, [result, miss(evidence, RAILS, ("n1", "n3"), node="n1")])
    assert (finding.checks, finding.hint) == ([result.check.id], result.advice)


def test_a_pass_wrong_data_and_a_miss_on_other_nodes_stand():
    evidence = cluster(**ONE_CPU)
    slowed = miss(evidence, RAILS, ("n1", "n2"))
    for result in (
        replace(slowed, outcome="pass"),
        replace(slowed, has_wrong_data=True),
        miss(evidence, RAILS, ("n1", "n2"), ("n1", "n3"), node="n1"),
        miss(evidence, MEASUREMENTS["host copies"], ("n1",), node="n1"),
        miss(evidence, MEASUREMENTS["latency"], node="n3"),
    ):
        assert unless_caused_by_shortage(result, evidence) == result


def test_a_wrong_path_is_excused_only_by_the_node_s_own_closed_ports():
    closed = cluster(ports=ports(0, 1))
    assert [unless_caused_by_shortage(path_miss(node), closed).outcome for node in ("n1", "n2")] == ["fail", "error"]
    assert unless_caused_by_shortage(path_miss("n2"), cluster(**ONE_CPU)).outcome == "fail"


def test_gpus_that_the_job_was_not_given_fail_the_count_and_blame_no_node(survey):
    denied, short = scenarios.hgx_h100(), scenarios.hgx_h100(gpus=7)
    denied.gpus[3].failures["Handle"] = NVML_ERROR_NO_PERMISSION
    two = {"CUDA_VISIBLE_DEVICES": "0,1"}
    for node, kind in [
        (survey(scenarios.hgx_h100(), **two), "environment"),
        (survey(denied), "environment"),
        (survey(short, **two), "node"),
    ]:
        judgement = node.judgement("gpus: {count: 8}")
        assert (judgement.verdict, [finding.kind for finding in judgement.findings]) == ("reject", [kind])
