"""A parent that imports torch once, and forks real gloo ranks for each scenario that it is sent."""

import gc
import multiprocessing.connection
import sys
import time
import traceback
import warnings

import torch
import torch._dynamo  # Each rank's optimizer would import it.

from pytest_fabric.checks.presets import WORKLOADS
from pytest_fabric.node.protocol import MessageChannel, readable
from pytest_fabric.node.workloads import workload_named
from tests.node.workloads import scenarios

_SECONDS = 30


def _rank(scenario, rank, size, arguments, ports, reply):
    warnings.simplefilter("error")
    try:
        reply.send({"result": getattr(scenarios, scenario)(scenarios.Rank(rank, size, ports), **arguments)})
    except Exception:  # noqa: BLE001 (the test shows it)
        reply.send({"error": traceback.format_exc()})
    time.sleep(_SECONDS)  # Until it is killed: the others may not have finished.


def run(scenario, size, arguments):
    context = multiprocessing.get_context("fork")
    ports = [context.Queue() for _ in range(size)]
    pipes = [context.Pipe(duplex=False) for _ in range(size)]
    ranks = [
        context.Process(target=_rank, args=(scenario, rank, size, arguments, ports, pipes[rank][1]))
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    waiting, results = {pipe: rank for rank, (pipe, _) in enumerate(pipes)}, [None] * size
    try:
        while waiting:
            if not (ready := multiprocessing.connection.wait(waiting, _SECONDS)):
                return {"error": f"no reply from ranks {list(waiting.values())}"}
            if "error" in (reply := ready[0].recv()):
                return reply
            results[waiting.pop(ready[0])] = reply["result"]
        return {"results": results}
    finally:
        for process in ranks:
            process.kill()
            process.join(_SECONDS)


if __name__ == "__main__":
    # So far this has loaded the worker, as the agent does.
    heavy = ("torch.distributed.pipelining", "pytest_fabric.node.workloads.dtensor")
    assert not any(name in sys.modules for name in heavy), "a workload is imported before it is needed"
    torch.set_num_threads(1)
    for name in WORKLOADS:
        workload_named(name)
    gc.freeze()
    channel = MessageChannel(fd := int(sys.argv[1]), fd)
    while readable([channel], 10 * _SECONDS):
        for request in channel.receive():
            channel.send(run(**request), _SECONDS)
