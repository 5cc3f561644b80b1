import base64
import json
import re

import pytest
import yaml

from pytest_fabric.cli import main
from tests.kubernetes import image
from tests.kubernetes.cluster import NODES, SLOW_NODE
from tests.support.running import ROOT, Finished

LIMITS = "device: cpu\nbandwidth:\n  rails: {between: nodes, size: 64 KiB, floor: 20 Mb/s}\n"
HEALTHY_NODES = "--node-selector=network.topology.nvidia.com/leaf=leaf0"
PATHS = {"gpu-a": ["spine", "leaf0"], "gpu-b": ["spine", "leaf0"], "gpu-c": ["spine", "leaf1"]}


@pytest.fixture
def manifest(tmp_path, capsys):
    def manifest(*options, limits=LIMITS):
        (tmp_path / "limits.yaml").write_text(limits)
        assert main(["manifest", f"--image={image.NAME}", f"--thresholds={tmp_path}/limits.yaml", *options]) == 0
        return capsys.readouterr().out

    return manifest


def run_job(cluster, text, name):
    """Applies the manifest as the tenant. Returns the Job's final condition, its pods, and pod 0's log."""
    cluster.must("kubectl apply -f -", user="tenant", stdin=text)
    cluster.wait_for(f"kubectl get job {name} -o jsonpath='{{..conditions[*].type}}' | grep -Ew 'Complete|Failed'", 400)
    ending = cluster.get(f"job {name}")["status"]["conditions"][-1]["type"]
    pods = {pod["spec"]["hostname"]: pod for pod in cluster.get(f"pods -l job-name={name}")["items"]}
    return ending, pods, cluster.must(printed_commands(text)[0], user="tenant")


def printed_commands(text):
    return re.findall(r"^#   (kubectl .*)", text, re.MULTILINE)


def exit_statuses(pods):
    return [pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] for pod in pods.values()]


def test_a_tenant_without_exec_finds_the_slow_node_and_gets_the_runs_folder(cluster, manifest, tmp_path):
    assert cluster.shell("kubectl auth can-i create pods --subresource=exec", user="tenant").stdout == "no\n"
    text = manifest(
        "--nodes=3", "--name=slow", "--gpus=8", "--rdma=rdma/ib=1", f"--switches={cluster.folder}/nodes.json"
    )
    ending, pods, log = run_job(cluster, text, "slow")
    nodes = {name: pod["spec"]["nodeName"] for name, pod in pods.items()}
    assert sorted(nodes.values()) == list(NODES)
    [slow_pod] = [name for name, node in nodes.items() if node == SLOW_NODE]
    assert (ending, exit_statuses(pods)) == ("Failed", [1, 1, 1]), log
    assert re.search(rf"Finding \(node\): {slow_pod} is slow.* ran on the Kubernetes node {SLOW_NODE}\.", log), log
    assert f"kubectl cordon {SLOW_NODE}\n" in log
    assert "Verdict: REJECT." in log

    _, fetch, clean_up = printed_commands(text)
    cluster.must(fetch, user="tenant", cwd=tmp_path)
    [folder] = (tmp_path / "fabric-results").iterdir()
    run = Finished(1, log, folder)
    assert (run.verdict, run.summary["bad_nodes"]) == ("reject", slow_pod)
    assert run.records("run")[0]["joining"] == {"authenticated": True, "kubernetes_nodes": nodes}
    assert run.records("switches")[0]["paths"] == {name: PATHS[node] for name, node in nodes.items()}
    token = base64.b64decode(cluster.get("secret slow")["data"]["token"]).decode()
    assert token not in log + json.dumps(pods) + "".join(file.read_text() for file in folder.iterdir())

    again = cluster.shell("kubectl apply -f -", user="tenant", stdin=manifest("--nodes=3", "--name=slow"))
    assert again.returncode == 1
    assert "immutable" in again.stderr
    cluster.must(clean_up, user="tenant")
    assert cluster.get("job,service,configmap,secret -l app.kubernetes.io/name=pytest-fabric")["items"] == []


def test_healthy_nodes_are_accepted_under_pod_security_and_the_volume_passes_the_gate(cluster, manifest, tmp_path):
    storage = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(tmp_path)}, **storage}
    claim = {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": "results", **storage}
    for kind, spec in {"PersistentVolume": volume, "PersistentVolumeClaim": claim}.items():
        created = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "results"}, "spec": spec}
        cluster.must("kubectl apply -f -", stdin=json.dumps(created))
    options = ["--nodes=2", "--tolerate=nvidia.com/gpu", HEALTHY_NODES, "--results-volume=results"]
    text = manifest(
        *options, "--pytest-args='--junitxml=$(PYTEST_FABRIC_KUBERNETES_NODE) $$.xml'", limits=f"nodes: 2\n{LIMITS}"
    )
    cluster.must("kubectl label namespace default pod-security.kubernetes.io/enforce=baseline")
    try:
        ending, pods, log = run_job(cluster, text, "fabric")
    finally:
        cluster.must("kubectl label namespace default pod-security.kubernetes.io/enforce-")
    assert (ending, exit_statuses(pods)) == ("Complete", [0, 0]), log
    assert "Verdict: ACCEPT." in log
    [folder] = (tmp_path / "fabric-results").iterdir()
    assert main(["gate", str(folder), f"--thresholds={tmp_path}/limits.yaml"]) == 0
    assert [file.name for file in tmp_path.glob("*.xml")] == ["$(PYTEST_FABRIC_KUBERNETES_NODE) $$.xml"]


def test_the_api_server_accepts_every_option_and_reads_text_as_text(cluster, manifest):
    texts = ["y", "N", "on", "1e3", "0o17", "1_000", "null", "~", "2026-01-01", "a: b # c", "x\n---\ny\n", "é\u2028😀"]
    annotations = {f"k{number}": text for number, text in enumerate(texts)} | {"y": "key"}
    options = [f"--annotation={key}={text}" for key, text in annotations.items()]
    options += ["--nodes=4096", f"--name={'n' * 50}", "--gpus=example.com/gpu=4", "--rdma=rdma/a=1", "--rdma=rdma/b=1"]
    options += ["--resource=memory=1.5Ti", "--resource=hugepages-2Mi=5120Mi", "--node-selector=n=1e3", "--tolerate=y"]
    text = manifest(*options, "--pull-secret=1", f"--switches={cluster.folder}/nodes.json")
    command = "kubectl apply --dry-run=server --validate=strict --warnings-as-errors -o json -f -"
    *_, files, _, job = json.loads(cluster.must(command, user="tenant", stdin=text))["items"]
    assert job["spec"]["template"]["metadata"]["annotations"] == annotations
    assert job["spec"]["template"]["spec"]["nodeSelector"] == {"n": "1e3"}
    assert files["data"] == list(yaml.safe_load_all(text))[1]["data"]


def test_kubectl_exec_reaches_the_example_pods_and_a_tenant_is_told_what_right_is_lacking(cluster, project):
    pods = yaml.safe_load((ROOT / "examples/kubernetes/pods.yml").read_text())
    pods["metadata"]["name"], pods["spec"]["replicas"] = "idle", 3
    pods["spec"]["template"]["spec"]["containers"][0]["image"] = image.NAME
    cluster.must("kubectl apply -f - && kubectl rollout status statefulset/idle", stdin=json.dumps(pods))
    nodes = {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in cluster.get("pods -l app=fabric")["items"]}
    [slow_pod] = [name for name, node in nodes.items() if node == SLOW_NODE]
    options = ["--fabric-hosts=idle-[0-2]", "--fabric-exec=kubectl exec -i {host} --", "--fabric-python=python3"]

    switches = f"--fabric-switches={cluster.folder}/nodes.json"
    run = project.fabric(*options, switches, thresholds=LIMITS, prefix=cluster.inside("operator", project.path))
    assert (run.status, run.verdict, run.summary["bad_nodes"]) == (1, "reject", slow_pod), run.output
    assert f"{slow_pod} ran on the Kubernetes node {SLOW_NODE}." in run.output
    assert run.records("switches")[0]["paths"] == {name: PATHS[node] for name, node in nodes.items()}

    refused = project.fabric(*options, switches, thresholds=LIMITS, prefix=cluster.inside("tenant", project.path))
    assert (refused.verdict, refused.summary["bad_nodes"]) == ("inconclusive", ""), refused.output
    assert [finding["kind"] for finding in refused.summary["findings"]] == ["environment"]
    assert "pods/exec" in refused.summary["findings"][0]["hint"]


def test_the_pods_and_the_job_inside_the_operators_examples_are_valid(cluster):
    jobset, mpijob = (
        yaml.safe_load((ROOT / f"examples/kubernetes/{name}.yml").read_text()) for name in ("jobset", "mpijob")
    )
    objects = [{"apiVersion": "batch/v1", "kind": "Job", **jobset["spec"]["replicatedJobs"][0]["template"]}]
    objects += [
        {"apiVersion": "v1", "kind": "Pod", **each["template"]} for each in mpijob["spec"]["mpiReplicaSpecs"].values()
    ]
    named = [each | {"metadata": {"name": f"example{number}"}} for number, each in enumerate(objects)]
    created = cluster.must(
        "kubectl create --dry-run=server --validate=strict -o name -f -", stdin=yaml.safe_dump_all(named)
    )
    assert created.split() == ["job.batch/example0", "pod/example1", "pod/example2"]
