"""Node 0 and its members, as threads of this process. They talk over loopback, and start real agents."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import psutil
import pytest

from pytest_fabric.cluster.fleet import call_of
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.transport import rendezvous
from pytest_fabric.cluster.transport.agents import Agents, Request
from pytest_fabric.cluster.transport.member import NoController
from pytest_fabric.cluster.transport.rendezvous import Hello, Rendezvous
from pytest_fabric.cluster.transport.sealed import MAGIC, Token
from pytest_fabric.errors import InputError
from pytest_fabric.node.protocol import Failure
from tests.support.joining import TOKEN, joining_site, member_of, reserved_port
from tests.support.processes import assert_all_end, wait_until

pytestmark = pytest.mark.process

START = Request({"op": "start", "calls": [(0, call_of("open_device"))]}, 30)


class Job:
    def __init__(self, folder, cleanup):
        self._folder, self._cleanup = folder, cleanup
        self.port = cleanup.enter_context(reserved_port()).getsockname()[1]
        self._threads, self._stop = cleanup.enter_context(ThreadPoolExecutor(16)), StopRequest()
        cleanup.callback(setattr, self._stop, "reason", "the test is over")
        self.said = []

    def listen(self, count, token=TOKEN, **settings):
        self.site = joining_site(self._folder, self.port, 0, count, **settings)
        self.head = Rendezvous(self.site.chosen, Token.of(token))
        self.head.listen()
        self._cleanup.callback(self.head.close, 3)

    def start(self, rank, count, token=TOKEN, stop=None, silence_limit=60, **settings):
        """Returns the future of the member's ending."""
        site = replace(joining_site(self._folder, self.port, rank, count, **settings), silence_limit=silence_limit)
        return self._threads.submit(member_of(site, token, stop or self._stop, self.said.append).serve)

    def admit(self, rank, count, **settings):
        before = len(self.said)
        ending = self.start(rank, count, **settings)
        wait_until(lambda: any(f"as rank {rank}" in line for line in self.said[before:]), "the node to join")
        return ending

    def agents(self, timeout=None, env=None):
        self.head.wait(StopRequest(), self.said.append, timeout)
        return self._cleanup.enter_context(closing(Agents(self.site, env or {}, StopRequest(), None, self.head)))

    def failures(self, agents, request=START):
        answers = agents.ask(dict.fromkeys(self.site.nodes, request))
        return {node: value for node, (value, _) in answers.items() if isinstance(value, Failure)}

    def connection(self):
        return self._cleanup.enter_context(socket.create_connection(("127.0.0.1", self.port), 30))


@pytest.fixture
def job(tmp_path):
    with ExitStack() as cleanup:
        yield Job(tmp_path, cleanup)


def test_nodes_start_in_any_order_and_all_get_the_status(job):
    early = job.start(2, 3, kubernetes_node="rack4-gpu7")
    wait_until(lambda: job.said, "the early node to say that it waits")
    job.listen(3)
    late = job.start(1, 3)
    agents = job.agents()
    assert (job.site.nodes, job.head.kubernetes_nodes) == (["n0", "n1", "n2"], {"n2": "rack4-gpu7"})
    workers = [
        psutil.Process(value[0]["pid"]) for value, _ in agents.ask(dict.fromkeys(job.site.nodes, START)).values()
    ]
    agents.close()
    assert_all_end(workers)
    assert not early.done()
    job.head.close(1)
    assert [each.result(30).status for each in (early, late)] == [1, 1]


def test_a_name_that_does_not_resolve_yet_is_tried_again(job, monkeypatch):
    look_up, misses = socket.getaddrinfo, [socket.gaierror(socket.EAI_NONAME, "Name or service not known")] * 3

    def resolve(host, *rest):
        assert host == "job-0.fabric"
        if misses:
            raise misses.pop()
        return look_up("127.0.0.1", *rest)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    job.listen(2)
    job.admit(1, 2, host="job-0.fabric")
    assert not misses


def test_a_node_that_comes_too_late_counts_as_lost_and_still_gets_the_status(job):
    job.listen(3)
    job.admit(1, 3)
    agents = job.agents(timeout=0)
    too_late = job.start(2, 3)
    wait_until(lambda: any("began without this node" in line for line in job.said), "the late node")
    assert {node: failure.kind for node, failure in job.failures(agents).items()} == {"rank2": "lost"}
    job.head.close(1)
    assert too_late.result(30).status == 1


def test_spare_tasks_are_waited_for_and_get_the_status_but_are_no_nodes(job):
    job.listen(2, spares=2)
    endings = [job.start(1, 2), job.start(0, 2, is_spare=True), job.start(1, 2, is_spare=True)]
    job.head.wait(StopRequest(), job.said.append)
    job.head.close(0)
    assert (job.site.nodes, [each.result(30).status for each in endings]) == (["n0", "n1"], [0, 0, 0])


def test_a_duplicate_rank_is_refused_but_a_restarted_node_takes_its_own_place(job):
    job.listen(3)
    stop = StopRequest()
    first = job.admit(1, 3, stop=stop)
    for rank, holder in (1, "n1"), (0, "n0"):
        with pytest.raises(InputError, match=f"`{holder}` already has its rank, {rank}"):
            job.start(rank, 3, name="twin").result(30)
    stop.reason = "SIGTERM"
    assert first.exception(30)
    job.admit(1, 3, name="again")
    job.start(2, 3)
    assert (job.failures(job.agents()), job.site.nodes) == ({}, ["n0", "again", "n2"])


@pytest.mark.parametrize(
    ("own", "other", "problem"),
    [
        (TOKEN, TOKEN.upper(), "its PYTEST_FABRIC_TOKEN is not the same as node 0's"),
        (TOKEN, None, "PYTEST_FABRIC_TOKEN is set on node 0 but not on it"),
        (None, TOKEN, "PYTEST_FABRIC_TOKEN is set on it but not on node 0"),
    ],
)
def test_both_ends_name_a_wrong_token_and_the_node_is_not_blamed(job, own, other, problem):
    job.listen(2, token=own)
    with pytest.raises(InputError, match=problem):
        job.start(1, 2, token=other).result(30)
    [failure] = job.failures(job.agents(timeout=0)).values()
    assert (failure.kind, failure.message) == ("launcher_login", f"it was refused, because {problem}")


@pytest.mark.parametrize(
    ("rank", "count", "settings", "kind"),
    [
        pytest.param(2, 4, {}, "launcher_login", id="count"),
        pytest.param(2, 3, {"job": "typo"}, "launcher_login", id="job id"),
        pytest.param(1, 3, {}, "launcher_login", id="a taken rank"),
        pytest.param(0, 3, {}, "launcher_login", id="node 0's rank"),
        pytest.param(3, 4, {}, "launcher_login", id="a rank beyond the job"),
        pytest.param(2, 3, {"job": "theirs", "token": TOKEN * 2}, "lost", id="another tenant"),
    ],
)
def test_an_absent_node_is_not_lost_if_it_may_be_one_that_was_started_wrongly(job, rank, count, settings, kind):
    job.listen(3)
    job.admit(1, 3)
    with pytest.raises(InputError, match="refused"):
        job.start(rank, count, **settings).result(30)
    job.head.wait(StopRequest(), job.said.append, 0)
    assert job.head._absence(2).kind == kind


def test_a_refusal_that_was_put_right_does_not_explain_another_nodes_absence(job):
    job.listen(3)
    with pytest.raises(InputError, match="refused"):
        job.start(1, 4).result(30)
    job.admit(1, 3)
    assert {node: failure.kind for node, failure in job.failures(job.agents(timeout=0)).items()} == {"rank2": "lost"}


def test_another_version_is_refused_and_not_waited_for(job, monkeypatch):
    job.listen(2, timeout=3600)
    monkeypatch.setattr(rendezvous, "build_id", lambda: "9.9")
    with pytest.raises(InputError, match=r"it runs pytest-fabric `9\.9`, and node 0 runs `0"):
        job.start(1, 2).result(30)
    assert job.failures(job.agents())["rank1"].kind == "launcher_login"


def test_strangers_and_junk_take_nobodys_place(job, monkeypatch):
    monkeypatch.setattr(rendezvous, "_SPARE_CONNECTIONS", 8)
    job.listen(2, job="mine")
    strangers = {
        "another job: its id is `theirs`, and node 0's is `mine`": job.start(1, 2, job="theirs"),
        "its job has 5 nodes, and node 0's has 2": job.start(1, 5, job="mine"),
        "not the same as node 0's": job.start(1, 2, job="mine", token=TOKEN * 2),
    }
    for problem, ending in strangers.items():
        with pytest.raises(InputError, match=problem):
            ending.result(30)
    opening, noise = MAGIC + bytes(33), random.Random(0).randbytes(1 << 20)

    def pester():
        bodies = [b"[]", b"[" * 8000, b'{"rank": [], "job": {}}', b"\xff"]
        framed = [opening + len(body).to_bytes(4, "big") + body + bytes(32) for body in bodies]
        for junk in [b"GET / HTTP/1.1\r\n\r\n", noise, opening + b"\xff" * 4 + noise, *framed]:
            with suppress(ConnectionError):
                (connection := job.connection()).sendall(junk)
                while connection.recv(1 << 16):  # This times out unless node 0 hangs up.
                    pass
        for start in [b"", MAGIC[:5], opening] * 10:
            job.connection().sendall(start)

    pester()
    job.start(1, 2, job="mine")
    agents = job.agents()
    pester()
    assert job.failures(agents) == {}


def test_a_silent_connection_is_closed(job, monkeypatch):
    monkeypatch.setattr(rendezvous, "HELLO_SECONDS", 0.1)
    job.listen(2)
    assert job.connection().makefile("rb").read().startswith(MAGIC)


def test_a_hello_without_its_fields_is_refused(job, monkeypatch):
    job.listen(2, token=None)
    whole = Hello.model_dump
    monkeypatch.setattr(Hello, "model_dump", lambda hello: whole(hello) | {"name": None})
    with pytest.raises(InputError, match="its hello cannot be read"):
        job.start(1, 2, token=None).result(30)


@pytest.mark.parametrize(
    ("token", "env", "runs", "kinds"),
    [
        (TOKEN, {"A": "1"}, True, []),
        (None, {"A": "1"}, False, ["launcher_rights"]),
        (None, {}, False, ["launcher_rights"]),
    ],
)
def test_only_a_token_lets_node_0_choose_programs_and_variables(job, tmp_path, token, env, runs, kinds):
    job.listen(2, token=token)
    job.start(1, 2, token=token)
    launch = call_of("launch", command=["touch", str(tmp_path / "ran")], env={}, pattern=None, format=None)
    agents = job.agents(env=env)
    answer = agents.ask({"n1": Request({"op": "start", "kind": "program", "calls": [(0, launch)]}, 30)})["n1"].value
    assert ([answer.kind] if isinstance(answer, Failure) else []) == kinds
    if runs:
        wait_until((tmp_path / "ran").exists, "the program")
    assert (tmp_path / "ran").exists() == runs


def test_a_node_whose_agent_is_killed_says_so_and_stays_for_the_status(job):
    job.listen(2)
    ending = job.start(1, 2)
    agents = job.agents()
    psutil.Process(agents.ask({"n1": START})["n1"].value[0]["pid"]).parent().kill()
    assert job.failures(agents)["n1"].message == "the agent was killed by SIGKILL"
    job.head.close(1)
    assert ending.result(30).status == 1


def test_a_member_ends_with_its_agent_when_node_0_falls_silent(job, monkeypatch):
    monkeypatch.setattr(rendezvous, "HEARTBEAT_SECONDS", 0.05)
    job.listen(2)
    ending = job.start(1, 2, silence_limit=3)
    agents = job.agents()
    worker = psutil.Process(agents.ask({"n1": START})["n1"].value[0]["pid"])
    monkeypatch.setattr(rendezvous, "HEARTBEAT_SECONDS", 3600)
    monkeypatch.setattr("pytest_fabric.cluster.transport.agents.HEARTBEAT_SECONDS", 3600)
    with pytest.raises(NoController, match="sent nothing for 3 s"):
        ending.result(30)
    assert_all_end([worker])


def test_another_program_on_the_port_is_sent_nothing_and_both_ends_say_what_to_do(job):
    with socket.create_server(("127.0.0.1", job.port)) as other:
        with pytest.raises(InputError, match=r"another program or run is using it.*--fabric-join=:PORT"):
            job.listen(2)
        with pytest.raises(NoController, match=r"within 0\.3 s: the program on that port did not answer"):
            job.start(1, 2, timeout=0.3).result(30)
        with other.accept()[0] as connection:
            assert connection.recv(1) == b""
