"""`ddp-v1`: every rank holds the whole model, and gradients are reduced during the backward pass."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .base import Workload
from .transformer import Transformer


class Ddp(Workload):
    def build(self) -> nn.Module:
        model = Transformer.of(self.sizes).to(self.torch_device)
        if self.alone:
            return model
        device_ids = [self.torch_device.index] if self.on_gpu else None
        return DistributedDataParallel(model, device_ids=device_ids, gradient_as_bucket_view=True)
