"""Which launcher the options and the environment choose, and the commands that it would run."""

import re
import resource
import subprocess

import pytest

from pytest_fabric.cluster.launchers import local_node_name, slurm
from pytest_fabric.cluster.launchers.base import RemoteLauncher
from pytest_fabric.cluster.launchers.site import LAUNCHERS
from pytest_fabric.cluster.stopping import Stopped, StopRequest
from pytest_fabric.errors import InputError
from tests.support.agents import SURVEY, ask, connected, site_of

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[09-10]"}
STEP = JOB | {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "0"}


@pytest.fixture(autouse=True)
def stand_ins(programs):
    for name in ("ssh", "srun", "scontrol", "kubectl"):
        programs.add(name)


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ({}, {}, ("local", [local_node_name()], 60)),
        ({"hosts": "b,a"}, {}, ("ssh", ["b", "a"], 60)),
        ({"hosts": "b,a", "connect_timeout": 5}, JOB, ("ssh", ["b", "a"], 5)),
        ({"hosts": "b,a", "exec_template": "kubectl exec -i {host} --"}, {}, ("exec", ["b", "a"], 60)),
        ({}, JOB, ("slurm", ["gpu09", "gpu10"], 600)),
        ({}, {"SLURM_JOBID": "7", "SLURM_NODELIST": "a"}, ("slurm", ["a"], 600)),
    ],
)
def test_the_site_is_found_without_starting_anything(options, variables, expected, programs, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    site = site_of(programs.environment(**variables), **options)
    assert (site.launcher, site.nodes, site.connect_timeout) == expected


@pytest.mark.parametrize(
    ("options", "variables", "problem"),
    [
        ({"exec_template": "kubectl {host}"}, {}, "needs --fabric-hosts"),
        ({"hosts": "a,b", "exec_template": "kubectl exec"}, {}, "needs {host}"),
        ({"hosts": "a", "exec_template": " "}, {}, "needs {host}"),
        ({"hosts": "a", "exec_template": "kubectl '{host}"}, {}, "no closing quotation"),
        ({"hosts": "a", "exec_template": "kubctl {host}"}, {}, "`kubctl` is not a program"),
        ({"hosts": "a"}, {"PATH": "/absent"}, "needs ssh"),
        ({"python": "/absent/python"}, {}, "`/absent/python` is not a program"),
        ({"hosts": "a", "python": "-x"}, {}, "name of an interpreter"),
        ({"connect_timeout": 0}, {}, "more than 0 s"),
        ({"connect_timeout": float("nan")}, {}, "more than 0 s"),
        ({"srun_args": "--container-image=x"}, {}, "needs a Slurm allocation"),
        ({"srun_args": "--container-image=x", "hosts": "a"}, JOB, "cannot go with --fabric-hosts"),
        ({"srun_args": "--ntasks-per-node=8"}, JOB, "cannot hold `--ntasks-per-node=8`"),
        ({"srun_args": "--mem=0 -N2"}, JOB, "cannot hold `-N2`"),
        ({"srun_args": "srun --mem=0"}, JOB, "starts with `srun`"),
        ({}, JOB | {"PATH": "/absent"}, "srun is not on PATH"),
        ({}, JOB | {"SLURM_HET_SIZE": "2"}, "heterogeneous"),
        ({}, JOB | {"SLURM_JOB_NODELIST": "a["}, "SLURM_JOB_NODELIST: the brackets"),
    ],
)
def test_bad_options_are_refused_with_the_cause(options, variables, problem, programs):
    with pytest.raises(InputError, match=re.escape(problem)):
        site_of(programs.environment() | variables, **options)


def test_a_container_without_srun_on_the_jobs_only_node_tests_that_node():
    site = site_of({"PATH": "/absent", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a", "SLURMD_NODENAME": "a"})
    assert (site.launcher, site.nodes) == ("local", ["a"])


def test_too_low_a_hard_limit_on_open_files_is_a_usage_error(programs, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    with pytest.raises(InputError, match=r"500 nodes need \d+ open files.*1024"):
        site_of(programs.environment(), hosts="n[1-500]")


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "16", "SLURM_PROCID": "0"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},
        STEP | {"SLURM_PTY_PORT": "4000"},
        STEP | {"SLURM_PTY_PORT": "4000", "PMI_SIZE": "16", "PMI_RANK": "0"},
        {"WORLD_SIZE": "16", "RANK": "0"},
        {"WORLD_SIZE": "", "RANK": "0", "LOCAL_RANK": "0"},
    ],
    ids=["sbatch", "one task", "interactive shell", "that with PMI", "operator's pod", "empty"],
)
def test_a_single_task_is_not_mistaken_for_many(variables, programs):
    assert site_of(programs.environment(**JOB | variables)).launcher == "slurm"


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "1", "RANK": "0"},
        {"WORLD_SIZE": "8", "RANK": "0", "LOCAL_WORLD_SIZE": "8"},
        {"WORLD_SIZE": "8", "NODE_RANK": "0", "NUM_NODES": "1"},
        {"SM_HOSTS": '["algo-1"]'},
    ],
)
def test_a_job_of_one_node_is_tested_without_an_option(variables, programs):
    assert site_of(programs.environment(**variables)).launcher == "local"


def test_a_template_is_not_given_to_a_shell_or_to_format(programs):
    site = site_of(programs.environment(), hosts="a", exec_template="kubectl 'x {y} $HOME' pod/{host} --", python="p q")
    assert site.launches({})[0].command[:6] == ["kubectl", "x {y} $HOME", "pod/a", "--", "p q", "-c"]


@pytest.mark.parametrize(("template", "name"), [(None, "ssh"), ("ssh -p 2222 {host}", "exec")])
def test_ssh_logs_in_to_few_nodes_at_once_and_never_asks_for_a_password(template, name, programs):
    site = site_of(programs.environment(), hosts="a,b", exec_template=template)
    launch = site.launches({})[1]
    assert (site.launcher, site.fan_out, launch.client, launch.command[-2]) == (name, 8, "ssh", "b")
    assert ("2222" in launch.command) == bool(template)
    assert launch.environment["SSH_ASKPASS_REQUIRE"] == "never"


def test_a_new_launcher_is_one_class_and_one_entry_in_the_table(programs, monkeypatch):
    class ToyLauncher(RemoteLauncher):
        name = "toy"

        @classmethod
        def choose(cls, options, environment):
            return cls(environment["TOY_NODES"].split(), options, environment) if "TOY_NODES" in environment else None

        def commands(self, python, stop):
            return {node: ["env", f"NCCL_TOY={node}", *python] for node in self.nodes}

    monkeypatch.setattr("pytest_fabric.cluster.launchers.site.LAUNCHERS", [ToyLauncher, *LAUNCHERS])
    site = site_of(programs.environment(TOY_NODES="a b"))
    with connected(site) as links:
        found = {node: ask(link, SURVEY)["variables"]["NCCL_TOY"] for node, link in links.items()}
    assert (site.launcher, found) == ("toy", {"a": "a", "b": "b"})


def test_srun_inherits_the_job_but_no_task_settings(programs):
    kept = {"SLURM_JOB_ID": "7", "SLURM_CONF": "/x/slurm.conf", "HOME": "/home/me"}
    dropped = ["SLURM_NTASKS", "SLURM_GPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_LABELIO", "CUDA_VISIBLE_DEVICES"]
    site = site_of(programs.environment(**JOB | kept | dict.fromkeys(dropped, "1")))
    assert site.launches({})[0].environment == programs.environment(**kept)


@pytest.mark.parametrize(
    ("resources", "count"),
    [
        ("gpu:8(IDX:0-7)", 8),
        ("gpu:h100:3(IDX:0,2-3),nic:2(IDX:0-1)", 3),
        ("gpu:a100:1(IDX:0),gpu:3g.20gb:2(IDX:1-2)", 3),
        ("gpu:(null):4(IDX:0-3)", 4),
        ("", 0),
    ],
)
def test_a_jobs_gpus_are_counted_by_node(resources, count):
    details = f"   JOB_GRES=gpu:99\n     Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES={resources}\n   MinCPUsNode=1"
    assert slurm.gpus_in(details) == {"n1": count, "n2": count}


@pytest.mark.parametrize(("given", "expected"), [("--mem=0", ["--gres=gpu:8"]), ("--gpus=2", ["--gpus=2"])])
def test_the_users_own_request_for_gpus_replaces_ours(given, expected):
    assert [word for word in slurm.srun_command("n1", 8, [given], []) if "gpu" in word] == expected


def test_a_silent_scontrol_costs_a_deadline_and_can_be_interrupted(programs, monkeypatch):
    programs.add("scontrol", "echo half; exec sleep 30")
    stop = StopRequest()
    stop.reason = "SIGINT"
    with pytest.raises(Stopped):
        slurm.ask_scontrol([], programs.environment(), stop)
    monkeypatch.setattr(slurm, "SCONTROL_SECONDS", 0.05)
    assert slurm.ask_scontrol([], programs.environment(), StopRequest()) == ""
