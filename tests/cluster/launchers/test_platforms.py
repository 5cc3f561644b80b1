"""The place in a job that each platform's variables, and the options, give a process."""

import json
import os
import re
import socket

import pytest

from pytest_fabric.cluster.launchers import join
from pytest_fabric.cluster.launchers.join import DEFAULT_PORT
from pytest_fabric.errors import InputError
from tests.support.agents import plain_environment, site_of


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


def open_mpi(rank, size, local_rank, local_size):
    numbers = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(number) for name, number in numbers.items()}


TORCHRUN = variables(
    "WORLD_SIZE=24 RANK=16 LOCAL_RANK=0 LOCAL_WORLD_SIZE=8 GROUP_RANK=2 GROUP_WORLD_SIZE=3 MASTER_ADDR=head "
    "MASTER_PORT=29500 TORCHELASTIC_USE_AGENT_STORE=True"
)
STANDALONE = TORCHRUN | variables("WORLD_SIZE=8 RANK=0 GROUP_RANK=0 GROUP_WORLD_SIZE=1")
SRUN = variables(
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_JOB_NODELIST=gpu[1-9] SLURM_STEP_NODELIST=gpu[4-6] SLURM_STEP_NUM_NODES=3 "
    "SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=2 SLURM_NODEID=2 SLURM_LOCALID=0 SLURMD_NODENAME=gpu6"
)
SBATCH = variables("SLURM_JOB_ID=7 SLURM_JOB_NODELIST=gpu[1-9] SLURM_JOB_NUM_NODES=9")
SKYPILOT = variables("SKYPILOT_NODE_RANK=2 SKYPILOT_NUM_NODES=3") | {
    "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2\n10.0.0.3"
}
VERTEX = {
    "cluster": {"workerpool0": ["head:2222"], "workerpool1": ["a:2222", "b:2222"], "workerpool2": ["reducer:2222"]},
    "task": {"type": "workerpool1", "index": 1},
}
PYTORCH_JOB = variables("WORLD_SIZE=24 RANK=2 MASTER_ADDR=head")


@pytest.fixture(autouse=True)
def this_machine(monkeypatch):
    monkeypatch.setattr(join, "FIRST_TASK_SECONDS", 0)
    monkeypatch.setattr(socket, "gethostname", lambda: "job-2")
    monkeypatch.setattr(socket, "getfqdn", lambda: "job-2.fabric.team.svc.cluster.local")


def placement_of(found, **options):
    return site_of(plain_environment(**found), **options).chosen.placement


@pytest.mark.parametrize(
    ("found", "options", "head"),
    [
        pytest.param({}, {"join": "head", "node_rank": 2, "node_count": 3}, "head", id="options"),
        pytest.param(TORCHRUN, {}, "head", id="torchrun"),
        pytest.param(SRUN | TORCHRUN | {"SLURM_NODEID": "1"}, {}, "head", id="srun torchrun"),
        pytest.param(SRUN, {}, "gpu4", id="srun"),
        pytest.param(SBATCH | SRUN, {}, "gpu4", id="srun on part of its allocation"),
        pytest.param(SBATCH | TORCHRUN, {"node_count": 3}, "head", id="torchrun on part of a job, on purpose"),
        pytest.param(SKYPILOT | {"SKYPILOT_NUM_NODES": "8"}, {"node_rank": 2, "node_count": 3}, "10.0.0.1", id="part"),
        pytest.param(SRUN | variables("PMI_SIZE=3 PMI_RANK=2"), {}, "gpu4", id="srun with PMI"),
        pytest.param(open_mpi(2, 3, 0, 1), {"join": "head"}, "head", id="Open MPI"),
        pytest.param(SRUN | open_mpi(2, 3, 0, 1) | {"MASTER_ADDR": "head"}, {}, "head", id="Open MPI in Slurm"),
        pytest.param(
            variables("PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1"), {"join": "head"}, "head", id="MPICH"
        ),
        pytest.param(
            variables("FLUX_TASK_RANK=2 FLUX_JOB_SIZE=3 FLUX_JOB_NNODES=3 FLUX_TASK_LOCAL_ID=0"),
            {"join": "head"},
            "head",
            id="Flux",
        ),
        pytest.param(variables("PET_NODE_RANK=2 PET_NNODES=3 PET_MASTER_ADDR=head"), {}, "head", id="TrainJob"),
        pytest.param(PYTORCH_JOB | {"PET_NNODES": "3:3"}, {}, "head", id="PyTorchJob"),
        pytest.param(PYTORCH_JOB, {"node_count": 3}, "head", id="old PyTorchJob"),
        pytest.param(variables("LWS_WORKER_INDEX=2 LWS_GROUP_SIZE=3 LWS_LEADER_ADDRESS=head"), {}, "head", id="LWS"),
        pytest.param(SKYPILOT, {}, "10.0.0.1", id="SkyPilot"),
        pytest.param({"SM_HOSTS": '["algo-1","algo-2","algo-3"]', "SM_CURRENT_HOST": "algo-3"}, {}, "algo-1", id="SM"),
        pytest.param({"CLUSTER_SPEC": json.dumps(VERTEX), "WORLD_SIZE": "4", "RANK": "2"}, {}, "head", id="Vertex"),
        pytest.param(variables("NODE_RANK=2 NUM_NODES=3 WORLD_SIZE=24 PRIMARY_ADDR=head"), {}, "head", id="RunPod"),
        pytest.param(
            variables("NODE_RANK=2 RANK=16 LOCAL_RANK=0 WORLD_SIZE=24 LOCAL_WORLD_SIZE=8 MASTER_ADDR=head"),
            {},
            "head",
            id="Ray Train",
        ),
        pytest.param(
            variables("NODE_RANK=2 RANK=16 LOCAL_RANK=0 WORLD_SIZE=24 MASTER_ADDR=head"),
            {"node_count": 3},
            "head",
            id="Azure ML",
        ),
        pytest.param(
            {"JOB_COMPLETION_INDEX": "2"}, {"node_count": 3}, "job-0.fabric.team.svc.cluster.local", id="Indexed Job"
        ),
        pytest.param({"PBS_NODENUM": "2"}, {"node_count": 3, "join": "head"}, "head", id="PBS"),
        pytest.param({"LSB_MCPU_HOSTS": "head 8 job-1 8 job-2.lsf 8"}, {"node_count": 3}, "head", id="LSF"),
    ],
)
def test_each_platform_gives_the_rank_the_count_and_the_head(found, options, head):
    placement = placement_of(found, **options)
    assert (placement.rank, placement.count, placement.host, placement.port) == (2, 3, head, DEFAULT_PORT)
    assert not placement.is_spare


@pytest.mark.parametrize(
    ("found", "options", "named"),
    [
        (PYTORCH_JOB, {}, ["node-count"]),
        (PYTORCH_JOB | {"PET_NNODES": "1:4"}, {}, ["node-count"]),
        (variables("WORLD_SIZE=16 NODE_RANK=1 LOCAL_WORLD_SIZE=8"), {}, ["join"]),
        (open_mpi(0, 4, 0, 2), {}, ["join"]),
        (open_mpi(0, 5, 0, 2), {"join": "head"}, ["node-count"]),
        ({"SKYPILOT_NUM_NODES": "2"}, {}, ["node-rank", "join"]),
        ({"JOB_COMPLETION_INDEX": "1"}, {}, ["node-count", "join"]),
        ({"PBS_NODENUM": "1"}, {}, ["node-count", "join"]),
        (variables("PMI_SIZE=4 PMI_RANK=0"), {}, ["node-count", "node-rank", "join"]),
        ({}, {"join": "head"}, ["node-count", "node-rank"]),
    ],
)
def test_where_the_variables_say_too_little_the_error_names_just_the_options_to_give(found, options, named):
    with pytest.raises(InputError) as error:
        placement_of(found, **options)
    assert re.findall(r"--fabric-([a-z-]+)=", str(error.value)) == named
    assert ("--fabric-local" in str(error.value)) == bool(found)


@pytest.mark.parametrize(
    ("found", "options", "problem"),
    [
        (SKYPILOT | {"SKYPILOT_NODE_RANK": "two"}, {}, "SKYPILOT_NODE_RANK must be a whole number"),
        (PYTORCH_JOB, {"node_count": 2}, "rank is 2, but the ranks of 2 nodes go from 0 to 1"),
        (SKYPILOT | {"SKYPILOT_NODE_RANK": "0"}, {"node_count": 2}, "count is 2, but this job has 3 (SkyPilot)"),
        (SRUN, {"node_count": 4}, "count is 4, but this job has 3 (srun)"),
        ({}, {"node_count": 1, "node_rank": 1}, "this node's rank is 1"),
        (TORCHRUN, {"node_count": 4}, "count is 4, but this job has 3 (torchrun)"),
        (PYTORCH_JOB, {"node_count": 0}, "from 1 to 4,096 nodes"),
        (PYTORCH_JOB, {"node_count": 10**8}, "from 1 to 4,096 nodes"),
        (SKYPILOT, {"join": "http://head"}, "HOST:PORT"),
        (SKYPILOT, {"join": "head:65536"}, "HOST:PORT"),
        (SKYPILOT, {"join": "head", "hosts": "a"}, "cannot go with --fabric-join"),
        ({"SM_HOSTS": '["a", "b"]', "SM_CURRENT_HOST": "c"}, {}, "SM_HOSTS does not give this node's place"),
        ({"CLUSTER_SPEC": "{"}, {}, "CLUSTER_SPEC does not give this node's place"),
        (TORCHRUN, {"join": "head:29500"}, "torchrun itself listens on port 29500"),
        (SRUN | STANDALONE, {}, "torchrun runs on 1 node, inside a job of 3 (srun)"),
        (SBATCH | STANDALONE, {}, "torchrun runs on 1 node, inside a job of 9 (Slurm)"),
        (SBATCH | open_mpi(0, 9, 0, 9), {}, "mpirun runs on 1 node, inside a job of 9 (Slurm)"),
        (SRUN | SBATCH | open_mpi(0, 6, 0, 2), {"join": "head"}, "mpirun runs on 3 nodes, inside a job of 9"),
        (SKYPILOT | TORCHRUN | {"SKYPILOT_NUM_NODES": "4"}, {}, "runs on 3 nodes, inside a job of 4 (SkyPilot)"),
        (SKYPILOT | STANDALONE, {}, "inside a job of 3 (SkyPilot)"),
        (SRUN, {"hosts": "a,b"}, "srun started pytest 3 times, and with --fabric-hosts"),
        (TORCHRUN, {"is_local": True}, "torchrun started pytest 24 times, and with --fabric-local"),
        (SRUN, {"srun_args": "--mem=0"}, "--fabric-srun-args has no effect"),
        (SRUN | variables("SLURM_STEP_NUM_TASKS=24 CUDA_VISIBLE_DEVICES=0"), {}, "its own share of the GPUs"),
        (SRUN | variables("SLURM_STEP_NUM_TASKS=6 SLURM_GPUS_PER_TASK=4"), {}, "its own share of the GPUs"),
    ],
)
def test_a_job_that_cannot_work_is_refused_with_the_cause(found, options, problem):
    with pytest.raises(InputError, match=re.escape(problem)):
        placement_of(found, **options)


def test_of_a_nodes_tasks_only_the_first_explains():
    with pytest.raises(InputError, match=r"^$"):
        placement_of(open_mpi(1, 4, 1, 2))


@pytest.mark.parametrize(
    ("found", "options"),
    [
        (SKYPILOT, {"is_local": True}),
        (SRUN, {"is_local": True}),
        (variables("NUM_NODES=many WORLD_SIZE=auto RANK=0 LOCAL_RANK=0"), {"is_local": True}),
        ({"JOB_COMPLETION_INDEX": "0"}, {"node_count": 1}),
        ({"NUM_NODES": "4"}, {}),
        ({"PBS_NODENUM": "0"}, {}),
        ({"LSB_MCPU_HOSTS": "job-2 8"}, {}),
    ],
)
def test_these_test_one_machine(found, options):
    assert site_of(plain_environment(**found), **options).launcher == "local"


def test_hosts_are_reached_as_usual_from_one_node_of_a_platforms_job():
    assert site_of(plain_environment(**SKYPILOT), hosts="a,b", exec_template="env N={host}").nodes == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "address"),
    [("h:1", "h:1"), (":2", "head:2"), ("[fd00::1]:3", "[fd00::1]:3"), ("[::1]", f"[::1]:{DEFAULT_PORT}")],
)
def test_the_option_overrides_the_host_the_port_or_both(text, address):
    assert placement_of(TORCHRUN, join=text).address == address


def test_the_platforms_own_port_is_left_to_it():
    assert placement_of(TORCHRUN | {"MASTER_PORT": str(DEFAULT_PORT)}).port == DEFAULT_PORT + 1


def test_only_the_first_task_of_node_0_is_the_controller():
    first, second = (placement_of(STANDALONE | {"LOCAL_RANK": rank}) for rank in "01")
    assert (first.is_controller, first.spares, first.host) == (True, 7, "127.0.0.1")
    assert (second.is_controller, second.is_spare) == (False, True)


@pytest.mark.parametrize(
    ("found", "joined", "names"),
    [
        (TORCHRUN, {0: "a", 2: "c"}, ["a", "rank1", "c"]),
        (SRUN, {0: "gpu4"}, ["gpu4", "gpu5", "gpu6"]),
        (variables("JOB_COMPLETION_INDEX=2"), {0: "job-0", 2: "job-2"}, ["job-0", "job-1", "job-2"]),
        (SKYPILOT, {0: "a", 1: "b"}, ["a", "b", "10.0.0.3"]),
        (TORCHRUN, {0: "box", 1: "BOX", 2: "-x; y"}, ["box-rank0", "BOX-rank1", "rank2"]),
        (TORCHRUN, {0: "a", 1: "a", 2: "a-rank1"}, ["a-rank0", "a-rank1-rank1", "a-rank1-rank2"]),
        (open_mpi(0, 6, 0, 2) | {"MASTER_ADDR": "a"}, {4: "c", 0: "a"}, ["a", "c", "absent1"]),
    ],
)
def test_every_node_gets_a_name_of_its_own(found, joined, names):
    assert list(placement_of(found, node_count=3).node_names(joined).values()) == names


def test_the_agent_gets_the_whole_node_and_nothing_of_the_starter(monkeypatch):
    affinities = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: affinities.append(set(cpus)))
    kept = {"NCCL_IB_HCA": "mlx5", "OMPI_MCA_btl": "tcp", "OMP_NUM_THREADS": "4"}
    found = open_mpi(1, 2, 0, 1) | variables("PMIX_RANK=1 MASTER_ADDR=a TORCHELASTIC_USE_AGENT_STORE=True") | kept
    [launch] = site_of(plain_environment(**found)).launches({"NCCL_ALGO": "Ring"})
    assert launch.environment == plain_environment(**kept, NCCL_ALGO="Ring")
    assert affinities[0] >= set(range(os.cpu_count()))
