"""Which GPU a worker opens, and why it cannot."""

import os
from unittest.mock import patch

import pytest
import torch

from pytest_fabric.node.protocol import Failure
from tests.support.cuda.runtime import cuda_error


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


def refusal(worker, uuids):
    with pytest.raises(Failure) as raised:
        worker.open(uuids)
    return raised.value.kind, raised.value.message


def test_another_gpu_than_the_one_named_is_refused(worker, node):
    node.obeys_visible_devices = False
    opened = node.uuids[2].removeprefix("GPU-")
    assert refusal(worker, node.uuids) == ("gpu", f"CUDA opened {opened} in place of {node.uuids[0]}")


def test_a_gpu_that_cuda_cannot_use_is_refused(worker, node):
    listed = [*node.uuids, "GPU-unknown-to-cuda"]
    assert refusal(worker, listed) == ("gpu", "CUDA can use 3 of the 4 GPUs that NVML lists")


def test_a_node_where_cuda_finds_no_gpu_is_refused(worker):
    message = "CUDA cannot use GPU 0 (RuntimeError: No CUDA GPUs are available)"
    assert refusal(worker, ["GPU-unknown-to-cuda"]) == ("gpu", message)


def test_a_mig_instance_is_refused_even_where_torch_gives_no_uuid(worker, node):
    node.gives_uuid, node.gpu_name = False, "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    message = f"CUDA opened {node.gpu_name}, which is only a part of {node.uuids[0]}"
    assert refusal(worker, node.uuids) == ("gpu", message)


def test_a_gpu_that_adds_wrongly_is_refused(worker, node):
    with patch.object(torch, "ones", torch.zeros):
        assert refusal(worker, node.uuids) == ("gpu", "the device adds up 1,024 ones wrongly, to 0")


@pytest.mark.parametrize(("hip", "ending"), [(None, "is not a CUDA build"), ("6.4.4", "but one for ROCm 6.4.4")])
def test_a_torch_without_cuda_is_refused(worker, node, hip, ending):
    with patch.multiple(torch.version, cuda=None, hip=hip):
        kind, message = refusal(worker, node.uuids)
    assert kind == "torch_without_cuda"
    assert message.endswith(ending)


def test_a_torch_without_nccl_is_refused(worker, node):
    with patch.object(torch.distributed, "is_nccl_available", lambda: False):
        assert refusal(worker, node.uuids)[0] == "torch_without_cuda"


@pytest.mark.parametrize(
    ("knobs", "kind", "quoted"),
    [
        ({"driver_cuda": "12.8"}, "torch_newer_than_driver", "driver on your system is too old (found version 12080)"),
        (
            {"driver_cuda": "12.8", "torch_cuda": "12.6", "nccl_cuda": "13.0"},
            "torch_newer_than_driver",
            "Cuda failure 'CUDA driver version is insufficient",
        ),
        ({"capability": "7.0"}, "torch_without_kernels", "no kernel image is available"),
        ({"capability": "10.0", "arch_list": "sm_80 sm_90"}, "torch_without_kernels", "no kernel image is available"),
    ],
)
def test_a_wheel_that_does_not_suit_the_node_is_found_on_opening(worker, node, knobs, kind, quoted):
    vars(node).update(knobs)
    found, message = refusal(worker, node.uuids)
    assert found == kind
    assert quoted in message


@pytest.mark.parametrize(
    "knobs",
    [{"driver_cuda": "12.2", "torch_cuda": "12.8"}, {"capability": "10.0", "arch_list": "sm_90 compute_90"}],
)
def test_an_odd_pair_that_works_is_not_refused(worker, node, knobs):
    vars(node).update(knobs)
    assert worker.open(node.uuids)["uuid"] == node.uuids[0]


@pytest.mark.parametrize("call", ["ones", "mm"])
@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "gpu"),
        (RuntimeError("CUDA error: no kernel image is available for execution"), "torch_without_kernels"),
        (cuda_error(222, "the provided PTX was compiled with an unsupported toolchain."), "torch_newer_than_driver"),
    ],
)
def test_an_error_of_torchs_or_cublas_first_kernel_has_its_kind(worker, node, call, error, kind):
    with patch.object(torch, call, side_effect=error):
        assert refusal(worker, node.uuids)[0] == kind


def test_an_error_code_counts_whatever_the_wording(worker, node):
    error = RuntimeError("CUDA error: reworded")
    error.error_code = 214
    with patch.object(torch, "ones", side_effect=error):
        assert refusal(worker, node.uuids)[0] == "gpu"


@pytest.mark.parametrize(
    ("capability", "arch_list", "raised"),
    [
        ("7.0", "sm_75 sm_90a compute_90", Failure),
        ("12.0", "sm_90 sm_100", Failure),
        ("8.9", "sm_80 sm_90", RuntimeError),
        ("10.3", "sm_100f", RuntimeError),
        ("12.0", "sm_90 compute_90", RuntimeError),
        ("9.0", "", RuntimeError),
    ],
)
def test_an_unknown_error_is_laid_to_the_wheel_only_if_it_has_no_kernels(worker, node, capability, arch_list, raised):
    node.capability, node.arch_list = capability, arch_list
    with (
        patch.object(torch, "ones", side_effect=cuda_error(500, "named symbol not found")),
        pytest.raises(raised, match="named symbol not found") as caught,
    ):
        worker.open(node.uuids)
    assert raised is RuntimeError or caught.value.kind == "torch_without_kernels"


def test_another_error_of_cublas_is_left_to_the_checks_that_need_it(worker, node):
    with patch.object(torch, "mm", side_effect=RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")):
        worker.open(node.uuids)
    assert worker.measure(1, 1, probe="copy", flows=["host>0"], size=1024)["host>0"]


def test_another_error_of_nccl_is_left_to_the_first_group_and_nccl_is_not_started_again(worker, node):
    worker.open(node.uuids, env={"NCCL_NET": "mistyped"})
    del os.environ["NCCL_NET"]
    assert worker.measure(1, 1, probe="copy", flows=["host>0"], size=1024)["host>0"]
    with pytest.raises(RuntimeError, match="Failed to initialize any NET plugin"):
        worker.join_alone()


def test_the_group_is_not_bound_to_a_device(member, stand_in):
    """Binding hangs at random in torch 2.7.0."""
    assert stand_in.nccl.group_options.get("device_id") is None
