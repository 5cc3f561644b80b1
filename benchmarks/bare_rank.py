"""One rank of a plain torch.distributed loop on gloo, which shares no code with the probes.

bare_rank.py launched OP SIZE COUNT    under torchrun: COUNT operations
bare_rank.py timed OP:SIZE...          with RANK, WORLD_SIZE and MASTER_* set: prints the seconds of each, as JSON
"""

import json
import sys
import time

import torch
import torch.distributed as dist

TIMED_OPERATIONS = 20
"""In one loop, as nccl-tests has it."""


def operation(op, size):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole, other, share = torch.zeros(size // 4), torch.zeros(size // 4), torch.zeros(size // 4 // ranks)

    def sendrecv():
        for work in [dist.irecv(other, (rank - 1) % ranks), dist.isend(whole, (rank + 1) % ranks)]:
            work.wait()

    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather": lambda: gather(whole, share),
        "reduce_scatter": lambda: scatter(share, whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "reduce": lambda: dist.reduce(whole, 0),
        "sendrecv": sendrecv,
    }[op]


def mean_seconds(run):
    """Of one operation, averaged over the ranks."""
    run()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(TIMED_OPERATIONS):
        run()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds)
    return seconds.item() / TIMED_OPERATIONS / dist.get_world_size()


def main(mode, *arguments):
    dist.init_process_group("gloo")
    if mode == "launched":
        run = operation(arguments[0], int(arguments[1]))
        for _ in range(int(arguments[2])):
            run()
    else:
        cases = (case.split(":") for case in arguments)
        print(json.dumps([mean_seconds(operation(op, int(size))) for op, size in cases]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
