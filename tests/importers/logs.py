"""Made-up output in the form of nccl-tests. As a program: HOST:RANKS,... OP SIZE [HOST,HOST that are slow]."""

import sys


def nccl_log(hosts, op="sendrecv", rates=None, *, ranks=1, wrong=0, in_place=1.0, is_whole=True, is_named=True):
    """`rates` gives algbw in GB/s by size."""
    count = len(hosts) * ranks
    factor = (count - 1) / count if op in ("all_gather", "reduce_scatter", "all_to_all") else 1
    factor = 2 * (count - 1) / count if op == "all_reduce" else factor
    lines = [f"# Collective test starting: {op}_perf"] if is_named else []
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 8 step: 2(factor) warmup iters: 1 iters: 20 validation: 1"]
    lines += ["#", "# Using devices"]
    for rank in range(count):
        lines += [f"#  Rank {rank} Group 0 Pid 1 on {hosts[rank // ranks]} device {rank % ranks} [0x1b] NVIDIA H200"]
    lines += [
        "#                                          out-of-place                       in-place",
        "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong",
        "#   (B)  (elements)                (us)  (GB/s) (GB/s)         (us)  (GB/s) (GB/s)",
    ]
    bus_rates = []
    redop = "sum" if op in ("all_reduce", "reduce_scatter", "reduce", "sendrecv") else "none"
    root = 0 if op in ("broadcast", "reduce") else -1
    for size, rate in ({2**30: 40} if rates is None else rates).items():
        cells = [f"{size / each / 1e3:.2f} {each:.2f} {each * factor:.2f} {wrong}" for each in (rate, rate * in_place)]
        lines += [f"  {size} {size // 4} float {redop} {root} {' '.join(cells)}"]
        bus_rates += [rate * factor, rate * in_place * factor]
    if is_whole:
        lines += [f"# Out of bounds values : {'1 FAILED' if wrong else '0 OK'}"]
        lines += [f"# Avg bus bandwidth    : {sum(bus_rates) / len(bus_rates):g}", "#"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    slots = dict(slot.split(":") for slot in sys.argv[1].split(","))
    is_slow = sorted(slots) == sorted("".join(sys.argv[4:]).split(","))
    rates = {int(sys.argv[3]): 4 if is_slow else 40}
    print(nccl_log(list(slots), sys.argv[2], rates, ranks=int(min(slots.values()))), end="")
