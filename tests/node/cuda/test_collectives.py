"""Collectives in a group of one, against the virtual clock."""

import os

import pytest

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.node.probes.collectives import GRAPH_LIMIT

SMALL, LARGE = 1024, GRAPH_LIMIT + 16


def sampled(member, cuda, count, repeats, **probe):
    """The samples, and the work that the GPU ran for them."""
    assert member.call("prepare", probe="collective", **probe)["faults"] == {}
    cuda.records.clear()
    samples = member.call("sample", count=count, repeats=repeats)["all"]
    records = list(cuda.records)
    assert member.call("finish") == {"faults": {}, "channels": []}
    return samples, records


@pytest.mark.parametrize(("timing", "repeats"), [("each", 1), ("batch", 20)])
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("op", OPERATIONS)
def test_a_sample_is_one_operation_and_only_small_ones_are_replayed(member, cuda, op, size, timing, repeats):
    samples, records = sampled(member, cuda, 3, repeats, op=op, size=size, timing=timing)
    assert samples == pytest.approx([8e-6 + size / 200e9] * 3, rel=1e-6)
    assert {record.from_graph for record in records if record.name == op} == {size == SMALL}


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_the_host_stays_ahead_through_several_bursts(member, cuda, size):
    samples, _ = sampled(member, cuda, 230, 1, op="sendrecv", size=size, timing="each")
    assert samples == pytest.approx([8e-6 + size / 200e9] * 230, rel=1e-6)


@pytest.mark.parametrize("op", ["broadcast", "reduce", "sendrecv"])
def test_ranks_line_up_before_each_operation_that_lets_one_run_ahead(member, cuda, op):
    _, records = sampled(member, cuda, 2, 1, op=op, size=SMALL, timing="each")
    assert [record.name for record in records][-4:] == ["all_reduce", op] * 2


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("op", OPERATIONS)
def test_one_wrong_element_is_found_before_or_after_the_timing(member, node, op, size):
    probe = {"probe": "collective", "op": op, "size": size, "timing": "each"}
    fault = {"all": f"wrong data in 1 of {size // 4:,} elements at rank 0"}
    assert member.call("prepare", **probe)["faults"] == {}
    node.corrupting = [op]
    assert member.call("finish")["faults"] == fault
    assert member.call("prepare", **probe)["faults"] == fault


@pytest.mark.parametrize(("timing", "repeats"), [("each", 1), ("batch", 20)])
def test_it_works_with_graph_mixing_turned_off(member, cuda, timing, repeats):
    os.environ["NCCL_GRAPH_MIXING_SUPPORT"] = "0"
    samples, _ = sampled(member, cuda, 2, repeats, op="broadcast", size=SMALL, timing=timing)
    assert samples == pytest.approx([8e-6 + SMALL / 200e9] * 2, rel=1e-6)


def test_graphs_are_gone_before_the_group_and_another_group_can_follow(member, cuda):
    for _ in range(2):
        member.call("prepare", probe="collective", op="all_reduce", size=SMALL, timing="batch")
        assert cuda.graphs
        member.call("finish")
        assert not cuda.graphs
        member.call("leave")
        member.join_alone()
