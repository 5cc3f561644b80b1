"""Failures of the launcher, the controller and the tenant's software blame no node. Real runs, on real agents."""

import json
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from tests.support import stand_in_worker
from tests.support.cuda.pretend_nodes import one_gpu
from tests.support.faults import planted
from tests.support.processes import wait_for_samples, wait_until
from tests.support.running import finish, read_records

HOSTS = ["n1", "n2", "n3"]
RAILS = """
    device: cpu
    nodes: 3
    ranks_per_node: 1
    bandwidth: {rails: {between: nodes, floor: 1 B/s}}
"""
ENDLESS_RAILS = RAILS.replace("1 B/s", "1 B/s, soak: 10 min")
TWO_CHECKS = """
    device: cpu
    collectives:
      first: {op: broadcast, size: 8 B, ceiling: {p50: 60 s}, min_duration: 0 s}
      second: {op: all_reduce, size: 8 B, ceiling: {p50: 60 s}, min_duration: 0 s}
"""


@pytest.fixture
def start(project):
    """Starts a run on three agents whose workers are stand-ins. The launcher runs the script, and then the agent."""
    site = project.path / "site"
    site.mkdir()
    shutil.copy(stand_in_worker.__file__, site / "sitecustomize.py")
    # A sysfs of their own makes them another machine than that of the tests that run meanwhile.
    env = {"PYTHONPATH": site, "PYTEST_FABRIC_SYSFS": site}

    def start(*arguments, script="", thresholds=RAILS, customize=""):
        with (site / "sitecustomize.py").open("a") as file:
            file.write(textwrap.dedent(customize))
        launcher = project.write("launch", f'#!/bin/sh\nhost=$1; shift\n{script}\nexec "$@"\n')
        launcher.chmod(0o755)
        options = [f"--fabric-hosts={','.join(HOSTS)}", f"--fabric-exec={launcher} {{host}}", *arguments]
        return project.start_fabric(*options, thresholds=thresholds, env=env)

    return start


def agent_of(folder, node):
    [started] = (record for record in read_records(folder, "workers") if record["node"] == node)
    return psutil.Process(started["ranks"][0]["pid"]).parent()


def only_finding_without_blame(run):
    assert (run.status, run.verdict, run.summary["bad_nodes"]) == (1, "inconclusive", ""), run.output
    assert (run.folder / "bad_nodes.txt").read_text() == ""
    [finding] = run.summary["findings"]
    assert finding["kind"] == "environment"
    assert "fail" not in run.outcomes.values()
    assert set(finding["checks"]) == {check["id"] for check in run.checks.values() if check["outcome"] == "error"}
    assert f"Finding (environment): {finding['message']}" in run.output
    assert_sla_calls_it_not_measured(run)
    return finding


def assert_sla_calls_it_not_measured(run):
    command = [sys.executable, "-m", "pytest_fabric", "sla", run.folder, "--json"]
    clauses = json.loads(subprocess.run(command, capture_output=True, timeout=60, check=False).stdout)["clauses"]
    assert {(each["met"], *each["missed"], *each["not_measured"]) for each in clauses} == {(0, 0)}
    assert not any(each["missed"] for each in clauses)


def test_a_wrong_interpreter(start):
    finding = only_finding_without_blame(finish(*start("--fabric-python=/opt/typo/python")))
    assert "/opt/typo/python" in finding["message"]
    assert "--fabric-python" in finding["command"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("Unauthorized", "renew the credentials"),
        (
            'Error from server (Forbidden): pods "$host" is forbidden: User "me" cannot create resource "pods/exec"',
            "kubectl create role",
        ),
        ("$host: an error that no launcher is known to print", "by hand"),
    ],
    ids=["login", "rights", "unknown"],
)
def test_a_launcher_that_refuses_every_node(start, said, remedy):
    finding = only_finding_without_blame(finish(*start(script=f"cat >&2 <<END\n{said}\nEND\nexit 1")))
    assert said.replace("$host", "n1") in finding["message"]
    assert remedy in f"{finding['hint']} {finding['command']}"


def test_one_absent_node_among_working_ones_is_still_named(start):
    run = finish(*start(script="test $host = n2 && echo 'Error from server (NotFound): no pod' >&2 && exit 1"))
    assert (run.verdict, (run.folder / "bad_nodes.txt").read_text()) == ("reject", "n2\n"), run.output


@pytest.mark.slow
def test_all_agents_lost_at_once(start):
    process, folder = start(thresholds=ENDLESS_RAILS)
    wait_for_samples(process, folder)
    for agent in [agent_of(folder, node) for node in HOSTS]:
        agent.kill()
    assert sorted(only_finding_without_blame(finish(process, folder))["nodes"]) == HOSTS


@pytest.mark.slow
def test_a_paused_controller(start, project):
    """The agents give up after 8 s here, in place of a minute."""
    project.write(
        "conftest.py",
        """
        from dataclasses import replace
        from pytest_fabric.plugin import settings

        find_site = settings.find_site
        settings.find_site = lambda *arguments: replace(find_site(*arguments), silence_limit=8)
        """,
    )
    process, folder = start(thresholds=ENDLESS_RAILS)
    wait_for_samples(process, folder)
    agents = [agent_of(folder, node) for node in HOSTS]
    process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: all(agent.status() == psutil.STATUS_ZOMBIE for agent in agents), "the agents to give up")
    finally:
        process.send_signal(signal.SIGCONT)
    assert "the controller was paused for" in only_finding_without_blame(finish(process, folder))["message"]


@pytest.mark.slow
def test_a_pause_that_the_agents_outlast_costs_nothing(start):
    process, folder = start(thresholds=RAILS.replace("1 B/s", "1 B/s, soak: 2 s, timeout: 3 s"))
    wait_for_samples(process, folder)
    process.send_signal(signal.SIGSTOP)
    time.sleep(5)
    process.send_signal(signal.SIGCONT)
    run = finish(process, folder)
    assert (run.records("node_fault"), run.records("aborted")) == ([], []), run.output


@pytest.mark.slow
def test_a_second_run_on_the_same_nodes_is_refused_and_the_first_goes_on(start):
    first, folder = start(thresholds=ENDLESS_RAILS)
    try:
        wait_for_samples(first, folder)
        second = finish(*start())
    finally:
        first.terminate()
    assert "another run of pytest-fabric is using" in only_finding_without_blame(second)["message"]
    assert second.records("samples") == finish(first, folder).records("node_fault") == []


@pytest.mark.slow
@pytest.mark.parametrize("sent", ["SIGKILL", "SIGSTOP"])
def test_a_worker_that_dies_or_freezes_between_two_checks_is_replaced(project, sent):
    project.write(
        "signalling.py",
        f"""
        import json, os, pathlib, signal

        def pytest_runtest_teardown(item):
            if "first" in item.name:
                records = map(json.loads, pathlib.Path("run1/evidence.jsonl").read_text().splitlines())
                [started] = (record for record in records if record["type"] == "workers")
                os.kill(started["ranks"][1]["pid"], signal.{sent})
        """,
    )
    run = project.fabric("-psignalling", thresholds=TWO_CHECKS)
    assert (run.verdict, len(run.records("workers"))) == ("accept", 2), run.output


@pytest.mark.slow
def test_another_plugins_timeout_during_the_start_costs_only_its_test(project):
    """pytest-timeout raises from a signal handler, as this does once torch is being imported."""
    project.write(
        "conftest.py",
        """
        import os, signal, pytest

        os.environ["CONTROLLER"] = str(os.getpid())
        signal.signal(signal.SIGUSR1, lambda *_: pytest.fail("Timeout >1.0s"))
        """,
    )
    once = "os.path.exists('sent') or (open('sent', 'w'), os.kill(int(os.environ['CONTROLLER']), 10))"
    run = project.fabric(thresholds=TWO_CHECKS, env=planted(project, once))
    assert "KeyError" not in run.output
    assert (run.verdict, list(run.outcomes.values())) == ("inconclusive", ["error", "pass", "pass"]), run.output
    assert "Timeout >1.0s" in run.checks["nodes"]["message"]


@pytest.mark.parametrize(("then", "kind"), [("os.kill(os.getpid(), 9)", "crash"), ("time.sleep(600)", "hang")])
def test_a_hang_or_a_crash_keeps_nccls_last_warning_even_without_a_writable_folder(start, then, kind):
    warning = "NET/IB : Got completion with error 12"
    as_nccl_does = f"""
        import tempfile
        handle = Worker.handle

        def failing(self, call):
            if call["method"] == "open_device":
                from fabric_node.devices.nccl_logging import NcclLogFile
                tempfile.tempdir = "/absent"
                self.log = NcclLogFile()
            if call["method"] == "prepare":
                with open(os.environ["NCCL_DEBUG_FILE"], "a") as log:
                    log.write("n1:7:7 [0] transport/net_ib.cc:1 NCCL WARN {warning}\\n")
                {then}
            return handle(self, call)

        Worker.handle = failing
    """
    thresholds = "device: cpu\ncollectives: {sum: {op: all_reduce, size: 8 B, ceiling: {p50: 1 s}, timeout: 1 s}}"
    run = finish(*start(thresholds=thresholds, customize=as_nccl_does))
    [aborted] = run.records("aborted")
    assert (aborted["kind"], warning in aborted["detail"]) == (kind, True), run.output
    assert warning in run.checks["sum-all_reduce-8B-p50-quiet"]["message"]


@pytest.mark.slow
def test_a_torch_that_is_too_new_for_the_driver(project):
    env = one_gpu(project, driver_cuda="12.2", torch_cuda="13.0") | {"NCCL_HOSTID": "a"}
    thresholds = "device: cuda\nbandwidth: {pcie: {between: host, floor: 1 GB/s}}"
    run = project.fabric(thresholds=thresholds, env=env)
    assert (run.status, run.verdict, run.summary["bad_nodes"]) == (1, "inconclusive", ""), run.output
    [finding] = run.summary["findings"]
    assert (finding["kind"], "driver on your system is too old" in finding["message"]) == ("environment", True)
    assert f"$ {finding['command']}" in run.output
    assert "download.pytorch.org/whl/cu" in finding["command"]
    assert_sla_calls_it_not_measured(run)
