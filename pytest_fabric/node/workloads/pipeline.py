"""`pipeline-v1`: each rank holds some layers, and passes microbatches on and their gradients back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from inspect import signature
from typing import Any

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, schedules
from torch.nn import functional

from .base import Workload, gradients_of, reduce_gradients, shares
from .transformer import Transformer


class Stage(nn.Module):
    """One rank's layers. The first stage takes tokens, the last gives logits, and `sent` is the dtype between them."""

    def __init__(
        self, model: Transformer, layers: range, sent: torch.dtype, precision: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        self._sent, self._precision = sent, precision
        self.first, self.last = layers.start == 0, layers.stop == len(model.blocks)
        if self.first:
            self.tokens, self.positions = model.tokens, model.positions
        self.blocks = nn.Sequential(*(model.blocks[layer] for layer in layers))
        self.head = model.head if self.last else nn.Identity()

    def forward(self, received: torch.Tensor) -> torch.Tensor:
        # Autocast is entered here, because the schedule also runs backward passes, which must be outside autocast.
        with self._precision():
            states = self.tokens(received) + self.positions if self.first else received.float()
            result: torch.Tensor = self.head(self.blocks(states))
        return result.to(self._sent)


class Pipeline(Workload):
    def ranks_per_batch(self) -> int:
        return self.degree("layers")

    def build(self) -> nn.Module:
        sizes, stages = self.sizes, self.ranks_per_batch()
        self._microbatches = sizes["microbatches"]
        if sizes["batch"] % self._microbatches:
            raise ValueError(f"`batch: {sizes['batch']}` must be a multiple of `microbatches: {self._microbatches}`")
        place, counts = self.rank % stages, shares(sizes["layers"], stages)
        layers = range(sum(counts[:place]), sum(counts[: place + 1]))
        sent = torch.bfloat16 if self.on_gpu else torch.float32
        self._stage = stage = Stage(Transformer.of(sizes), layers, sent, self.precision).to(self.torch_device)

        tokens = self.batches[0, : sizes["batch"] // self._microbatches, :-1].contiguous()
        self._states, logits = (
            torch.randn(*tokens.shape, sizes[width], dtype=sent, device=self.torch_device, requires_grad=True)
            for width in ("hidden", "vocabulary")
        )
        if self.alone:
            return stage
        group = self.subgroups.consecutive(stages)
        self._replicas = self.subgroups.replicas(stages)
        # Given both examples, torch does not have the ranks exchange pickled shapes.
        examples = tokens if stage.first else self._states, logits if stage.last else self._states
        piped = PipelineStage(stage, place, stages, self.torch_device, *examples, group=group)
        # 1F1B sends and receives in one batch. Older torch waits for only part of a batch, and gloo then hangs.
        can_batch = self.device.is_gpu or hasattr(schedules, "_wait_batch_p2p")
        kind = Schedule1F1B if can_batch and self._microbatches >= stages else ScheduleGPipe
        self._schedule = kind(
            piped, self._microbatches, loss_fn=self._loss, **_supported_options(kind, scale_grads=False)
        )
        self._step_options = _supported_options(self._schedule.step, return_outputs=False)
        return stage

    def backpropagate(self, batch: torch.Tensor) -> torch.Tensor:
        tokens, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
        losses: list[torch.Tensor] = []
        if self.alone:
            for microbatch in zip(tokens.chunk(self._microbatches), targets.chunk(self._microbatches), strict=True):
                self._pass_alone(*microbatch)
        else:
            inputs = [tokens] if self._stage.first else []
            self._schedule.step(
                *inputs, target=targets if self._stage.last else None, losses=losses, **self._step_options
            )
            if self._replicas is not None:
                reduce_gradients(gradients_of(self.model.parameters()), self._replicas, self._replicas.size())
        return torch.stack(losses).detach().sum() if losses else torch.zeros((), device=self.torch_device)

    def _pass_alone(self, tokens: torch.Tensor, targets: torch.Tensor) -> None:
        """Random states stand in for what the neighbours would send."""
        result = self._stage(tokens if self._stage.first else self._states.detach().requires_grad_())
        if self._stage.last:
            self._loss(result, targets).backward()
        else:
            result.backward(self._states.detach())

    def _loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # The loss is divided here, because only later versions of torch can average over microbatches.
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten()) / self._microbatches


def _supported_options(function: Callable[..., object], **options: object) -> dict[str, Any]:
    """Return those of the options that the function accepts in this version of torch."""
    return {name: value for name, value in options.items() if name in signature(function).parameters}
