"""The training step on a GPU: real forward, backward and optimizer, with a fixed virtual time for each kernel."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from tests.support.cuda.node import KERNEL_SECONDS

MODEL = {"layers": 1, "hidden": 16, "heads": 2, "sequence": 8, "batch": 2, "vocabulary": 32}


def test_it_trains_in_bf16_on_the_ranks_own_gpu(member, stand_in):
    products = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            products.add((output.dtype, output.device, module.weight.dtype))

    with register_module_forward_hook(note):
        member.measure(2, 1, probe="training", model=MODEL, warmup=1)
    assert products == {(torch.bfloat16, torch.device("cuda", 1), torch.float32)}
    assert stand_in.training.autocasts == [("cuda", torch.bfloat16, True)] * 3
    assert stand_in.training.device_ids == [[1]]


def test_a_sample_is_one_whole_step_and_the_gpu_never_waits_for_the_host(member, cuda):
    member.call("prepare", probe="training", model=MODEL, warmup=2)
    cuda.records.clear()
    first, *later = member.call("sample", count=4, repeats=1)["all"]
    assert len(cuda.named("backward")) == len(cuda.named("_fused_adamw_")) == 4
    step = len(cuda.records) / 4 * KERNEL_SECONDS
    assert later == pytest.approx([step] * 3, rel=1e-6)
    assert step < first < step + KERNEL_SECONDS, "the first begins on an idle GPU"


def test_compute_is_timed_on_the_gpu_and_is_the_whole_step(member, stand_in):
    member.call("prepare", probe="training", model=MODEL, warmup=2)
    step = member.call("sample", count=2, repeats=1)["all"][-1]
    profile = member.call("profile", count=2)
    assert profile["compute"][-1] == pytest.approx(step - KERNEL_SECONDS), "only the loss is not added up"
    assert profile["tokens"] == 16
    assert stand_in.training.device_ids == [[1]], "the copy is not under DDP"


def test_a_loss_that_is_not_finite_is_a_fault(member):
    member.call("prepare", probe="training", model=MODEL, warmup=1)
    with register_module_forward_hook(lambda module, inputs, output: output * float("nan")):
        member.call("sample", count=1, repeats=1)
    assert member.call("finish")["faults"] == {"all": "the loss is not finite at rank 0"}
