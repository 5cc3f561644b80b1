"""NCCL's log: real ones, and lines written from its format strings."""

import pytest

from pytest_fabric.node.devices.nccl_logging import NcclLog

IB = "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:2/RoCE [RO]; OOB eth0:10.0.0.1<0>"
SOCKET = "NET/Socket : Using [0]eth0:10.0.0.1<0> [1]ib0:fe80::1%ib0<0> [2]eth0:1:10.0.1.1<0>"
SEND = "Channel 00/0 : 0[0] -> 8[0] [send] via NET/"


def text_of(*messages):
    return "".join(f"n1:7:9 [0] NCCL INFO {message}\n" for message in messages)


def paths(text, own_node=()):
    log = NcclLog()
    log.feed(text)
    return [(each["transport"], each["nic"], each["gpudirect"]) for each in log.channels(own_node)]


@pytest.mark.parametrize(
    ("messages", "path"),
    [
        ([IB, SEND + "IB/1/GDRDMA"], ("IB", "mlx5_1:2", True)),
        ([IB, SEND + "IB/0/Shared"], ("IB", "mlx5_0:1", False)),
        ([IB, SEND + "IB/1(0)/GDRDMA(PCI)/Shared"], ("IB", "mlx5_1:2", True)),
        ([IB, "Channel 00 : 8[1b000] -> 0[c5000] [receive] via NET/IB/0"], ("IB", "mlx5_0:1", False)),
        ([IB, SEND + "IBext_v8/1/GDRDMA"], ("IBext_v8", "mlx5_1:2", True)),
        ([IB, SEND + "AWS Libfabric/1/GDRDMA"], ("AWS Libfabric", "AWS Libfabric/1", True)),
        ([IB, SEND + "IB/12"], ("IB", "IB/12", False)),
        (["NET/IB : Using [0]mlx5_0:1:3:1/IB ; OOB lo:127.0.0.1<0>", SEND + "IB/0"], ("IB", "mlx5_0:1", False)),
        ([IB, SOCKET, SEND + "Socket/0"], ("Socket", "eth0", False)),
        ([SOCKET, SEND + "Socket/1"], ("Socket", "ib0", False)),
        ([SOCKET, SEND + "Socket/2"], ("Socket", "eth0:1", False)),
        (["Channel 00/0 : 3[3] -> 4[0] via P2P/MNNVL"], ("MNNVL", None, True)),
        (
            [IB, "Using network IBext", "CollNet 00/0 : 0 [receive] via COLLNET/SHARP/1/GDRDMA"],
            ("SHARP", "mlx5_1:2", True),
        ),
    ],
)
def test_a_via_line_gives_its_path(messages, path):
    assert paths(text_of(*messages), own_node=range(4)) == [path]


@pytest.mark.parametrize(
    "table",
    [
        ["NET/IB : Using [0]mlx5_9:1/IB [1]={[1] mlx5_0:1/IB, [2] mlx5_1:1/IB} [RO]; OOB eth0:10.0.0.1<0>"],
        [
            "NET/IB : Using [0]mlx5_9:1/IB [RO]; OOB eth0:10.0.0.1<0>",
            "NET/IB : Made virtual device [0] name=mlx5_9 speed=200000 ndevs=1",
            "NET/IB : Made virtual device [1] name=mlx5_0+mlx5_1 speed=400000 ndevs=2",
        ],
    ],
)
def test_merged_devices_have_nccls_name(table):
    found = paths(text_of(*table, SEND + "IB/0", SEND + "IB/1"))
    assert [nic for _, nic, _ in found] == ["mlx5_0+mlx5_1", "mlx5_9:1"]


def test_what_is_only_available_or_stays_on_the_node_proves_nothing():
    text = text_of(
        IB,
        "Using network IB",
        "NET/IB : GPU Direct RDMA Enabled for HCA 0 'mlx5_0'",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read",
        "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/MNNVL",
        "Channel 00/0 : 0[0] -> 1[1] [send] via NET/IB/0",
    )
    assert paths(text, own_node={0, 1}) == []


def test_one_channel_without_gpudirect_is_not_hidden_by_the_others():
    text = text_of(IB, SEND + "IB/0/GDRDMA", SEND + "IB/0", SEND + "IB/0/GDRDMA/Shared")
    assert paths(text) == [("IB", "mlx5_0:1", False), ("IB", "mlx5_0:1", True)]


def test_a_line_that_arrives_in_pieces_is_read_whole_and_names_outlast_connections():
    log = NcclLog()
    log.feed(text_of(IB, SEND + "IB/0"))
    log.forget_connections()
    for character in text_of(SEND + "IB/1/GDRDMA"):
        assert log.channels() == []
        log.feed(character)
    assert log.channels() == [{"transport": "IB", "nic": "mlx5_1:2", "gpudirect": True}]


@pytest.mark.parametrize("name", ["srun-label-nccl-info-2node.log", "mpirun-tag-output-nccl-info-p4d-2node.log"])
def test_real_nodes_use_their_four_efa_devices_with_gpudirect(captures, name):
    text = (captures / "nccl-tests" / name).read_text()
    assert paths(text, own_node=range(8)) == [("AWS Libfabric", f"AWS Libfabric/{nic}", True) for nic in range(4)]


def test_a_real_rank_shows_only_its_own_nic(captures):
    lines = (captures / "nccl-tests/srun-label-nccl-info-2node.log").read_text().splitlines(keepends=True)
    text = "".join(line for line in lines if line.startswith("11:"))
    assert paths(text, own_node=range(8, 16)) == [("AWS Libfabric", "AWS Libfabric/1", True)]
