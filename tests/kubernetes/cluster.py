"""A real API server, scheduler and controller manager, and nodes that each have a real kubelet and containerd.

All of it runs in network, mount and PID namespaces of its own. The kubelets, which admit anyone, can therefore not be
reached from outside, and killing the first process ends everything.
"""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.kubernetes import image
from tests.support.processes import wait_until

NODES = ("gpu-a", "gpu-b", "gpu-c")
SLOW_NODE, SLOW_BITS_PER_SECOND = "gpu-c", 4_000_000
"""The pods on this node receive no faster than this."""

_GATEWAY = "10.244.0.1"
_LIFETIME_SECONDS = 1800
"""The cluster ends by itself after this long, should the test be killed."""
_KERNEL_SETTINGS = (
    *("vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"),
    *("kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes"),
)
"""A kubelet writes these, and no namespace covers them, so each kubelet gets files in their place."""


@contextmanager
def running_cluster(tools, folder):
    namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--fork", "--kill-child"]
    # As the first process, the shell also reaps the containers' orphans.
    holder = subprocess.Popen(["unshare", *namespaces, "sh", "-c", f"sleep {_LIFETIME_SECONDS} & wait"])
    cluster = None
    try:
        wait_until(lambda: psutil.Process(holder.pid).children(recursive=True)[1:], "the namespaces", 30)
        cluster = Cluster(tools, folder, psutil.Process(holder.pid).children()[0].pid)
        cluster.start_control_plane()
        cluster.start_nodes()
        yield cluster
    finally:
        os.kill(cluster.first_pid if cluster else holder.pid, signal.SIGKILL)
        for process in (*(cluster.daemons if cluster else ()), holder):
            process.wait(120)


class Cluster:
    def __init__(self, tools, folder, first_pid):
        self.tools, self.folder, self.first_pid, self.daemons = tools, folder, first_pid, []
        self._path = f"{tools}/conda/bin:{tools}/debian/usr/bin:{os.environ['PATH']}:/usr/sbin:/sbin"

    def inside(self, user="admin", cwd=None):
        """The words before a command that is to run in the cluster's namespaces, with that user's kubeconfig."""
        enter = ["nsenter", f"--target={self.first_pid}", "--net", "--mount", "--uts", "--ipc", "--pid"]
        variables = {"PATH": self._path, "HOME": self.folder, "KUBECONFIG": self.folder / f"{user}.kubeconfig"}
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*enter, "env", "-i", f"--chdir={cwd or self.folder}", *settings]

    def shell(self, script, user="admin", stdin="", cwd=None):
        command = [*self.inside(user, cwd), "bash", "-e", "-o", "pipefail", "-c", script]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)

    def must(self, script, **options):
        done = self.shell(script, **options)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def get(self, what, user="admin"):
        return json.loads(self.must(f"kubectl get {what} -o json", user=user))

    def wait_for(self, script, seconds=180):
        def succeeds():
            ended = [daemon.args for daemon in self.daemons if daemon.poll() is not None]
            assert not ended, f"a daemon has ended. Its log is in {self.folder}"
            return self.shell(f"sleep 1; {script}").returncode == 0

        wait_until(succeeds, f"`{script}`. The logs are in {self.folder}", seconds)

    def _daemon(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            words = [*self.inside(), *map(str, command)]
            self.daemons.append(subprocess.Popen(words, stdout=log, stderr=log))

    def _write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _write_users(self):
        lines = []
        for user, group in {"admin": "system:masters", "tenant": "tenants", "operator": "operators"}.items():
            token = secrets.token_hex(16)
            lines.append(f"{token},{user},{user},{group}\n")
            server = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{self.folder}/certs/apiserver.crt"}
            config = {
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": user, "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
                "current-context": "test",
            }
            self._write(f"{user}.kubeconfig", {"apiVersion": "v1", "kind": "Config", **config})
        self._write("tokens.csv", "".join(lines))

    def start_control_plane(self):
        self._write_users()
        self.must(f"""
            ip link set lo up
            ip link add pods up type bridge
            ip address add {_GATEWAY}/16 dev pods
            openssl genrsa -out accounts.key 2048
        """)
        clients = [f"--{kind}-client-urls=http://127.0.0.1:2379" for kind in ("listen", "advertise")]
        self._daemon("etcd", "etcd", "--data-dir=etcd", "--listen-peer-urls=http://127.0.0.1:2380", *clients)
        api_server = """
            kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=tokens.csv
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --authorization-mode=RBAC --service-account-issuer=https://127.0.0.1:6443
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
            --service-cluster-ip-range=10.96.0.0/24 --kubelet-preferred-address-types=InternalIP
        """
        self._daemon("api-server", *api_server.split())
        self.wait_for("kubectl get --raw=/readyz")
        shared = ["--kubeconfig=admin.kubeconfig", "--secure-port=0", "--leader-elect=false"]
        own = ["--service-account-private-key-file=accounts.key", "--root-ca-file=certs/apiserver.crt"]
        self._daemon("controllers", "kube-controller-manager", *shared, *own, "--flex-volume-plugin-dir=plugins")
        self._daemon("scheduler", "kube-scheduler", *shared)
        self._daemon("dns", sys.executable, "-I", Path(__file__).with_name("dns.py"), _GATEWAY)

    def start_nodes(self):
        (self.folder / "image.tar").write_bytes(image.archive(self.tools / "debian/bin/busybox"))
        spec = json.loads(self.must("ctr oci spec"))
        spec["process"].pop("rlimits")
        spec["mounts"] += [
            {"type": "bind", "source": str(each), "destination": str(each), "options": ["rbind", "ro"]}
            for each in image.host_folders()
        ]
        self._write("container.json", spec)
        # The cgroups are read-only here, which runc tolerates only in its rootless mode.
        self._write("runc", f'#!/bin/sh\nexec {self.tools}/conda/bin/runc --rootless=true "$@"\n').chmod(0o755)
        for number, node in enumerate(NODES, 1):
            self._start_node(node, number)
        self.wait_for(f"kubectl wait --for=condition=Ready --timeout=5s {' '.join(f'node/{each}' for each in NODES)}")
        self.wait_for("kubectl get serviceaccount default")

    def _start_node(self, node, number):
        home, address = self.folder / node, f"10.244.0.{10 + number}"
        self._write(f"{node}/cni/pods.conflist", _pod_network(node, number))
        self._write(f"{node}/containerd.toml", self._containerd_settings(home))
        self._write(f"{node}/kubelet.json", _kubelet_settings(home, address))
        (home / "lib").mkdir()
        for setting in _KERNEL_SETTINGS:
            self._write(f"{node}/{Path(setting).name}", Path("/proc/sys", setting).read_text())
        script = f"""
            cd {shlex.quote(str(home))}
            ip address add {address}/16 dev pods
            mount --types tmpfs none /run
            mount --types tmpfs none /var/log
            mount --bind lib /var/lib
            mount --make-rshared /var/lib
            findmnt --raw --noheadings --output TARGET --submounts /sys/fs/cgroup | xargs -n1 mount -o remount,bind,ro
            for setting in {" ".join(_KERNEL_SETTINGS)}; do mount --bind "${{setting##*/}}" "/proc/sys/$setting"; done
            containerd --config containerd.toml > containerd.log 2>&1 &
            until ctr --namespace k8s.io images import ../image.tar; do sleep 1; done
            exec kubelet --config=kubelet.json --kubeconfig=../admin.kubeconfig --hostname-override={node} \\
                --node-ip={address}
        """
        self._daemon(node, "unshare", "--mount", "bash", "-e", "-o", "pipefail", "-c", script)

    def _containerd_settings(self, home):
        return f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{image.NAME}"
            disable_cgroup = true
            disable_apparmor = true
            restrict_oom_score_adj = true
            cni = {{bin_dir = "{self.tools}/debian/usr/lib/cni", conf_dir = "{home}/cni"}}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "{self.folder}/container.json"
            options = {{BinaryName = "{self.folder}/runc"}}
        """


def _pod_network(node, number):
    addresses = {"subnet": "10.244.0.0/16", "rangeStart": f"10.244.{number}.1", "rangeEnd": f"10.244.{number}.200"}
    plugins = [{"type": "bridge", "bridge": "pods", "ipam": {"type": "host-local", "ranges": [[addresses]]}}]
    if node == SLOW_NODE:
        plugins.append({"type": "bandwidth", "ingressRate": SLOW_BITS_PER_SECOND, "ingressBurst": 64_000})
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}


def _kubelet_settings(home, address):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": address,
        "healthzPort": 0,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [_GATEWAY],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": f"{home}/plugins",
        # The rest keeps the kubelet from managing the machine, which it shares.
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
    }
