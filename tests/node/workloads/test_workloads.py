"""Every workload, through a Worker, on real gloo ranks."""

from importlib.metadata import version

import pytest

from pytest_fabric.checks.presets import WORKLOADS

FSDP_NEEDS_CUDA = version("torch").startswith(("2.4.", "2.5."))
SMALL = {"layers": 2, "hidden": 16, "heads": 2, "sequence": 8, "batch": 4, "vocabulary": 32}
MODELS = {name: SMALL for name in WORKLOADS if not (name == "fsdp-v1" and FSDP_NEEDS_CUDA)} | {
    "pipeline-v1": SMALL | {"microbatches": 2},
    "moe-v1": SMALL | {"experts": 2},
}
# Three ranks share none of these equally.
UNEVEN = {
    "tensor_parallel-v1": {"heads": 4},
    "pipeline-v1": {"layers": 4},
    "moe-v1": {"experts": 4},
}
SHARE_A_BATCH = {"tensor_parallel-v1", "pipeline-v1"}
DELAY = 0.2


def check_training(ranks, model, replicas):
    expected = ranks[0]["expected"]
    assert len(expected[0]) == replicas
    with_loss = [rank for rank in ranks if any(rank["losses"])]
    assert {rank["replica"] for rank in with_loss} == set(range(replicas))
    for rank in with_loss:
        assert rank["losses"] == pytest.approx([step[rank["replica"]] for step in expected], rel=1e-5)
    for rank in ranks:
        assert (rank["faults"], rank["groups"]) == ({}, 1)
        assert rank["profile"]["tokens"] == replicas * model["batch"] * model["sequence"]
        assert [seconds > 0 for seconds in rank["profile"]["compute"]] == [True, True]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("workload", MODELS)
def test_it_spans_the_group_and_trains_as_one_process_does(on_ranks, workload, size):
    model = WORKLOADS[workload]["cpu"] if size == 2 else MODELS[workload] | UNEVEN.get(workload, {})
    ranks = on_ranks(size, "train", workload=workload, model=model, steps=3)
    check_training(ranks, model, replicas=1 if workload in SHARE_A_BATCH else size)


@pytest.mark.parametrize("workload", UNEVEN)
def test_ranks_beyond_the_models_size_are_replicas(on_ranks, workload):
    ranks = on_ranks(4, "train", workload=workload, model=MODELS[workload], steps=3)
    check_training(ranks, MODELS[workload], replicas=2 if workload in SHARE_A_BATCH else 4)


@pytest.mark.parametrize("workload", [name for name in MODELS if name != "ddp-v1"])  # tests/cuda has that one.
def test_it_trains_with_a_gpus_precision_and_optimizer(on_ranks, workload):
    assert on_ranks(2, "as_on_a_gpu", workload=workload, model=MODELS[workload]) == [[["torch.bfloat16"], {}]] * 2


@pytest.mark.parametrize("workload", MODELS)
def test_a_slow_rank_slows_every_ranks_steps_and_only_its_own_compute(on_ranks, workload):
    healthy, slow = on_ranks(2, "delayed", workload=workload, model=MODELS[workload], seconds=DELAY)
    assert healthy["steps"][-1] > DELAY / 2
    assert healthy["compute"][-1] < DELAY / 2
    assert min(slow["compute"]) > DELAY


@pytest.mark.parametrize("workload", MODELS)
def test_a_loss_that_is_not_finite_is_a_fault(on_ranks, workload):
    ranks = on_ranks(2, "poisoned", workload=workload, model=MODELS[workload])
    assert [before for before, _ in ranks] == [{}, {}]
    seen_at = 1 if workload == "pipeline-v1" else 0
    assert ranks[seen_at][1] == {"all": f"the loss is not finite at rank {seen_at}"}


@pytest.mark.parametrize(
    ("workload", "sizes", "message"),
    [
        ("tensor_parallel-v1", {}, "raise `heads` to 3"),
        ("pipeline-v1", {}, "raise `layers` to 3"),
        ("moe-v1", {}, "raise `experts` to 3"),
        ("pipeline-v1", {"layers": 3, "microbatches": 3}, "`batch: 4` must be a multiple of `microbatches: 3`"),
        ("ddp-v0", {}, "there is no workload 'ddp-v0'"),
    ],
)
def test_what_cannot_run_says_what_to_change(on_ranks, workload, sizes, message):
    errors = on_ranks(3, "refused", workload=workload, model=MODELS.get(workload, SMALL) | sizes)
    assert [message in error for error in errors] == [True] * 3


def test_a_worker_runs_them_all_in_group_after_group_and_keeps_nothing(on_ranks):
    for first, *later in on_ranks(2, "group_after_group", models=MODELS):
        assert later == [first] * 2
