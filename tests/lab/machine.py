"""What a lab needs from this machine: root, some tools, and to be the only one."""

import fcntl
import functools
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import wait_until

_PACKAGES = {
    "ip": "iproute2",
    "tc": "iproute2",
    "nft": "nftables",
    "iperf3": "iperf3",
    "nsenter": "util-linux",
    "unshare": "util-linux",
    "ssh": "openssh-client",
    "sshd": "openssh-server",
    "munged": "munge",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "srun": "slurm-client",
    "mpirun": "openmpi-bin",
}
_LOCK = Path("/run/lock/pytest-fabric-lab.lock")
_LOCK_SECONDS = 600


@functools.cache
def why_no_lab():
    if os.geteuid() != 0:
        return "the lab needs root, to make network namespaces"
    if missing := sorted({package for tool, package in _PACKAGES.items() if not shutil.which(tool)}):
        return f"the lab needs these Debian packages: {' '.join(missing)}"
    trial = subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True, text=True, timeout=30)
    return f"the lab cannot make namespaces here: {trial.stderr.strip()}" if trial.returncode else None


def run(*command, stdin="", env=None):
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, f"{' '.join(words)}\n{stdin}\n{done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def only_lab():
    """Two labs at once would take each other's CPU, and miss their rates."""

    def take():
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    _LOCK.parent.mkdir(exist_ok=True)
    with _LOCK.open("a") as lock:
        wait_until(take, f"another lab to release {_LOCK}", _LOCK_SECONDS)
        yield
