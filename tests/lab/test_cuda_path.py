"""`device: cuda` on two lab nodes. The network is real; the GPUs, NCCL and its log are stand-ins."""

import shlex

from tests.lab.cluster import Lab
from tests.lab.scenarios import assert_rejected
from tests.support.cuda.node import Node
from tests.support.cuda.stand_in import agent_environment
from tests.support.hardware import scenarios

THRESHOLDS = """
confidence: none
topology: {gpus: {count: 2}, identical_nodes: true}
bandwidth:
  rails: {between: nodes, size: 1 KiB, floor: 1 Gb/s, min_samples: 1, transport: IB, gpudirect: true}
collectives:
  sum: {op: all_reduce, size: 1 KiB, ceiling: {p50: 1 ms}, transport: IB}
"""


def test_gpudirect_that_is_off_on_one_node_is_found_in_its_log(project, tmp_path):
    for name in ("n1", "n2"):
        machine = scenarios.hgx_h100(gpus=2)
        for gpu in machine.gpus:
            gpu.uuid = gpu.uuid[:-4] + name[1] + gpu.uuid[-3:]
        # Flows are kept busy for a time on the made-up link, and the lab's slow link must really carry those bytes.
        node = Node([gpu.uuid for gpu in machine.gpus], gpudirect=name == "n1", message_rate=2e8)
        variables = machine.install(tmp_path / name) | agent_environment(node, tmp_path / f"{name}-site")
        settings = shlex.join(f"{key}={value}" for key, value in variables.items())
        project.write(name, f'exec env GLOO_SOCKET_IFNAME=rail0 {settings} "$@"')
    with Lab([2]) as lab:
        hosts, enter = lab.exec_options()
        run = project.fabric(hosts, f"{enter} sh {project.path}/{{host}}", thresholds=THRESHOLDS)
    assert_rejected(run, [("node", "n2")], {"rails-path-quiet-n2": "fail"})
    assert "without GPUDirect RDMA" in run.summary["findings"][0]["message"]
    assert len({nic for nics in run.summary["rails"]["n1"].values() for nic in nics}) == 2
