"""A real Slurm, with its controller on the login host."""

import os
import stat
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.lab.access import LOGIN, Access
from tests.lab.machine import run
from tests.support.processes import wait_until

CPUS = 4
_NULL_DEVICE = os.makedev(1, 3)

_SETTINGS = """\
ClusterName=lab
SlurmctldHost=login({login})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
TopologyPlugin=topology/tree
MailProg=/bin/true
GresTypes=gpu
ReturnToService=2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextmanager
def running_slurm(lab, gpus=0):
    """Each node has `gpus` device files that Slurm hands out as GPUs. The prefix allocates every node."""
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir=lab.folder))
    _configure(lab, folder, gpus)
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    # Without the variables of any real job that these tests run in.
    daemon_env = {"PATH": os.environ["PATH"], **env}
    munge_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as daemons:
        for host in (LOGIN, *lab.nodes):
            daemons.callback(lab.end_processes, host)
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge_files]
        daemons.enter_context(lab.daemon(LOGIN, *munged))
        wait_until((folder / "munge.socket").exists, "munged", 30)
        daemons.enter_context(lab.daemon(LOGIN, "slurmctld", "-D", env=daemon_env))
        lab.wait_for_port(LOGIN, 6817)
        for node in lab.nodes:
            daemons.enter_context(lab.daemon(node, "slurmd", "-D", "-N", node, env=daemon_env))
        for node in lab.nodes:
            lab.wait_for_port(node, 6818)
        states = [*lab.enter(LOGIN), "sinfo", "--Node", "--noheader", "--format=%t"]
        wait_until(lambda: set(run(*states, env=daemon_env).split()) == {"idle"}, "Slurm's nodes", 30)
        salloc = ["salloc", "--quiet", "--no-kill", "--exclusive", f"--nodes={len(lab.nodes)}"]
        yield Access([*lab.enter(LOGIN), *salloc], [], env)


def _configure(lab, folder, gpus):
    resources = f"CPUs={CPUS}" + (f" Gres=gpu:{gpus}" if gpus else "")
    nodes = "\n".join(f"NodeName={node} NodeAddr={lab.address(node)} {resources}" for node in lab.nodes)
    (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder, login=lab.address(LOGIN), nodes=nodes))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "topology.conf").write_text(lab.switches_file().read_text())
    (folder / "gres.conf").write_text("".join(f"Name=gpu File={folder}/gpu{index}\n" for index in range(gpus)))
    for index in range(gpus):
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, _NULL_DEVICE)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    for name in ("state", *(f"spool-{node}" for node in lab.nodes)):
        (folder / name).mkdir()
