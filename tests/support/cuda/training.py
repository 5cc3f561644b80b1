"""DDP and autocast for CUDA, checked and recorded, and then run by their CPU forms."""

import torch
from torch.nn.parallel import DistributedDataParallel

from tests.support.cuda.timeline import Misuse, memory_of


class Training:
    def __init__(self):
        self._real_wrap, self._real_autocast = DistributedDataParallel.__init__, torch.autocast
        self.device_ids = []
        self.autocasts = []

    def wrap(self, ddp, module, device_ids=None, **options):
        gpus = {memory_of(parameter).gpu for parameter in module.parameters()}
        if None in gpus or (device_ids is not None and set(device_ids) != gpus):
            raise Misuse(f"DDP is given device_ids={device_ids} for a model on {gpus}")
        self.device_ids.append(device_ids)
        with torch._C.DisableTorchFunction():
            self._real_wrap(ddp, module, **options)

    def autocast(self, device_type, dtype=None, enabled=True):
        self.autocasts.append((device_type, dtype, enabled))
        return self._real_autocast("cpu", dtype, enabled=enabled and device_type == "cuda")
