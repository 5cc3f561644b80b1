"""What the forked ranks do. Each function runs on every rank, and returns plain data."""

import time
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_hook

from pytest_fabric.node.worker import Worker
from pytest_fabric.node.workloads.base import Workload
from tests.node.workloads import reference
from tests.support.running import DEADLINE


class Rank:
    def __init__(self, rank, size, ports):
        self.rank, self.size, self._ports, self.worker = rank, size, ports, Worker()
        self.call("open_device", kind="cpu", rank=rank, gpus=[])
        self.join()

    def call(self, method, **arguments):
        return self.worker.handle({"method": method, "arguments": arguments})

    def join(self):
        if self.rank == 0:
            port = self.call("host_store", address="127.0.0.1")
            for queue in self._ports[1:]:
                queue.put(port)
        else:
            port = self._ports[self.rank].get(timeout=DEADLINE)
        self.call("join", address="127.0.0.1", port=port, rank=self.rank, size=self.size)

    def prepare(self, workload, model, warmup=0):
        return self.call("prepare", probe="training", workload=workload, model=model, warmup=warmup)


def train(rank, workload, model, steps):
    """The losses of the workload and of one process. A profile comes between steps, and must change nothing."""
    adamw = torch.optim.AdamW

    def sensitive(parameters, **_):
        # With its usual eps, AdamW takes the same step however the gradients are scaled.
        return adamw(parameters, lr=1, eps=1, weight_decay=0)

    with patch.object(torch.optim, "AdamW", sensitive):
        rank.prepare(workload, model)
    trained = rank.worker._probe.workload
    losses = [trained.step().item()]
    profile = rank.call("profile", count=2)
    losses += [trained.step().item() for _ in range(steps - 1)]
    batches = [torch.empty_like(trained.batches) for _ in range(rank.size)]
    dist.all_gather(batches, trained.batches)
    distinct = [each for index, each in enumerate(batches) if not any(map(each.equal, batches[:index]))]
    return {
        "losses": losses,
        "replica": next(index for index, each in enumerate(distinct) if each.equal(trained.batches)),
        "expected": reference.losses(model, distinct, steps, sensitive) if rank.rank == 0 else None,
        "profile": profile,
        "faults": rank.call("finish")["faults"],
        "groups": len(dist.distributed_c10d._world.pg_map),
    }


def as_on_a_gpu(rank, workload, model):
    """With a GPU's precision and optimizer. Gives the types of the linear layers' results, and the faults."""
    types = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            types.add(str(output.dtype))

    with patch.object(Workload, "on_gpu", True), register_module_forward_hook(note):
        rank.prepare(workload, model, warmup=2)
        rank.call("profile", count=1)
        return [sorted(types), rank.call("finish")["faults"]]


def delayed(rank, workload, model, seconds):
    rank.prepare(workload, model, warmup=1)
    step = torch.optim.AdamW.step

    def slow(optimizer):
        time.sleep(seconds if rank.rank == 1 else 0)
        return step(optimizer)

    with patch.object(torch.optim.AdamW, "step", slow):
        return {"steps": rank.call("sample", count=2, repeats=1)["all"], **rank.call("profile", count=1)}


def poisoned(rank, workload, model):
    """The faults before and after one of rank 0's weights turns to NaN."""
    before = rank.prepare(workload, model, warmup=1)["faults"]
    if rank.rank == 0:
        with torch.no_grad():
            next(rank.worker._probe.workload.model.parameters()).mul_(float("nan"))
    rank.call("sample", count=1, repeats=1)
    rank.call("profile", count=1)
    return [before, rank.call("finish")["faults"]]


def refused(rank, workload, model):
    try:
        rank.prepare(workload, model)
    except ValueError as error:
        return str(error)
    return None


def _threads():
    return len(list(Path("/proc/self/task").iterdir()))


def group_after_group(rank, models):
    """The process's threads at first and after each round. A group that lingers would keep some."""
    threads = [_threads()]
    for _ in range(2):
        for workload, model in models.items():
            assert rank.prepare(workload, model, warmup=1)["faults"] == {}
            rank.call("profile", count=1)
        rank.call("leave")
        rank.join()
        threads.append(_threads())
    return threads
