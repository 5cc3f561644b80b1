import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.kubernetes.cluster import NODES, running_cluster
from tests.lab.machine import only_lab
from tests.support.kubernetes_nodes import LEAF, SPINE
from tests.support.running import ROOT


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Three tainted GPU nodes, the user `tenant`, who may not exec, and the user `operator`, who may only exec."""
    assert os.geteuid() == 0, "a real kubelet needs root"
    tools = ROOT / ".venv/kubernetes"
    if not (tools / "installed").exists():
        subprocess.run([Path(__file__).with_name("install.sh"), tools], check=True, timeout=900)
    with only_lab(), running_cluster(tools, tmp_path_factory.mktemp("kubernetes")) as cluster:
        devices = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "8", "rdma/ib": "1"}}})
        for node, leaf in zip(NODES, ("leaf0", "leaf0", "leaf1"), strict=True):
            cluster.must(f"""
                kubectl label node {node} {LEAF}={leaf} {SPINE}=spine
                kubectl taint node {node} nvidia.com/gpu=present:NoSchedule
                kubectl patch node {node} --subresource=status --type=merge --patch='{devices}'
            """)
        cluster.must("""
            kubectl create role tenant --verb=create,get,list,watch,patch,delete \\
                --resource=jobs,services,configmaps,secrets
            kubectl create role reader --verb=get,list,watch --resource=pods,pods/log
            kubectl create role operator --verb=get,create --resource=pods,pods/exec
            kubectl create rolebinding tenant --role=tenant --user=tenant
            kubectl create rolebinding reader --role=reader --user=tenant
            kubectl create rolebinding operator --role=operator --user=operator
            kubectl get nodes -o json > nodes.json
        """)
        yield cluster
