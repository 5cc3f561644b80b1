"""DTensor and FSDP2, wherever this version of torch keeps them."""

from typing import TYPE_CHECKING

import torch

FSDP2_IS_PUBLIC = torch.__version__ >= "2.6"  # It compares as a version.

if TYPE_CHECKING or FSDP2_IS_PUBLIC:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor
else:
    from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed._tensor import DTensor

__all__ = ["FSDP2_IS_PUBLIC", "DTensor", "MixedPrecisionPolicy", "fully_shard", "local"]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the part of a tensor that this rank holds, without copying it."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor
