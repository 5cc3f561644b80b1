"""An ordinary Hugging Face training script, which knows nothing of pytest-fabric. It logs its own clock to a file."""

import os
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            with Path("clock.txt").open("a") as file:
                print(state.global_step, time.perf_counter(), file=file)


def main():
    torch.set_num_threads(1)
    config = GPT2Config(vocab_size=512, n_positions=128, n_embd=96, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(512, (256, 128))]
    arguments = TrainingArguments(
        "out",
        max_steps=100_000,
        per_device_train_batch_size=4,
        use_cpu=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        report_to=[],
    )
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main()
