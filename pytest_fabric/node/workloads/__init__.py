"""Training loops on torch's own parallelism. Each is written once, for any device and any number of ranks."""

import sys
from importlib import import_module

from ..children import long_lived_imports
from .base import Workload

_CLASSES = {
    "ddp-v1": ("ddp", "Ddp"),
    "fsdp-v1": ("fsdp", "Fsdp"),
    "tensor_parallel-v1": ("tensor_parallel", "TensorParallel"),
    "pipeline-v1": ("pipeline", "Pipeline"),
    "moe-v1": ("moe", "Moe"),
}


def import_compiler() -> None:
    """Import `torch._dynamo`, which torch's optimizers and DDP need. That takes a second, and may start CUDA."""
    if "torch._dynamo" not in sys.modules:
        with long_lived_imports():
            import_module("torch._dynamo")


def workload_named(name: str) -> type[Workload]:
    """Import a workload on demand: the parts of torch that it needs take seconds to load, and may start CUDA."""
    if name not in _CLASSES:
        raise ValueError(f"there is no workload {name!r}; this node has {', '.join(_CLASSES)}")
    module, attribute = _CLASSES[name]
    import_compiler()
    found: type[Workload] = getattr(import_module(f".{module}", __name__), attribute)
    return found
