"""Which GPU a worker opens."""

import os

import pytest
import torch


@pytest.mark.parametrize("gives_uuid", [True, False])
@pytest.mark.parametrize("rank", range(3))
def test_rank_i_opens_the_ith_gpu_in_pci_order_and_no_other(worker, cuda, node, rank, gives_uuid):
    node.gives_uuid = gives_uuid
    assert worker.open(node.uuids, rank)["uuid"] == node.uuids[rank]
    assert cuda.places[cuda.chosen_gpu] == rank
    assert {stream.gpu for stream in cuda.streams} == {cuda.chosen_gpu}


@pytest.mark.parametrize("gives_uuid", [True, False])
def test_a_users_selection_is_restated_by_uuid(worker, cuda, node, gives_uuid):
    node.gives_uuid = gives_uuid
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,2"
    worker.open([node.uuids[0], node.uuids[2]], rank=1)
    assert cuda.places == [0, 2]
    assert cuda.chosen_gpu == 1


def test_another_gpu_than_the_one_named_is_refused(worker, node):
    node.obeys_visible_devices = False
    with pytest.raises(RuntimeError, match=f"opened {node.uuids[2].removeprefix('GPU-')} in place of {node.uuids[0]}"):
        worker.open(node.uuids)


def test_a_gpu_that_cuda_cannot_use_is_refused(worker, node):
    with pytest.raises(RuntimeError, match="CUDA can use 3 of the 4 GPUs"):
        worker.open([*node.uuids, "GPU-unknown-to-cuda"])


def test_a_mig_instance_is_refused_even_where_torch_gives_no_uuid(worker, node):
    node.gives_uuid, node.gpu_name = False, "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    with pytest.raises(RuntimeError, match=f"only a part of {node.uuids[0]}"):
        worker.open(node.uuids)


def test_a_torch_without_cuda_is_refused(worker, node):
    torch.version.cuda = None  # The stand-in puts the real value back.
    with pytest.raises(RuntimeError, match="is not a CUDA build"):
        worker.open(node.uuids)


def test_the_group_is_not_bound_to_a_device(member, stand_in):
    """Binding hangs at random in torch 2.7.0."""
    assert stand_in.nccl.group_options.get("device_id") is None
