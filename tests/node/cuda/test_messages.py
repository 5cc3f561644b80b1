"""Messages to a rank on another node, and the path that NCCL's log proves, against the virtual clock."""

import math
import os
import uuid
from contextlib import closing

import pytest

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.node.load import LoadWorker
from pytest_fabric.node.worker import Worker
from tests.gpu import test_gpu
from tests.support.cuda.driving import Pair, ProcessDriver
from tests.support.cuda.node import Node
from tests.support.cuda.runtime import Event

SIZE = 2**12
RATE = 40e6
LINE_UP = 8e-6 + 4 / 200e9
FAR_NODE = Node([f"GPU-{uuid.UUID(int=0xB0 + place)}" for place in range(3)], message_rate=RATE, gpudirect=False)
FAR_CHANNELS = [{"transport": "IB", "nic": "mlx5_2:1", "gpudirect": False}]


@pytest.fixture(scope="module")
def far_worker():
    with closing(ProcessDriver(FAR_NODE)) as driver:
        driver.open(FAR_NODE.uuids, rank=2)
        yield driver


@pytest.fixture
def pair(worker, far_worker):
    pair = Pair(worker, far_worker)
    yield pair
    pair.call("leave")


@pytest.fixture
def join(pair, worker, node):
    """GPU 1 of this node joins GPU 2 of the far one."""

    def join(rank=0):
        worker.open(node.uuids, rank=1)
        pair.join(rank)

    return join


def seconds(pair, flows, repeats):
    assert [reply["faults"] for reply in pair.call("prepare", probe="message", flows=flows, size=SIZE)] == [{}, {}]
    return pair.call("sample", count=1, repeats=repeats)


def at(rate, repeats, bursts=1):
    return pytest.approx([SIZE / rate + bursts * LINE_UP / repeats], rel=1e-6)


def channels(pair, flows=("0>1",)):
    pair.call("prepare", probe="message", flows=flows, size=SIZE)
    return [reply["channels"] for reply in pair.call("finish")]


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_receiver_reports_and_each_direction_has_its_own_rate(pair, join, node, rank):
    node.rates = {"1>net": 10e6}
    join(rank)
    out, back = f"{rank}>{1 - rank}", f"{1 - rank}>{rank}"
    assert seconds(pair, [out], 4) == [{}, {out: at(10e6, 4)}]
    assert seconds(pair, [back], 4) == [{back: at(RATE, 4)}, {}]


@pytest.mark.parametrize(("repeats", "bursts"), [(1, 1), (65, 2), (256, 4)])
def test_launching_is_not_timed_though_it_takes_longer_than_a_message(pair, join, repeats, bursts):
    join()
    pair.call("prepare", probe="message", flows=["1>0"], size=4)
    [sample] = pair.call("sample", count=1, repeats=repeats)[0]["1>0"]
    assert sample == pytest.approx(4 / RATE + bursts * LINE_UP / repeats, rel=1e-6)


def test_in_duplex_both_flows_read_as_the_slower(pair, join, node):
    node.rates = {"net>1": 10e6}
    join()
    assert seconds(pair, ["0>1", "1>0"], 4) == [{"1>0": at(10e6, 4)}, {"0>1": at(10e6, 4)}]


def test_the_clock_starts_between_two_meetings_and_stops_at_the_last_arrival(pair, join, cuda):
    join()
    [sample] = seconds(pair, ["1>0"], 2)[0]["1>0"]
    last = cuda.records[-5:]
    assert [record.name for record in last] == ["sleep", "all_reduce", "all_reduce", "sendrecv", "sendrecv"]
    assert 2 * sample == pytest.approx(last[-1].end - last[1].end)


@pytest.mark.parametrize("flows", [["1>0"], ["0>1", "1>0"]])
@pytest.mark.parametrize(("size", "repeats"), [(4, 128), (800, 256), (13400, 256), (53600, 80), (428000, 10)])
def test_flows_at_once_stay_busy_and_launching_is_still_not_timed(pair, join, cuda, flows, size, repeats):
    """From the second on, these sizes take as long as 1, 16, 64 and 512 MiB do at 400 Gb/s. A launch takes 270 us."""
    join()
    replies = pair.call("prepare", probe="message", flows=flows, size=size, at_once=True)
    assert [reply["faults"] for reply in replies] == [{}, {}]
    cuda.records.clear()
    began = cuda.host.time
    [sample] = pair.call("sample", count=1, repeats=repeats)[0]["1>0"]
    busy = sum(record.end - record.start for record in cuda.named("sendrecv"))
    assert busy / (cuda.host.time - began) > 0.95
    assert sample == pytest.approx(size / RATE + math.ceil(repeats / 64) * LINE_UP / repeats, rel=1e-6)
    assert [reply["faults"] for reply in pair.call("finish")] == [{}, {}]


def test_ranks_whose_timers_disagree_send_the_same_filler(pair, join, monkeypatch):
    """A sender's clock can stop before its data has arrived. Messages that did not match would hang or be refused."""
    join()
    elapsed = Event.elapsed_time
    monkeypatch.setattr(Event, "elapsed_time", lambda start, end: elapsed(start, end) / 8)
    pair.call("prepare", probe="message", flows=["0>1"], size=SIZE, at_once=True)
    assert pair.call("sample", count=1, repeats=64) == [{}, {"0>1": at(RATE, 64)}]


@pytest.mark.parametrize(("timing", "count", "repeats"), [("each", 70, 1), ("batch", 2, 20)])
@pytest.mark.parametrize("op", OPERATIONS)
def test_a_small_collective_between_nodes_is_timed_without_a_host_callback_or_a_launch(
    pair, join, node, op, timing, count, repeats
):
    join()
    pair.call("prepare", probe="collective", op=op, size=64, timing=timing)
    samples = pair.call("sample", count=count, repeats=repeats)[0]["all"]
    assert samples == pytest.approx([64 / RATE if op == "sendrecv" else node.collective_seconds(64)] * count, rel=1e-6)


def test_a_small_collective_on_two_gpus_of_one_node_is_captured(pair, join, node, cuda):
    node.uuids = FAR_NODE.uuids
    join()
    pair.call("prepare", probe="collective", op="all_reduce", size=64, timing="each")
    assert cuda.records[-1].from_graph


def test_wrong_data_is_laid_to_its_flow_by_the_receiver(pair, join, node):
    join()
    seconds(pair, ["0>1", "1>0"], 1)
    node.corrupting = ["net>1"]
    pair.call("sample", count=2, repeats=1)
    assert [reply["faults"] for reply in pair.call("finish")] == [{"1>0": "wrong data in 1 of 1,024 elements"}, {}]


@pytest.mark.parametrize(
    ("knobs", "expected"),
    [
        ({}, ("IB", "mlx5_1:1", True)),
        ({"nics": ["ibp3s0:1", "ibp3s0:1", "ibp9s0:1"], "gpudirect": False}, ("IB", "ibp3s0:1", False)),
        ({"transport": "Socket", "gpudirect": False}, ("Socket", "eth1", False)),
        ({"transport": "AWS Libfabric"}, ("AWS Libfabric", "AWS Libfabric/1", True)),
        ({"transport": "MNNVL"}, ("MNNVL", None, True)),
    ],
)
def test_each_rank_tells_its_own_path(pair, join, node, knobs, expected):
    vars(node).update(knobs)
    join()
    assert channels(pair) == [[dict(zip(("transport", "nic", "gpudirect"), expected, strict=True))], FAR_CHANNELS]


def test_a_path_lasts_as_long_as_its_group_and_a_nics_name_for_good(pair, join, node):
    join()
    assert (
        channels(pair) == channels(pair) == [[{"transport": "IB", "nic": "mlx5_1:1", "gpudirect": True}], FAR_CHANNELS]
    )
    pair.call("leave")
    assert [reply["channels"] for reply in pair.call("finish")] == [[], []]
    node.gpudirect = False
    pair.join(1)
    assert channels(pair)[0] == [{"transport": "IB", "nic": "mlx5_1:1", "gpudirect": False}]


@pytest.mark.parametrize("kind", [Worker, LoadWorker])
def test_a_plugin_that_cannot_start_twice_serves_every_group(pair, join, worker, node, kind):
    worker._worker = kind()
    node.transport, node.plugin_starts_once = "AWS Libfabric", True
    join()
    for _ in range(2):
        pair.call("leave")
        pair.join()
        assert channels(pair)[0] == [{"transport": "AWS Libfabric", "nic": "AWS Libfabric/1", "gpudirect": True}]


def test_multi_node_nvlink_within_one_node_is_no_path_to_another(pair, join, node):
    node.uuids, node.transport = FAR_NODE.uuids, "MNNVL"
    join()
    assert channels(pair) == [[], []]


def test_a_users_own_log_is_kept_and_read(pair, join, tmp_path):
    os.environ |= {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_SUBSYS": "NET", "NCCL_DEBUG_FILE": f"{tmp_path}/100%%-%h-%p.log"}
    join()
    assert channels(pair)[0] == [{"transport": "IB", "nic": "mlx5_1:1", "gpudirect": True}]
    [log] = tmp_path.glob(f"100%-*-{os.getpid()}.log")
    assert "[send] via NET/IB/1/GDRDMA" in log.read_text()


def test_the_body_of_the_test_on_real_gpus(pair, join):
    join()
    assert test_gpu.check_messages(pair, ["0>1", "1>0"], 64 * SIZE)[1] == FAR_CHANNELS
