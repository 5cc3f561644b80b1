"""The Kubernetes objects that run an acceptance in join mode, with no operator and no right to exec."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from pytest_fabric.cluster.launchers.join import DEFAULT_PORT, KUBERNETES_NODE_VARIABLE
from pytest_fabric.cluster.transport.sealed import TOKEN_VARIABLE
from pytest_fabric.errors import InputError

Object = dict[str, Any]

THRESHOLDS_FILE, SWITCHES_FILE = "thresholds.yaml", "topology.conf"
_FILE_OPTIONS = {THRESHOLDS_FILE: "--fabric-thresholds", SWITCHES_FILE: "--fabric-switches"}
_FILES_FOLDER, _RESULTS_FOLDER = "/etc/pytest-fabric", "/results"
_MAX_FILES_KIB = 250
"""`kubectl apply` keeps a copy of each object in an annotation, and Kubernetes limits those to 256 KiB."""
_LABEL = "app.kubernetes.io/instance"

# Kubernetes sends a sidecar SIGTERM once the main container has ended. Only pod 0 has any results.
_PRINT_RESULTS = f"trap 'tar -czf - -C {_RESULTS_FOLDER} . | base64; exit' TERM; while :; do sleep 3600 & wait; done"


@dataclass(frozen=True)
class JobOptions:
    """Every name in it has been checked against Kubernetes's rules."""

    name: str
    nodes: int
    image: str
    files: Mapping[str, str] = field(default_factory=dict)
    """The text of THRESHOLDS_FILE and SWITCHES_FILE, where they are given."""
    resources: Mapping[str, str] = field(default_factory=dict)
    uses_rdma: bool = False
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerated_taints: Sequence[str] = ()
    annotations: Mapping[str, str] = field(default_factory=dict)
    pull_secret: str | None = None
    results_claim: str | None = None
    pytest_arguments: Sequence[str] = ()


def manifest(job: JobOptions) -> str:
    """Return the YAML for `kubectl apply -f -`, with a new token."""
    # Being immutable, the Secret makes a second `apply` fail. That would otherwise succeed and run nothing, and the
    # earlier run's verdict would be taken for a new one.
    objects = [_object("v1", "Secret", job, immutable=True, stringData={"token": secrets.token_hex(32)})]
    if job.files:
        if len(json.dumps(job.files)) > _MAX_FILES_KIB << 10:
            raise InputError(
                f"the thresholds and the switch map exceed the limit of {_MAX_FILES_KIB} KiB for a manifest. "
                "List only the nodes to test, as with `kubectl get nodes -l KEY=VALUE -o json`."
            )
        objects.append(_object("v1", "ConfigMap", job, immutable=True, data=dict(job.files)))
    objects += [_object("v1", "Service", job, spec=_service(job)), _object("batch/v1", "Job", job, spec=_job(job))]
    return _instructions(job) + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=4096)


def _instructions(job: JobOptions) -> str:
    first_pod = f"kubectl logs -l {_LABEL}={job.name},batch.kubernetes.io/job-completion-index=0 --tail=-1"
    folder = f"#   {first_pod} -c results | base64 -d | tar -xz"
    lines = [
        "# This holds a secret token, so do not commit it. To follow the run, and see its verdict:",
        f"#   {first_pod} -c fabric -f",
        "# The run's folder, once the Job has ended:",
        f"#   is under fabric-results/ on the volume {job.results_claim}" if job.results_claim else folder,
        "# To clean up, which must come before another run with this name:",
        f"#   kubectl delete job,service,configmap,secret -l {_LABEL}={job.name}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _labels(job: JobOptions) -> Object:
    return {"app.kubernetes.io/name": "pytest-fabric", _LABEL: job.name}


def _object(version: str, kind: str, job: JobOptions, **body: Any) -> Object:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": job.name, "labels": _labels(job)}, **body}


def _service(job: JobOptions) -> Object:
    """A headless Service gives pod 0 the DNS name at which the others join it."""
    return {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _labels(job),
        "ports": [{"name": "join", "port": DEFAULT_PORT}],
    }


def _job(job: JobOptions) -> Object:
    metadata = {"labels": _labels(job), "annotations": dict(job.annotations)}
    return {
        "completionMode": "Indexed",
        "completions": job.nodes,
        "parallelism": job.nodes,
        # Nothing is retried. Under `backoffLimit`, the first pod to fail would have pod 0 deleted, with its log.
        "backoffLimitPerIndex": 0,
        "template": {"metadata": _without_empty(metadata), "spec": _pod(job)},
    }


def _pod(job: JobOptions) -> Object:
    results = {"persistentVolumeClaim": {"claimName": job.results_claim}} if job.results_claim else {"emptyDir": {}}
    # The default /dev/shm of 64 MB is too small for NCCL.
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}, {"name": "results", **results}]
    if job.files:
        volumes.append({"name": "files", "configMap": {"name": job.name}})
    one_pod_a_node = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": _labels(job)}}
    pod = {
        "restartPolicy": "Never",
        "subdomain": job.name,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": job.pull_secret}] if job.pull_secret else [],
        "nodeSelector": dict(job.node_selector),
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [one_pod_a_node]}},
        "tolerations": [{"key": key, "operator": "Exists"} for key in job.tolerated_taints],
        "initContainers": [] if job.results_claim else [_results_sidecar(job)],
        "containers": [_main_container(job)],
        "volumes": volumes,
    }
    return _without_empty(pod)


def _main_container(job: JobOptions) -> Object:
    arguments = [f"--fabric-join={job.name}-0.{job.name}:{DEFAULT_PORT}", f"--fabric-node-count={job.nodes}"]
    arguments.append("--fabric-node-rank=$(JOB_COMPLETION_INDEX)")
    arguments += [f"{_FILE_OPTIONS[name]}={_FILES_FOLDER}/{name}" for name in job.files]
    # Kubernetes replaces $(NAME) in arguments, and reads $$ as one $.
    arguments += [argument.replace("$", "$$") for argument in job.pytest_arguments]
    mounts: list[Object] = [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "results", "mountPath": _RESULTS_FOLDER}]
    if job.files:
        mounts.append({"name": "files", "mountPath": _FILES_FOLDER, "readOnly": True})
    container = {
        "name": "fabric",
        "image": job.image,
        "command": ["python3", "-m", "pytest", "-p", "no:cacheprovider", "--fabric"],
        "args": arguments,
        "workingDir": _RESULTS_FOLDER,
        "env": [
            {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": job.name, "key": "token"}}},
            {"name": KUBERNETES_NODE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": "PYTHONUNBUFFERED", "value": "1"},
        ],
        "resources": {"limits": dict(job.resources)} if job.resources else {},
        # RDMA pins memory. The Pod Security level `baseline` refuses this, so it is only asked for when needed.
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}} if job.uses_rdma else {},
        "volumeMounts": mounts,
    }
    return _without_empty(container)


def _results_sidecar(job: JobOptions) -> Object:
    """Prints the results as an archive in its own log, because `kubectl cp` needs exec and a running pod."""
    return {
        "name": "results",
        "image": job.image,
        "restartPolicy": "Always",
        "command": ["sh", "-c", _PRINT_RESULTS],
        "resources": {"limits": {"cpu": "1", "memory": "128Mi"}, "requests": {"cpu": "10m", "memory": "32Mi"}},
        "volumeMounts": [{"name": "results", "mountPath": _RESULTS_FOLDER, "readOnly": True}],
    }


def _without_empty(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in ([], {})}


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words, because kubectl takes more for numbers and booleans than PyYAML, as `1e3` and `y`."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if re.fullmatch(r"[A-Za-z/][A-Za-z0-9_./-]+", data) else "|" if "\n" in data else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
