"""What to do about a node that cannot be used."""

import shlex
from typing import NamedTuple

from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.records import FaultKind, NodeFault
from pytest_fabric.judge.contrast import blameless_nodes
from pytest_fabric.judge.findings.wheels import wheel_advice
from pytest_fabric.judge.shortages import closed_rdma_devices


class Remedy(NamedTuple):
    hint: str
    command: str | None = None
    """A command that fixes the fault, or reproduces it without this tool.

    `remedy_for` fills in `{node}` and `{device}`.
    """


_TRY_TORCH = "python3 -c 'import torch; print(torch.ones(1, device=\"{device}\"))'"
_FABRIC_MANAGER = "CUDA error 802 usually means that Fabric Manager is not running."
_TORCH_FAULTS = ("torch_import", "torch_without_cuda", "torch_newer_than_driver", "torch_without_kernels")

_REMEDIES: dict[FaultKind, Remedy] = {
    "lost": Remedy("check that the node is up and can be reached, and its kernel log for an out-of-memory kill."),
    "launcher_usage": Remedy(
        "correct --fabric-exec. Its program must exist, pass stdin on, and give no terminal.",
        "pytest --fabric --fabric-hosts={node} --fabric-exec='kubectl exec -i {{host}} --'",
    ),
    "launcher_rights": Remedy(
        "ask for the rights to get pods and to create pods/exec in that namespace. An administrator can grant them.",
        "kubectl create role fabric --verb=get,create --resource=pods,pods/exec\n"
        "kubectl create rolebinding fabric --role=fabric --user=YOUR_USER",
    ),
    "launcher_busy": Remedy(
        "check the jump host, API server or Slurm controller that refused the start, or allow more time for retries.",
        "pytest --fabric --fabric-connect-timeout=15min",
    ),
    "launcher_ports": Remedy(
        "ask for a wider SrunPortRange, since each node takes four ports, or reach the nodes with --fabric-hosts.",
        "scontrol show config | grep SrunPortRange",
    ),
    "python": Remedy(
        "name an interpreter that every node has, with Python 3.10 or newer and torch.",
        "pytest --fabric --fabric-python=python3",
    ),
    "paused": Remedy(
        "run it again, on a machine that does not sleep, and do not suspend it.", "nohup pytest --fabric &"
    ),
    "busy": Remedy("wait for the other run to end, or stop it, and run this one again."),
    "surplus": Remedy("set `ranks_per_node`, so that every node runs as many ranks."),
    "duplicate": Remedy("remove one of the two names from the list of hosts."),
    "interface": Remedy("name an interface that every node has, with --fabric-interface."),
    "isolated": Remedy("check the node's link, its switch port and its firewall."),
    "survey": Remedy("see whether `nvidia-smi` answers there, and look for Xid errors in the kernel log."),
    "gpu": Remedy("run `nvidia-smi` there; in a container, check that it was given the GPUs and the driver."),
    "device": Remedy(f"run `nvidia-smi` there, and look for Xid errors in the kernel log. {_FABRIC_MANAGER}"),
    "workers": Remedy(f"see whether torch works there by itself. {_FABRIC_MANAGER}", _TRY_TORCH),
}

_FOR_ALL_LOST = {
    "local": Remedy("look in the kernel log for what ended the agent, such as a memory limit, and run it again."),
    "ssh": Remedy(
        "check that ssh logs in without asking anything, and that this machine kept its connection. Then run it again.",
        "ssh -o BatchMode=yes {node} true",
    ),
    "slurm": Remedy(
        "check that the job is still running, and the options in --fabric-srun-args. Then run it again.",
        "srun --nodes=1 --ntasks=1 --nodelist={node} true",
    ),
    # The template itself is not in the evidence, because it may hold a credential.
    "exec": Remedy(
        "run the command of --fabric-exec by hand, with `true` appended, until it works. A run lasts only as long as "
        "those commands stay connected."
    ),
}
_FOR_A_LOGIN = {
    "ssh": Remedy("check the nodes' host keys, and add them to known_hosts.", "ssh {node} true"),
    "exec": Remedy("log in again, or renew the credentials that the command of --fabric-exec uses."),
}
_FOR_JOINING: dict[FaultKind, Remedy] = {
    "lost": Remedy(
        "read each such node's own output, and check that it was started and can reach node 0's port. If nodes start "
        "late, raise --fabric-connect-timeout."
    ),
    "launcher_login": Remedy(
        "give each node its own rank, and all the same node count, PYTEST_FABRIC_TOKEN and version of pytest-fabric."
    ),
    "launcher_rights": Remedy("give every node the same threshold file, or the same PYTEST_FABRIC_TOKEN."),
}


def remedy_for(fault: NodeFault, evidence: Evidence) -> Remedy:
    run = evidence.run
    if fault.kind in _TORCH_FAULTS and fault.node not in blameless_nodes(evidence):
        return Remedy("torch works on the other nodes, so ask for this one to be given the same driver and GPUs.")
    if fault.kind in _TORCH_FAULTS:
        return Remedy(*wheel_advice(fault.kind, evidence.inventories.get(fault.node)))
    if fault.kind == "isolated" and (shortage := closed_rdma_devices(fault.node, evidence)):
        return Remedy(shortage.hint)
    never_took_part = fault.node not in evidence.inventories
    if run.joining and fault.kind in _FOR_JOINING and (never_took_part or fault.node in blameless_nodes(evidence)):
        return _FOR_JOINING[fault.kind]
    if fault.kind == "launcher_login":
        hint, command = _FOR_A_LOGIN.get(run.launcher, _FOR_A_LOGIN["exec"])
    elif fault.kind == "lost" and fault.node in blameless_nodes(evidence):
        hint, command = _FOR_ALL_LOST.get(run.launcher, _FOR_ALL_LOST["local"])
    else:
        hint, command = _REMEDIES.get(fault.kind, _REMEDIES["workers"])
    return Remedy(hint, command and command.format(node=shlex.quote(fault.node), device=run.device))
