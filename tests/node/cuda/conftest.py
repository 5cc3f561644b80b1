import gc
import os
import uuid
from unittest.mock import patch

import pytest
import torch.distributed as dist

from tests.support.cuda.driving import LOOPBACK, Driver
from tests.support.cuda.node import Node
from tests.support.cuda.stand_in import installed


@pytest.fixture
def node():
    """A test may change it until the moment CUDA would look."""
    return Node([f"GPU-{uuid.UUID(int=0xA0 + place)}" for place in range(3)])


@pytest.fixture
def stand_in(node):
    with patch.dict(os.environ, LOOPBACK), installed(node) as parts:
        for name in ("CUDA_VISIBLE_DEVICES", "NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS"):
            os.environ.pop(name, None)
        yield parts
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def cuda(stand_in):
    return stand_in.cuda


@pytest.fixture
def worker(cuda):
    # As in the agent. The worker collects garbage after each probe, and would go through all of torch.
    gc.freeze()
    yield Driver(lambda: cuda.host.time)
    gc.unfreeze()


@pytest.fixture
def member(worker, node):
    """The worker of GPU 1, as rank 0 of a group of one: a mix-up of the two ranks shows."""
    worker.open(node.uuids, rank=1)
    worker.join_alone()
    return worker
