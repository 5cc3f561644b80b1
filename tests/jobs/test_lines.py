"""What is read from single lines of a job's output."""

from contextlib import nullcontext

import pytest

from pytest_fabric.node.job_health import JobHealth
from pytest_fabric.node.step_formats import FORMATS
from pytest_fabric.node.step_log import PatternReader

TOOK = r"step (?P<step>\d+).* took (?P<ms>[\d.]+)"


@pytest.mark.parametrize(
    ("pattern", "line", "step", "ms"),
    [
        (TOOK, "step 7 took 1,100.0 ms", 7, 1100),
        (TOOK, "step 1,007 took 1'100 ms", 1007, 1100),
        (TOOK, "step 7 took 1.1e+03 ms", 7, 1100),
        (TOOK, "step 7, it took 12.5.", 7, 12.5),
        (TOOK, "step 7 took 12, loss 3", 7, 12),
        (TOOK, "step 7 took .5", 7, 0.5),
        (r"took (?P<ms>\d+)", "took 12.75 ms", None, 12.75),
        (r".*(?P<ms>[\d.]+) ms", "took 1,250.5 ms", None, 1250.5),
        (r"^(?P<step>\d+),(?P<ms>[\d.]+),", "7,100,250", 7, 100),
        (r"at \d+\.(?P<step>\d+) in (?P<s>\S+)s", "at 3.100 in 2s", 100, 2000),
    ],
)
def test_a_number_is_read_whole(pattern, line, step, ms):
    [read] = PatternReader(pattern).read(line, None)
    assert (read.number, read.seconds * 1000) == (step, pytest.approx(ms))


@pytest.mark.parametrize("group", [r"\S+", r"-?[\w.]+"])
@pytest.mark.parametrize("text", ["nan", "inf", "0", "-3", "1.2.3", "1,5", "1.100,0", "1e999", "1m20"])
def test_a_time_that_is_no_plain_positive_number_is_refused(group, text):
    with pytest.raises(ValueError, match="in: took"):
        PatternReader(f"took (?P<ms>{group})").read(f"took {text}", None)


@pytest.mark.parametrize(
    ("line", "is_bad"),
    [
        ("step 3 | lm loss: NAN | grad norm: 1.0", True),
        ("Loss=-inf", True),
        ("train/loss tensor(nan, device='cuda:0')", True),
        ('{"eval_loss": NaN}', True),
        ("Epoch 1:  4%| | 2/50 [00:01<00:09, 2.0it/s, train_loss_step=nan.0]", True),
        ("{'loss': np.float32(nan)}", True),
        ("loss: tensor([inf], grad_fn=<Mean>)", True),
        ("loss/main   = NaN", True),
        ("lm loss value: nan", True),
        ("Loss (avg): nan", True),
        ("losses: [nan, 2.0]", True),
        ("loss_scale: inf, loss_clip=inf, loss_is_nan: False, loss_fn: nanmean", False),
        ("best_loss: inf, loss: inf", True),
        ("{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.1}", True),
        ("number_of_nan_iterations=  2 |", True),
        ("{'loss': 2.5, 'grad_norm': nan, 'epoch': 0.1}", False),
        ("best_val_loss: inf, min loss = inf", False),
        ("loss scale: inf | number of nan iterations:   0 |", False),
        ("loss info: none", False),
        ("Epoch 0:   0%|   | 0/50 [00:00<?, ?it/s, loss=nan]", False),
    ],
)
def test_a_loss_that_is_not_finite_is_told_from_what_looks_like_one(line, is_bad):
    health = JobHealth()
    health.read(1, line)
    assert bool(health.bad_loss) == is_bad


@pytest.mark.parametrize(
    ("numbers", "is_refused"),
    [
        ([98, 99, 100, 1, 2, 3, 101], True),
        ([4, 5, *range(1, 9), 6], True),
        ([10, 20, 1000, 30], True),
        ([1, 2, 1, 2, 1, 2, 3, 4], False),
        ([1, 10, 20, 25, 1, 10, 20, 30], False),
        ([28, 29, 30, *range(21, 40)], False),
        ([1000, 1, 2, 2, 4, 5], False),
    ],
)
def test_two_counters_are_told_from_epochs_and_restarts(numbers, is_refused):
    reader = PatternReader(r"step (?P<step>\d+)")
    with pytest.raises(ValueError, match="two different counters") if is_refused else nullcontext():
        assert [step.number for each in numbers for step in reader.read(f"step {each}", 0)] == numbers


def test_torchtitans_validation_is_no_step():
    assert FORMATS["torchtitan"].reader().read("validate step: 10  loss:  2.5  memory:  1.00GiB(1.00%)", 0) == []


@pytest.mark.parametrize(
    ("name", "median"),
    [
        ("megatron-deepspeed-full", 75.2496),
        ("megatron-srun-prefix", 0.087),
        ("megatron-slow-first-step", 243.4383),
        ("nemo-train-step-timing", 47.12),
    ],
)
def test_real_logs_are_read(captures, name, median):
    reader = FORMATS[name.partition("-")[0]].reader()
    lines = (captures / "step-logs" / f"{name}.log").read_text().splitlines()
    seconds = sorted(step.seconds for line in lines for step in reader.read(line, None))
    assert seconds[len(seconds) // 2] == pytest.approx(median)
