"""Peer and host copies, against the virtual clock."""

import os

import pytest
import torch

SIZE = 2**16


def rates(worker, flows, repeats=16):
    samples = worker.measure(2, repeats, probe="copy", flows=flows, size=SIZE)
    return {flow: [SIZE / seconds for seconds in each] for flow, each in samples.items()}


def twice(rate):
    return pytest.approx([rate, rate], rel=1e-6)


@pytest.mark.parametrize("repeats", [1, 16])
@pytest.mark.parametrize(("flow", "rate"), [("0>1", 400e9), ("2>1", 123e9), ("host>0", 50e9), ("0>host", 31e9)])
def test_a_flow_reads_its_links_rate_without_launching_or_waking(worker, node, flow, rate, repeats):
    node.rates = {"2>1": 123e9, "0>host": 31e9}
    worker.open(node.uuids)
    assert rates(worker, [flow], repeats) == {flow: twice(rate)}


@pytest.mark.parametrize(("flows", "streams"), [(["1>2", "2>1"], 4), (["host>0", "0>host"], 2)])
def test_opposite_copies_overlap_on_streams_of_their_own(worker, node, cuda, flows, streams):
    node.rates = dict(zip(flows, [40e9, 39e9], strict=True))
    worker.open(node.uuids)
    assert rates(worker, flows) == {flows[0]: twice(40e9), flows[1]: twice(39e9)}
    there, back = map(cuda.named, flows)
    assert len({stream for copy in there + back for stream in (copy.stream, copy.blocked) if stream}) == streams
    holds = cuda.named("sleep")
    for hold in holds:
        firsts = [min(copy.start for copy in copies if copy.start >= hold.start) for copies in (there, back)]
        assert firsts == [hold.end, hold.end]
    assert len(holds) == 5, "two verifications, the warm-up and two samples"


@pytest.mark.parametrize("flows", [["1>2", "2>1"], ["host>0", "0>host"]])
def test_opposite_copies_that_are_made_to_take_turns_do_not_read_as_full_speed(worker, node, cuda, monkeypatch, flows):
    node.peer_rate = node.host_rate = 1e6
    monkeypatch.setattr(torch.cuda, "Stream", cuda.current_stream)  # As if each GPU had a single queue.
    worker.open(node.uuids)
    assert rates(worker, flows)[flows[1]] == pytest.approx([0.5e6] * 2, rel=1e-3)


@pytest.mark.parametrize(("rank", "flow", "takes_part"), [(1, "1>2", False), (0, "host>1", False), (1, "host>1", True)])
def test_one_rank_does_each_copy(worker, node, cuda, rank, flow, takes_part):
    worker.open(node.uuids, rank)
    assert list(rates(worker, [flow])) == ([flow] if takes_part else [])
    assert {stream.gpu for stream in cuda.streams} == {rank}


def test_a_peer_copy_leaves_the_ranks_own_gpu_current(worker, node):
    worker.open(node.uuids)
    own = torch.cuda.current_stream()
    rates(worker, ["1>2", "2>1"])
    assert torch.cuda.current_stream() is own


@pytest.mark.parametrize(("near", "asked"), [([2, 3, 9], {2, 3}), ([9], {0, 1, 2, 3}), ([], {0, 1, 2, 3})])
def test_host_buffers_are_pinned_from_a_cpu_near_the_gpu(worker, node, cuda, monkeypatch, near, asked):
    affinity, pinned_on, empty = [{0, 1, 2, 3}], [], torch.empty
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: affinity[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: affinity.append(cpus))

    def allocate(*args, **options):
        if options.get("pin_memory"):
            pinned_on.append(affinity[-1])
        return empty(*args, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    worker.open(node.uuids, cpus=near)
    rates(worker, ["host>0", "0>host"])
    assert {copy.pinned for copy in cuda.named("host>0") + cuda.named("0>host")} == {True}
    assert pinned_on == [asked, asked]
    assert affinity[-1] == {0, 1, 2, 3}


@pytest.mark.parametrize("missing", ["0>1", "1>0"])
def test_without_peer_access_nothing_is_timed(worker, node, cuda, missing):
    node.no_peer_access = [missing]
    worker.open(node.uuids)
    prepared = worker.call("prepare", probe="copy", flows=["0>1"], size=SIZE)
    assert prepared == {"faults": {"0>1": "no peer access"}, "fault_kind": "no_peer_access", "seconds": None}
    assert cuda.named("0>1") == []
    assert worker.call("finish") == {"faults": {}, "channels": []}
    assert rates(worker, ["0>2"]) == {"0>2": twice(400e9)}


@pytest.mark.parametrize("flows", [["1>2", "2>1"], ["host>0", "0>host"], ["0>host", "host>0"]])
def test_one_wrong_element_is_laid_to_its_flow_before_or_after_the_timing(worker, node, flows):
    fault = {flows[0]: "wrong data in 1 of 16,384 elements"}
    worker.open(node.uuids)
    assert worker.call("prepare", probe="copy", flows=flows, size=SIZE)["faults"] == {}
    node.corrupting = flows[:1]
    assert worker.call("finish")["faults"] == fault
    assert worker.call("prepare", probe="copy", flows=flows, size=SIZE)["faults"] == fault
