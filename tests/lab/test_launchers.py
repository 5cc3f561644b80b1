"""Agents started through namespaces, a real sshd and a real Slurm."""

import json
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.lab.access import LOGIN
from tests.lab.cluster import Lab
from tests.lab.machine import run
from tests.lab.slurm import CPUS
from tests.support.agents import plain_environment
from tests.support.processes import assert_all_end, is_alive, wait_until
from tests.support.running import ROOT

LAUNCHERS = ["exec", "ssh", "slurm"]
_OPTIONS = {"--fabric-hosts": "hosts", "--fabric-exec": "exec_template"}


@pytest.fixture
def lab():
    with Lab(leaves=[1, 1]) as lab:
        yield lab


def controller_command(lab, access, **settings):
    options = {_OPTIONS[name]: value for name, value in (option.split("=", 1) for option in access.options)}
    return [sys.executable, "-m", "tests.lab.controller", str(lab.folder / "report"), json.dumps(options | settings)]


@contextmanager
def controller(lab, access, prefix=None, variables=None, **settings):
    """Its report, while it holds the agents."""
    report, log = lab.folder / "report", lab.folder / "controller.log"
    command = [*(prefix or access.prefix), *controller_command(lab, access, **settings)]
    environment = plain_environment(**access.env, **(variables or {}))
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        wait_until(lambda: report.exists() or process.poll() is not None, "the controller", 120)
        assert report.exists(), log.read_text()
        yield json.loads(report.read_text())
    finally:
        report.unlink(missing_ok=True)
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait()


def agent_on(lab, node):
    def is_agent(process):
        with suppress(psutil.NoSuchProcess):
            return process.name().startswith("python") and process.cmdline()[1:2] == ["-c"]

    return min(filter(is_agent, lab.processes(node)), key=lambda process: len(process.parents()))


def on_nodes(lab):
    return {process for node in lab.nodes for process in lab.processes(node)}


def test_the_bare_python_has_torch_and_nothing_of_ours(lab):
    code = "import importlib.util as u; print([n for n in ('torch', 'pynvml', 'pytest_fabric') if u.find_spec(n)])"
    assert run(lab.bare_python(), "-I", "-c", code).strip() == "['torch']"


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_bare_nodes_run_workers_and_a_killed_controller_leaves_nothing(lab, launcher):
    env = {"LD_LIBRARY_PATH": "/opt/planted-value", "NCCL_IB_HCA": "=mlx5_0; $(planted-value) 'é'"}
    variables = {"FI_PROVIDER": "planted-value", "NCCL_IB_HCA": "overridden", "CUDA_VISIBLE_DEVICES": "7"}
    with getattr(lab, launcher)() as access:
        daemons = on_nodes(lab)
        python = str(lab.bare_python())
        with controller(lab, access, variables=variables, python=python, env=env, workers=True) as report:
            assert (report["launcher"], report["failures"]) == (launcher, {})
            for node in lab.nodes:
                survey = report["surveys"][node]
                assert survey["hostname"] == node
                expected = {"FI_PROVIDER": "planted-value", "NCCL_IB_HCA": env["NCCL_IB_HCA"], "OMP_NUM_THREADS": "1"}
                assert survey["variables"] == expected
                agent = agent_on(lab, node)
                assert (agent.cmdline()[0], agent.environ()["LD_LIBRARY_PATH"]) == (python, env["LD_LIBRARY_PATH"])
            started = (on_nodes(lab) - daemons) | set(psutil.Process(report["pid"]).children(recursive=True))
            assert set(report["workers"].values()) <= {process.pid for process in started}
            assert [each.cmdline() for each in started if "planted-value" in " ".join(each.cmdline())] == []
            psutil.Process(report["workers"]["n1"]).suspend()
            psutil.Process(report["pid"]).kill()
            assert_all_end(started)
            assert on_nodes(lab) == daemons


@pytest.mark.parametrize("launcher", ["ssh", "slurm"])
def test_agents_end_when_the_controller_is_cut_off(lab, launcher):
    with getattr(lab, launcher)() as access, controller(lab, access, silence_limit=3) as report:
        agents = [agent_on(lab, node) for node in lab.nodes]
        for node in lab.nodes:
            lab.cut_pair(LOGIN, node)
        assert all(map(is_alive, agents))
        assert_all_end(agents)
        assert is_alive(psutil.Process(report["pid"]))
        lab.heal()


def test_32_hosts_behind_a_jump_host_with_a_slow_key_look_up_all_connect():
    with (
        Lab(leaves=[33]) as lab,
        lab.ssh(config="Host n* !n33\n  ProxyJump n33", slow_host="n33") as access,
        controller(lab, access, hosts="n[1-32]") as report,
    ):
        assert (len(report["surveys"]), report["failures"]) == (32, {})


def test_ssh_follows_the_users_config_and_names_each_failure():
    config = """
        Host n2
          ProxyJump n1
          RequestTTY force
          RemoteCommand tmux attach
        Host n4
          PubkeyAuthentication no
        Host n5
          Port 23
    """
    with Lab(leaves=[7]) as lab, lab.ssh(config=config, unknown_keys=["n3"]) as access:
        lab.cut_pair(LOGIN, "n2")
        lab.isolate("n6")
        lab.isolate("n7")
        with controller(lab, access, connect_timeout=4) as report:
            # The two silent hosts time out together: both are started before either is given up.
            silent = [event.split()[0] for event in report["events"] if event.endswith((" n6", " n7"))]
            assert silent == ["start", "start", "end", "end"]
    assert {node: survey["hostname"] for node, survey in report["surveys"].items()} == {"n1": "n1", "n2": "n2"}
    failures = report["failures"]
    assert failures["n3"].endswith("ssh exited with status 255: Host key verification failed.")
    assert "Permission denied" in failures["n4"]
    assert failures["n5"].endswith("port 23: Connection refused")
    assert failures["n6"] == failures["n7"] == "the agent did not start within 4 s"


@pytest.mark.parametrize("launcher", ["ssh", "slurm"])
def test_a_missing_interpreter_is_named_through_the_noise(lab, launcher):
    with getattr(lab, launcher)() as access, controller(lab, access, python="/no such/python") as report:
        assert sorted(report["failures"]) == lab.nodes
        assert all("/no such/python: No such file" in message for message in report["failures"].values()), report


def test_slurm_gives_each_agent_its_whole_node_however_the_job_was_asked_for(lab):
    def batch(*request):
        script = lab.folder / "job.sh"
        script.write_text('#!/bin/sh\nexec "$@"\n')
        return ["sbatch", f"--output={lab.folder}/controller.log", "--nodes=2", *request, str(script)]

    terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    jobs = [
        ["salloc", "--nodes=2", "--exclusive", "--gpus=4"],
        ["salloc", "--nodes=2", "--exclusive"],
        ["salloc", "--nodes=2", "--exclusive", "--gpus-per-node=2", "srun", "-N1", "-n1", "-c1", "--gpus-per-node=1"],
        [*terminal, "srun", "--nodes=2", "--exclusive", "--ntasks-per-node=2", "--gpus-per-task=1", "--pty"],
        batch("--wait", "--export=NONE", "--ntasks-per-node=2", "--cpus-per-task=2", "--gpus-per-task=1"),
    ]
    with lab.slurm(gpus=2) as access:
        for job in jobs:
            with controller(lab, access, prefix=[*lab.enter(LOGIN), *job]) as report:
                assert (report["launcher"], report["failures"]) == ("slurm", {}), job
                assert report["switches"] == {"n1": ["spine", "leaf0"], "n2": ["spine", "leaf1"]}
                for node in lab.nodes:
                    given = agent_on(lab, node).environ()
                    assert (given.get("CUDA_VISIBLE_DEVICES"), given["SLURM_CPUS_ON_NODE"]) == ("0,1", str(CPUS)), job


def test_under_slurm_a_lost_agent_spares_the_rest_and_a_frozen_one_is_ended(lab):
    arguments = shlex.join(["--export=ALL,NCCL_GIVEN_TO_SRUN=a b"])
    with lab.slurm() as access, controller(lab, access, srun_args=arguments) as report:
        assert report["surveys"]["n1"]["variables"]["NCCL_GIVEN_TO_SRUN"] == "a b"
        lost, frozen = (agent_on(lab, node) for node in lab.nodes)
        step = lost.parent()
        lost.kill()
        assert_all_end([step])
        assert is_alive(frozen)
        frozen.suspend()
        # The end of the job would also kill it, so salloc is held back.
        salloc = psutil.Process(report["pid"]).parent()
        salloc.suspend()
        (lab.folder / "report").unlink()
        assert_all_end([frozen])
        salloc.resume()


def test_sruns_own_reason_is_given(lab):
    with lab.slurm() as access, controller(lab, access, srun_args="--no-such-option") as report:
        assert report["failures"]["n1"].endswith("unrecognized option '--no-such-option'")
