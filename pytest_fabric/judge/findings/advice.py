"""What to try after a miss."""

from pytest_fabric.evidence.records import TrialStart
from pytest_fabric.judge.findings.commands import gpu_command

SEE_NODES = "fix what the `nodes` check reports."
AFTER_NO_CONNECTION = "check the firewall and routes between them, or choose the network with --fabric-interface."

# Never more than "consistent with": the setting cannot be read without root, and may be as it should be.
_ACS = "consistent with PCIe ACS being on, which takes root to confirm, and which a virtual machine needs"

AFTER_ABORT = {
    "hang": (
        "raise `timeout` if the operation is only slow. The `aborted` record in evidence.jsonl has NCCL's last "
        "warnings, and NCCL_DEBUG_FILE=nccl.log keeps its whole log. "
        f"Between GPUs without NVLink, a hang is {_ACS}."
    ),
    "crash": "look for an out-of-memory kill or an Xid error in the kernel log.",
    "exception": "read the `aborted` record in evidence.jsonl. If memory ran out, use a smaller size.",
    "program": "run the command by hand with torchrun, and hold the pattern against its output.",
    "time": "raise `timeout`.",
    "timer": "use a larger size, and run it again.",
}

AFTER_WRONG_DATA = "do not train on this path. Unset any NCCL_* tuning, rerun, and report it to the provider."
AFTER_NO_PEER_ACCESS = "see `nvidia-smi topo -p2p r`. Consumer GPUs, and some virtual machines, have no peer access."
AFTER_OLD_TORCH = "install a newer torch there, which brings its own CUDA and NCCL, or name one with --fabric-python."
AFTER_UNDECIDED = "raise `timeout`, so that more samples are taken, and stop other work on the node."


def after_miss(trial_start: TrialStart, device: str) -> str:
    measurement = trial_start.measurement
    if measurement.probe in ("training", "command"):
        return "if the bandwidth and collective checks pass, look for other processes, or one hot or slow device."
    if measurement.scope in ("pairs", "halves"):
        return "read the findings, which say where the fault lies and how to reproduce it."
    if device == "cpu":
        return "stop other work on the machine, and check that the limit suits a CPU run."
    if measurement.probe == "collective":
        first = "check the NCCL_* settings in the report"
    elif measurement.between == "host":
        first = "check the GPU's PCIe link with `nvidia-smi -q`"
    else:
        first = "check `nvidia-smi nvlink -s` and `nvidia-smi topo -m`"
    hint = f"{first}, and compare with `{gpu_command(trial_start)}`."
    return f"{hint} Without NVLink, a slow peer copy is {_ACS}." if measurement.between == "peers" else hint
