"""What to try after a miss."""

from pytest_fabric.spec.checks import TimedCheck

_NCCL_TESTS = {"all_to_all": "alltoall"}

AFTER_NODE_FAULT = {
    "lost": "check that the node is up, and its kernel log for an out-of-memory kill.",
    "survey": "see whether `nvidia-smi` answers there, and look for Xid errors in the kernel log.",
    "gpu": "run `nvidia-smi` there; in a container, check that it was given the GPUs and the driver.",
    "workers": (
        "run `python -c 'import torch; print(torch.ones(1, device=\"{device}\"))'` there. "
        "CUDA error 802 means that Fabric Manager is not running."
    ),
}

AFTER_ABORT = {
    "hang": "raise `timeout` if the operation is only slow; otherwise rerun with NCCL_DEBUG=INFO.",
    "crash": "look for an out-of-memory kill or an Xid error in the kernel log.",
    "exception": "read the `aborted` record in evidence.jsonl. If memory ran out, use a smaller size.",
    "time": "raise `timeout`.",
}

AFTER_WRONG_DATA = "do not train on this path. Unset any NCCL_* tuning, rerun, and report it to the provider."
AFTER_NO_PEER_ACCESS = "see `nvidia-smi topo -p2p r`. Consumer GPUs, and some virtual machines, have no peer access."
AFTER_UNDECIDED = "raise `timeout`, so that more samples are taken, and stop other work on the node."


def after_miss(check: TimedCheck, device: str, ranks: int) -> str:
    measurement = check.measurement
    if measurement.probe == "training":
        return "if the bandwidth and collective checks pass, look for other processes, or one hot or slow device."
    if device == "cpu":
        return "stop other work on the machine, and check that the limit suits a CPU run."
    if measurement.probe == "collective":
        program = f"{_NCCL_TESTS.get(measurement.op or '', measurement.op)}_perf"
        command = f"{program} -b {measurement.size} -e {measurement.size} -g {ranks}"
        return f"check the NCCL_* settings in the report, and compare with nccl-tests: `{command}`."
    both = "bidirectional_" if measurement.direction == "both" else ""
    if measurement.between == "host":
        tests = f"host_to_device_{both}memcpy_ce device_to_host_{both}memcpy_ce"
        return f"check the GPU's PCIe link with `nvidia-smi -q`, and compare with `nvbandwidth -t {tests}`."
    test = f"device_to_device_{both}memcpy_write_ce"
    return f"check `nvidia-smi nvlink -s` and `nvidia-smi topo -m`, and compare with `nvbandwidth -t {test}`."
