"""The same command on every node: under a platform's variables, and under a real torchrun, srun and mpirun."""

import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.lab.access import LOGIN
from tests.lab.cluster import Lab
from tests.lab.scenarios import RAILS, assert_rejected, causes
from tests.support.joining import TOKEN
from tests.support.processes import wait_until
from tests.support.running import Project, finish

# Without a token, each node must find this variable and this program in its own copy of the file.
HEALTHY = rf"""{RAILS}
nodes: 2
env: {{NCCL_ALGO: Ring}}
step_time:
  mine:
    command: sh -c 'test -z "$TORCHELASTIC_RUN_ID$OMPI_COMM_WORLD_RANK" && seq -f "step %g took 1 ms" 99'
    pattern: 'step (?P<step>\d+) took (?P<ms>\d+)'
    budget: {{p50: 1 s}}
"""
OPTIONS = ["--fabric", "--fabric-out=results"]


def on_every_node(lab, project, start):
    """Returns each node's finished run. `start` takes a node's rank and name, and returns its process."""
    with ExitStack() as cleanup:
        processes = [cleanup.enter_context(start(rank, node)) for rank, node in enumerate(lab.nodes)]
        for process in processes:
            cleanup.callback(process.kill)
        runs = [finish(process, project.path / "results") for process in processes]
    wait_until(lambda: not any(map(lab.processes, lab.nodes)), "the nodes' processes to end", 10)
    return runs


def test_the_slow_node_is_named_under_skypilots_variables_as_it_is_through_exec(project):
    def start(rank, node):
        addresses = "\n".join(map(lab.address, lab.nodes))
        variables = {"SKYPILOT_NODE_RANK": rank, "SKYPILOT_NUM_NODES": 3, "SKYPILOT_NODE_IPS": addresses}
        return project.start(*OPTIONS, prefix=lab.enter(node), env=variables | {"PYTEST_FABRIC_TOKEN": TOKEN})

    project.write("fabric.yaml", RAILS)
    with Lab([2, 1]) as lab:
        lab.slow_node("n2", 50, "out")
        runs = on_every_node(lab, project, start)
        through_exec = project.fabric(*lab.exec_options())
    assert [run.status for run in runs] == [1, 1, 1], [run.output for run in runs]
    assert_rejected(runs[0], [("node", "n2")], {"rails-quiet-n2": "fail"})
    assert (runs[0].outcomes, causes(runs[0])) == (through_exec.outcomes, causes(through_exec))


@pytest.fixture(scope="module")
def through_exec(tmp_path_factory):
    with Lab([1, 1]) as lab:
        return Project(tmp_path_factory.mktemp("exec")).fabric(*lab.exec_options(), thresholds=HEALTHY)


def under_torchrun(lab, project):
    def start(rank, node):
        torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=2", "--nproc-per-node=2", "--master-addr=n1"]
        return project.start(*OPTIONS, prefix=[*lab.enter(node), *torchrun, f"--node-rank={rank}", "--no-python"])

    return on_every_node(lab, project, start)


def under_srun(lab, project):
    with lab.slurm() as access:
        process = project.start(*OPTIONS, prefix=[*access.prefix, "srun", "--ntasks-per-node=2"], env=access.env)
        return [finish(process, project.path / "results")]


def under_mpirun(lab, project):
    rsh = project.write("rsh", f'#!/bin/sh\nhost=$1; shift\nexec {shlex.quote(lab.enter("")[0])} "$host" sh -c "$*"\n')
    rsh.chmod(0o755)
    mpirun = ["mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", rsh, "--host", "n1:2,n2:2", "-n", "4"]
    process = project.start(*OPTIONS, "--fabric-join=n1", prefix=[*lab.enter(LOGIN), *mpirun])
    return [finish(process, project.path / "results")]


@pytest.mark.parametrize("starter", [under_torchrun, under_srun, under_mpirun])
def test_a_healthy_cluster_is_accepted_with_two_tasks_on_each_node(project, through_exec, starter):
    project.write("fabric.yaml", HEALTHY)
    with Lab([1, 1]) as lab:
        runs = starter(lab, project)
    output = "".join(run.output for run in runs)
    assert ({run.status for run in runs}, runs[0].verdict) == ({0}, "accept"), output
    assert (runs[0].outcomes, causes(runs[0])) == (through_exec.outcomes, causes(through_exec))
    assert (output.count("Verdict:"), output.count("the run ended with status 0")) == (1, len(runs) - 1)
    assert runs[0].summary["environment"]["launcher"] == "join"
    cpus = [
        [record["inventory"]["cpus_allowed"] for record in run.records("inventory")] for run in (runs[0], through_exec)
    ]
    assert cpus[0] == cpus[1]
