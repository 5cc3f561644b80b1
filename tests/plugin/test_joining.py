"""The same `pytest --fabric` as each node of a job, on loopback. The workers are stand-ins; tests/lab has real ones."""

import json
import signal
from contextlib import ExitStack

import psutil
import pytest

from tests.support.joining import TOKEN, reserved_port, stand_in_variables
from tests.support.processes import assert_all_end, wait_until
from tests.support.running import Project, finish, read_records

pytestmark = [pytest.mark.process, pytest.mark.slow]

QUICK = """
    device: cpu
    ranks_per_node: 1
    bandwidth:
      rails: {between: nodes, floor: 1 B/s}
"""
LONG = QUICK + "      host: {between: host, floor: 1 B/s}\n"
"""The stand-in takes some seconds over this check."""


class Job:
    def __init__(self, folder, cleanup):
        self.project, self._cleanup = Project(folder / "project"), cleanup
        self.results = self.project.path / "results"
        self._port = cleanup.enter_context(reserved_port()).getsockname()[1]
        self._variables = stand_in_variables(folder) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}

    def start(self, rank, count, *arguments, token=TOKEN, **variables):
        """SageMaker's variables give the nodes names of their own, although they share this machine."""
        hosts = [f"n{number}" for number in range(count)]
        variables |= self._variables | {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": hosts[rank]}
        options = [
            "-ppytest_fabric.plugin",
            "--fabric",
            f"--fabric-join=127.0.0.1:{self._port}",
            "--fabric-out=results",
        ]
        process = self.project.start(
            *options, *arguments, env=variables | ({"PYTEST_FABRIC_TOKEN": token} if token else {})
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def finish(self, processes):
        return [finish(process, self.results) for process in processes]

    def measuring(self, count):
        """Returns each node's pytest and the processes below it, once a long measurement has begun."""
        self.project.write("fabric.yaml", LONG)
        processes = [self.start(rank, count) for rank in range(count)]
        wait_until(lambda: read_records(self.results, "measurement") or processes[0].poll(), "a measurement")
        return processes, [psutil.Process(process.pid).children(recursive=True) for process in processes]


@pytest.fixture
def job(tmp_path):
    with ExitStack() as cleanup:
        job = Job(tmp_path, cleanup)
        job.project.write("fabric.yaml", QUICK)
        yield job


def findings(run):
    return [(each["kind"], *each["nodes"]) for each in run.summary["findings"] if each["checks"]]


def test_a_late_node_0_accepts_and_has_written_its_results_when_another_exits(job):
    job.project.write("pytest.ini", "[pytest]\nfabric_own_tests = checks.py")
    job.project.write("checks.py", "import os\ndef test_prints(fabric):\n    print(os.environ)")
    other = job.start(1, 2, "--junitxml=other.xml", PYTEST_FABRIC_KUBERNETES_NODE="rack4-gpu7")
    assert "for node 0 at 127.0.0.1" in other.stdout.readline()
    first = job.start(0, 2, "--junitxml=first.xml", "-s")
    [member] = job.finish([other])
    assert (member.status, member.verdict) == (0, "accept")
    assert [path.name for path in job.project.path.glob("*.xml")] == ["first.xml"]
    [head] = job.finish([first])
    assert (head.status, head.summary["environment"]["launcher"]) == (0, "join")
    assert head.records("run")[0]["joining"] == {"authenticated": True, "kubernetes_nodes": {"n1": "rack4-gpu7"}}
    assert "SM_CURRENT_HOST" in head.output
    written = [path.read_text() for path in job.results.iterdir()]
    assert [
        text for text in (head.output, member.output, *written) if "PYTEST_FABRIC_TOKEN" in text or TOKEN in text
    ] == []


def test_an_absent_node_is_named_and_counted_and_a_run_without_a_token_says_so(job):
    other = job.start(1, 3, "--fabric-thresholds=only-on-node-0.yaml", token=None)
    assert "joins without its threshold file" in other.stdout.readline()
    other.stdout.readline()  # It is up, and calls often enough to join within node 0's timeout.
    head, member = job.finish([job.start(0, 3, "--fabric-connect-timeout=5s", token=None), other])
    assert (head.status, member.status, head.verdict) == (1, 1, "reject"), head.output
    assert findings(head) == [("unmeasured", "n2")]
    assert "n2 could not be reached: node rank 2 did not join within 5 s" in head.output
    assert "can reach node 0's port" in head.output
    assert head.summary["environment"]["nodes"] == "n0,n1,n2"
    assert "without PYTEST_FABRIC_TOKEN" in head.output


def test_node_0_alone_blames_nobody(job):
    [head] = job.finish([job.start(0, 3, "--fabric-connect-timeout=1ms")])
    assert (head.status, head.verdict, findings(head)) == (1, "inconclusive", [("environment", "n1", "n2")])
    assert "can reach node 0's port" in head.output


def test_a_killed_node_is_named_and_the_rest_exit_with_the_status(job):
    processes, children = job.measuring(3)
    processes[1].kill()
    head, _, other = job.finish(processes)
    assert (head.status, other.status, findings(head)) == (1, 1, [("unmeasured", "n1")]), head.output
    assert "n1 was lost during the run" in head.output
    assert_all_end([child for each in children for child in each])


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "was lost during the run"), (signal.SIGTERM, "the run ended with status 2")]
)
def test_when_node_0_is_killed_the_others_fail_and_leave_no_process(job, number, words):
    processes, children = job.measuring(2)
    processes[0].send_signal(number)
    _, other = job.finish(processes)
    assert (other.status, words in other.output) == (2, True), other.output
    assert all(children)
    assert_all_end([child for each in children for child in each])


def test_a_usage_error_on_node_0_reaches_the_others(job):
    other = job.start(1, 2, "--fabric-thresholds=only-on-node-0.yaml")
    other.stdout.readline()
    head, member = job.finish([job.start(0, 2, "--fabric-thresholds=absent.yaml"), other])
    assert (head.status, member.status) == (4, 4)
    assert "Node 0 says: " in member.output
    assert "absent.yaml" in member.output


def test_listing_the_tests_waits_for_no_node(job):
    [run] = job.finish([job.start(1, 3, "--collect-only", "-q")])
    assert (run.status, "rails-quiet-n2" in run.output) == (0, True), run.output
