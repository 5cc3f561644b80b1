"""Made-up output in the shape that each framework prints. A script is a list of times and the text printed then."""

from datetime import datetime, timedelta
from itertools import accumulate

BEGAN = datetime(2031, 5, 6, 7, 8, 9)
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nValueError: no\n'


def stamp(time):
    return (BEGAN + timedelta(seconds=time)).isoformat(" ", "milliseconds")


def cancelled(time, why=" DUE TO TIME LIMIT"):
    when = (BEGAN + timedelta(seconds=time)).isoformat(timespec="seconds")
    return f"slurmstepd: error: *** STEP 41.0 ON oak1 CANCELLED AT {when}{why} ***\n"


def bar(step, total, time, description="", postfix="", rate="9.99it/s"):
    """By default its rate has nothing to do with the steps, which shows that the rate is never read."""
    elapsed = f"{int(time) // 60:02}:{int(time) % 60:02}"
    return f"\r{description}{100 * step // total:3}%|##   | {step}/{total} [{elapsed}<00:09, {rate}{postfix}]"


def _megatron(figure):
    def line(step, seconds, time, loss):
        middle = f"consumed samples: {8 * step} | elapsed time per iteration {figure(seconds)}"
        return f" [{stamp(time)}] iteration {step:8}/   90000 | {middle} | lm loss: {loss} |\n"

    return line


LINES = {
    "megatron": _megatron(lambda seconds: f"(ms): {seconds * 1000:.1f}"),
    "megatron in seconds": _megatron(lambda seconds: f"(s): {seconds:.2f}"),
    "megatron with a running mean": _megatron(lambda seconds: f"(ms): {seconds * 1000:.1f}/1.5"),
    "megatron with equals signs": lambda step, seconds, time, loss: (
        f" iteration={step:8}/   90000 | elapsed_time_per_iteration_ms={seconds * 1000:.1f} | lm loss={loss} |\n"
    ),
    "nemo": lambda step, seconds, time, loss: (
        f"global_step: {step} | reduced_train_loss: {loss} | train_step_timing in s: {seconds:.3f} | lr: 0.1\n"
    ),
    "maxtext": lambda step, seconds, time, loss: (
        f"completed step: {step}, seconds: {seconds:.3f}, TFLOP/s/device: 1.000, total_weights: 64, loss: {loss}\n"
    ),
    "torchtitan": lambda step, seconds, time, loss: (
        f"[titan] {stamp(time).replace('.', ',')} - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss:  {loss}  "
        "grad_norm:  1.0000  memory:  2.00GiB(2.50%)  tps: 1,234  tflops: 1.00  mfu: N/A\n"
    ),
    "deepspeed": lambda step, seconds, time, loss: (
        f"loss = {loss}\n[{stamp(time)}] [INFO] [logging.py:1:log_dist] [Rank 0] step={step}, skipped=0, lr=[0.1]\n"
        f"[{stamp(time)}] [INFO] epoch=0/micro_step=9/global_step={step + 70}, RunningAvgSamplesPerSec=5.0\n"
    ),
    "deepspeed with only its timer": lambda step, seconds, time, loss: (
        f"[{stamp(time)}] [INFO] epoch=0/micro_step=9/global_step={step}, RunningAvgSamplesPerSec=5.0\nloss {loss}\n"
    ),
    "deepspeed pipeline": lambda step, seconds, time, loss: (
        f"[{stamp(time)}] [INFO] [logging.py:1:log_dist] [Rank 0] step={step}, skipped=0, lr=[0.1]\n"
        f"steps: {step} loss: {loss} iter time (s): {seconds:.3f} samples/sec: 5.000\n"
    ),
    "huggingface": lambda step, seconds, time, loss: (
        f"{bar(step, 900, time)}\r   \r{{'loss': '{loss}', 'epoch': '0.1'}}\n{bar(step, 900, time)}"
    ),
    "lightning": lambda step, seconds, time, loss: (
        bar(step, 900, time, "Epoch 0: ") + bar(step, 900, time, "Epoch 0: ", f", v_num=0, train_loss={loss}")
    ),
    "tqdm": lambda step, seconds, time, loss: bar(step, 900, time, "Training: ", f", loss={loss}"),
    "pattern": lambda step, seconds, time, loss: f"step {step} took {seconds * 1000:,.1f} ms, loss {loss}\n",
}


def script(kind, durations, *, bad_step=None, every=1, without=()):
    """The steps count from 1. A line of every few steps shows their mean."""
    times = list(accumulate(durations, initial=0))
    return [
        (time, LINES[kind](step, (time - times[step - every]) / every, time, "nan" if step == bad_step else "2.5"))
        for step, time in enumerate(times)
        if step and step % every == 0 and step not in without
    ]


def then(printed, text, after=0.01):
    return [*printed, (printed[-1][0] + after, text)]
