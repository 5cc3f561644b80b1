"""What `identical_nodes` compares, and what it passes over."""

import pytest

from pytest_fabric.evidence.inventory import Gpu, Inventory, Port
from pytest_fabric.evidence.records import Rank
from pytest_fabric.judge.hardware.identical import Difference, differences

MIB = 2**20
GPU = {"name": "H100", "memory": 81559 * MIB, "pcie_max_generation": 5, "pcie_max_width": 16}
RANK = {"pid": 1, "torch": "2.8.0", "cuda": "12.8", "nccl": "2.27.3"}


def port(name, gigabits=400, state="ACTIVE", link_layer="InfiniBand", physical=None):
    return Port(name=name, physical=physical or name, state=state, rate=gigabits * 1e9 / 8, link_layer=link_layer)


def links(first, second, third):
    return [[None, first, second], [first, None, third], [second, third, None]]


def node(count=3, last_gpu=(), **changes):
    gpus = [GPU | {"uuid": f"GPU-{index}", "bus_id": f"0000:0{index}:00.0"} for index in range(count)]
    gpus[-1].update(last_gpu)
    usual = {
        "hostname": "host",
        "driver": "580.1",
        "kernel": "6.8",
        "gpus": [Gpu(**gpu) for gpu in gpus],
        "pci_gpus": [gpu["bus_id"] for gpu in gpus],
        "gpu_links": [row[:count] for row in links("NV4", "SYS", "SYS")[:count]],
        "ports": [port("a"), port("b"), port("storage", 100, link_layer="Ethernet")],
        "variables": {"NCCL_ALGO": "Ring"},
    }
    return Inventory(**usual | changes)


def with_odd(odd, **rank):
    ranks = {"n1": [Rank(**RANK)], "n2": [Rank(**RANK)], "n3": [Rank(**RANK | rank)]}
    return differences({"n1": node(), "n2": node(), "n3": odd}, ranks)


def drivers(*versions):
    return differences({f"n{index}": node(driver=version) for index, version in enumerate(versions)}, {})


@pytest.mark.parametrize(
    ("odd", "subject", "value"),
    [
        (node(count=2), "GPU count", "2"),
        (node(last_gpu={"name": "H800"}), "GPU model", "H100 and H800"),
        (node(last_gpu={"memory": 76000 * MIB}), "GPU memory", "76000 MiB and 81559 MiB"),
        (node(last_gpu={"pcie_max_width": 8}), "maximum PCIe link", "Gen5 x16 and Gen5 x8"),
        (node(gpu_links=links("NV3", "SYS", "SYS")), "GPU links", "1 GPU with 2 SYS and 2 GPUs with 1 NV3 + 1 SYS"),
        (node(ports=[port("a"), port("b", state="DOWN")]), "fastest active RDMA ports", "1 x 400 Gb/s InfiniBand"),
        (node(ports=[port("a"), port("b", physical="a")]), "fastest active RDMA ports", "1 x 400 Gb/s InfiniBand"),
        (node(ports=[port("a", 200), port("b", 200)]), "fastest active RDMA ports", "2 x 200 Gb/s InfiniBand"),
        (
            node(ports=[port(name, link_layer="Ethernet") for name in "ab"]),
            "fastest active RDMA ports",
            "2 x 400 Gb/s Ethernet",
        ),
        (node(ports=[]), "fastest active RDMA ports", "none"),
        (node(kernel="5.15"), "kernel", "5.15"),
        (node(variables={}), "NCCL_ALGO", "it unset"),
        (node(nccl_conf={"/etc/nccl.conf": "NCCL_IB_DISABLE=1 NCCL_ALGO=Tree"}), "NCCL_IB_DISABLE", "'1'"),
    ],
)
def test_one_fault_is_one_difference(odd, subject, value):
    [found] = with_odd(odd)
    assert found.message.startswith(f"{subject}: 2 nodes have ")
    assert found.message.endswith(f", n3 has {value}")
    assert found.odd_nodes == ("n3",)


@pytest.mark.parametrize("subject", ["torch", "CUDA", "NCCL"])
def test_versions_come_from_the_ranks(subject):
    expected = f"{subject}: 2 nodes have {RANK[subject.lower()]}, n3 has 1.0"
    assert with_odd(node(), **{subject.lower(): "1.0"}) == [Difference(subject, expected, ("n3",))]


@pytest.mark.parametrize(
    "sound",
    [
        node(hostname="other", boot_id="b", addresses={"ens1": "10.0.0.3"}, main_interface="ens1"),
        node(last_gpu={"uuid": "GPU-x", "bus_id": "0001:00:00.0", "pcie_generation": 1, "memory": 81553 * MIB}),
        node(gpu_links=links("SYS", "SYS", "NV4")),
        node(ports=[port("x"), port("y"), port("storage", state="DOWN")]),
        node(ports=[port("x"), port("y"), port("storage", link_layer="Ethernet")]),
        node(variables={"NCCL_ALGO": "Ring", "CUDA_VISIBLE_DEVICES": "0,1,2", "GLOO_SOCKET_IFNAME": "ens1"}),
        node(variables={"NCCL_ALGO": "Ring", "NCCL_SOCKET_IFNAME": "a", "NCCL_IB_HCA": "x", "NCCL_TOPO_FILE": "/n3"}),
        node(variables={}, nccl_conf={"/home/u/.nccl.conf": "NCCL_ALGO=Ring", "/etc/nccl.conf": "NCCL_ALGO=Tree"}),
        node(driver=None, gpu_links=[], last_gpu={"memory": None, "pcie_max_width": None}),
        node(ports=[port("a"), port("b", state=None)]),
        node(ports=[], pci_gpus=[]),
    ],
)
def test_what_differs_by_design_or_is_unknown_is_passed_over(sound):
    assert with_odd(sound, pid=2, uuid="GPU-x") == []


def test_the_majority_is_counted_and_the_rest_named():
    versions = ["570.2" if index == 41 else "580.1" for index in range(64)]
    assert drivers(*versions) == [Difference("driver", "driver: 63 nodes have 580.1, n41 has 570.2", ("n41",))]
    assert drivers(*"BAACAAB") == [
        Difference("driver", "driver: 4 nodes have A, 2 nodes (n0, n6) have B, n3 has C", ("n0", "n6", "n3"))
    ]


def test_without_a_strict_majority_no_node_is_odd():
    assert drivers(*"AB") == [Difference("driver", "driver: n0 has A, n1 has B", ())]
    assert drivers(*"AABC") == [Difference("driver", "driver: 2 nodes (n0, n1) have A, n2 has B, n3 has C", ())]


def test_a_node_without_ranks_is_left_out_of_their_versions_only():
    found = differences({"n1": node(), "n2": node(kernel="5.15")}, {"n1": [Rank(**RANK)]})
    assert found == [Difference("kernel", "kernel: n1 has 6.8, n2 has 5.15", ())]


def test_no_node_and_one_node_have_no_differences():
    assert drivers() == drivers("A") == []


def test_the_message_stays_short_when_every_node_differs():
    [found] = drivers(*map(str, range(500)))
    assert found.message.endswith("n7 has 7 and 492 more")
