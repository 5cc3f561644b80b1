"""Joining and leaving."""

import sys

import psutil
import pytest
import torch.distributed as dist

from pytest_fabric.node.group import GroupMembership


def test_a_group_whose_ones_do_not_add_up_to_its_size_is_refused(worker, node):
    worker.open(node.uuids)
    node.corrupting = ["all_reduce"]
    with pytest.raises(RuntimeError, match="should have 1 ranks, but a one from each adds up to 2"):
        worker.join_alone()


def test_leaving_without_finishing_lets_go_of_the_graphs_first(member, cuda):
    member.call("prepare", probe="collective", op="all_reduce", size=1024, timing="batch")
    assert cuda.graphs
    member.call("leave")
    assert not cuda.graphs


def test_group_after_group_leaves_nothing_behind(member):
    process = psutil.Process()
    member.call("leave")
    files, threads, hook = process.num_fds(), process.num_threads(), sys.excepthook
    for _ in range(10):
        member.join_alone()
        member.call("leave")
    assert process.num_fds() <= files
    assert process.num_threads() <= threads
    assert sys.excepthook is hook


def test_a_store_that_was_hosted_earlier_is_not_taken_for_the_groups(worker, node):
    worker.open(node.uuids)
    worker.call("host_store", address="127.0.0.1")
    elsewhere = GroupMembership()
    port = elsewhere.host_store("127.0.0.1")
    worker.call("join", address="127.0.0.1", port=port, rank=0, size=1)
    assert dist.TCPStore("127.0.0.1", port, use_libuv=False).check(["stand-in/0"])
