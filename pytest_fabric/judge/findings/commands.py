"""Stock commands with which a provider can reproduce a result."""

import shlex
from collections.abc import Sequence

from pytest_fabric.checks.tools import nccl_tests_name
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.records import TrialStart


def gpu_command(trial_start: TrialStart, rail: int | None = None) -> str | None:
    measurement, nodes = trial_start.measurement, trial_start.nodes
    if measurement.probe in ("training", "command"):
        return None
    if measurement.probe == "copy":
        both = "bidirectional_" if measurement.direction == "both" else ""
        if measurement.between == "host":
            gpus = "all" if measurement.at_once else "device"
            return f"nvbandwidth -t host_to_{gpus}_{both}memcpy_ce {gpus}_to_host_{both}memcpy_ce"
        if measurement.at_once:
            # nvbandwidth has no test in which every GPU sends. The busbw of this one is what each GPU sends.
            return f"alltoall_perf -b {measurement.size} -e {measurement.size} -g {trial_start.ranks}"
        return f"nvbandwidth -t device_to_device_{both}memcpy_write_ce"
    op = measurement.op or "sendrecv"
    program = f"{nccl_tests_name(op)}_perf -b {measurement.size} -e {measurement.size}"
    if len(nodes) == 1:
        return f"{program} -g {trial_start.ranks}"
    if measurement.probe == "message" or measurement.scope == "rail":
        gpu = rail or trial_start.rail or 0
        pinned = f"-x CUDA_DEVICE_ORDER=PCI_BUS_ID -x CUDA_VISIBLE_DEVICES={gpu}"
        return f"mpirun -H {_hosts(nodes, 1)} {pinned} {program} -g 1"
    return f"mpirun -H {_hosts(nodes, trial_start.ranks)} {program} -g 1"


def _hosts(nodes: Sequence[str], slots: int) -> str:
    return shlex.quote(",".join(f"{node}:{slots}" for node in nodes))


def command_for(trial_start: TrialStart, evidence: Evidence, rail: int | None = None) -> str | None:
    if evidence.run.device == "cuda":
        return gpu_command(trial_start, rail)
    return (
        connection_command(trial_start.nodes[0], trial_start.nodes[1], evidence, rail)
        if len(trial_start.nodes) == 2
        else None
    )


def connection_command(client: str, server: str, evidence: Evidence, rail: int | None) -> str:
    """gloo and the ranks' first contact both use TCP, which the GPU tools would not exercise."""
    reached = evidence.reached.get((server, rail or 0))
    address = shlex.quote(reached.address if reached else server)
    return f"iperf3 -s  # on {server}\niperf3 --bidir -c {address}  # on {client}"
