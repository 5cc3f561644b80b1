"""Real agents on this machine, behind launchers that misbehave."""

import base64
import json
import pkgutil
import resource
import shlex
import sys
import threading
import zlib
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from pytest_fabric import node
from pytest_fabric.cluster.launchers import shipping
from pytest_fabric.cluster.stopping import Stopped, StopRequest
from pytest_fabric.cluster.transport import handshake
from pytest_fabric.cluster.transport.handshake import connect
from pytest_fabric.node.protocol import MARK, Failure
from tests.support.agents import START, SURVEY, ask, connected, links_of, site_of
from tests.support.processes import assert_all_end, wait_until


@pytest.fixture
def behind(programs):
    """A site whose launcher is this script. The host is in $host, and the command in "$@"."""

    def site(script, hosts="a", variables=None, **options):
        template = shlex.join([programs.add("launch", f"host=$1; shift\n{script}"), "{host}"])
        return site_of(programs.environment(**variables or {}), hosts=hosts, exec_template=template, **options)

    return site


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) - before == set()


def only_failure(site, kind):
    with connected(site) as outcomes:
        [failure] = outcomes.values()
    assert failure.kind == kind
    return failure.message


def test_noise_and_the_current_folder_do_not_reach_the_agent(behind, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('not the real one')")
    script = f"""cd {tmp_path}; seq 30000; seq 30000 >&2; printf '{{"id": 1}} \\377'; exec "$@" """
    with connected(behind(script)) as outcomes:
        assert ask(outcomes["a"], SURVEY)["python"] == sys.version.split()[0]


@pytest.mark.parametrize(("hosts", "interface"), [("a", "lo"), ("a,b", None)])
def test_the_agents_variables_come_from_the_file_the_controller_the_node_and_the_defaults(behind, hosts, interface):
    variables = {"NCCL_A": "controller", "NCCL_B": "controller", "FI_C": "controller", "CUDA_VISIBLE_DEVICES": "3"}
    site = behind('unset FI_C; NCCL_B=node NCCL_D=node OMP_NUM_THREADS=5 exec "$@"', hosts, variables)
    with connected(site, {"NCCL_A": "file"}) as outcomes:
        found = ask(outcomes["a"], SURVEY)["variables"]
    assert [found.pop(f"{library}_SOCKET_IFNAME", None) for library in ("GLOO", "NCCL")] == [interface] * 2
    expected = {"NCCL_A": "file", "NCCL_B": "controller", "FI_C": "controller", "NCCL_D": "node"}
    assert found == expected | {"OMP_NUM_THREADS": "5"}


def test_the_shipped_code_wins_over_the_nodes_and_shows_its_lines(behind, tmp_path):
    (tmp_path / "pynvml.py").write_text("raise RuntimeError('an old one')")
    (tmp_path / "torch.py").write_text("raise RuntimeError('broken')")
    with connected(behind('exec "$@"'), {"PYTHONPATH": str(tmp_path)}) as outcomes:
        assert "gpus" in ask(outcomes["a"], SURVEY)
        with pytest.raises(Failure, match="torch cannot be imported: RuntimeError: broken") as raised:
            ask(outcomes["a"], START)
    assert "from .load import LoadWorker" in raised.value.detail


def test_a_node_without_a_folder_for_temporary_files_works(behind, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import tempfile; tempfile.tempdir = '/absent'")
    with connected(behind('exec "$@"'), {"PYTHONPATH": str(tmp_path)}) as outcomes:
        assert "gpus" in ask(outcomes["a"], SURVEY)


def test_a_node_without_the_controllers_python_uses_python3(behind, programs, monkeypatch):
    programs.add("python3", f'NCCL_VIA=python3 exec {sys.executable} "$@"')
    monkeypatch.setattr(sys, "executable", "/absent/python")
    with connected(behind('exec "$@"')) as outcomes:
        assert ask(outcomes["a"], SURVEY)["variables"]["NCCL_VIA"] == "python3"


def test_ssh_in_a_template_gets_one_quoted_command(programs):
    programs.add("ssh", 'shift; exec sh -c "$*"')
    with connected(site_of(programs.environment(), hosts="a", exec_template="ssh {host}")) as outcomes:
        assert "gpus" in ask(outcomes["a"], SURVEY)


def test_too_old_a_python_is_named(behind, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 8, 10)")
    message = only_failure(behind(f'PYTHONPATH={tmp_path} exec "$@"'), "python")
    assert message.startswith(f"{sys.executable} is Python 3.8.10, and 3.10 or newer is needed")


@pytest.mark.parametrize(
    ("script", "kind", "ending"),
    [
        ("echo banner >&2; echo 'no such pod' >&2; exit 3", "lost", "exited with status 3: no such pod"),
        ("printf 'exec failed'; exit 126", "lost", "exited with status 126: exec failed"),
        ("printf '\\033[31mcause\\033[0m\\ncommand terminated with exit code 1\\n' >&2; exit 1", "lost", ": cause"),
        ("kill -KILL $$", "lost", "was killed by SIGKILL"),
        ('exec "$@" </dev/null', "lost", "kubectl exec and docker exec need -i"),
        (
            f'exec {sys.executable} -c "import pty, sys; pty.spawn(sys.argv[1:])" "$@"',
            "launcher_usage",
            "Leave out its -t.",
        ),
    ],
    ids=["stderr", "stdout", "epilogue", "signal", "no stdin", "terminal"],
)
def test_a_launcher_that_fails_has_its_cause_named(behind, script, kind, ending):
    assert only_failure(behind(script), kind).endswith(ending)


@pytest.mark.process
def test_a_launcher_that_cannot_be_run_fails_its_node():
    message = only_failure(site_of(hosts="a", exec_template="/absent/{host}"), "launcher_usage")
    assert message == "/absent/a could not be run: No such file or directory"


def test_a_banner_is_not_given_as_the_cause_of_a_later_loss(behind):
    with connected(behind('echo Welcome >&2; "$@"; exit 255')) as outcomes:
        outcomes["a"].hang_up()
        assert outcomes["a"].loss().message == "the agent exited with status 255"


def test_a_node_that_stops_reading_holds_up_no_other(behind, tmp_path):
    (tmp_path / "hello").write_bytes(MARK + b'{"op": "hello", "python": [3, 12, 0], "tty": false}\n')
    script = f'test $host = b && exec "$@"; cat {tmp_path}/hello; echo pulling >&2; exec sleep 30'
    large = {f"PADDING_{number}": "x" * 50_000 for number in range(4)}
    with connected(behind(script, "a,b", connect_timeout=1.5), large) as outcomes:
        assert (list(outcomes), list(links_of(outcomes))) == (["b", "a"], ["b"])
        assert outcomes["a"].message == "the agent did not start within 1.5 s. The last output was: pulling"


class SteppedClock:
    """Stands still, except for a fixed step each time the handshake's loop polls. The machine's load cannot move it."""

    def __init__(self, monkeypatch, step):
        self.seconds = 0
        advance = handshake._advance

        def advance_and_step(attempts):
            settled = advance(attempts)
            self.seconds += step
            return settled

        monkeypatch.setattr(handshake, "_advance", advance_and_step)

    def now(self):
        return self.seconds


def test_dead_hosts_are_tried_a_few_at_a_time_but_wait_together(behind, monkeypatch):
    clock, starts = SteppedClock(monkeypatch, step=1), []
    start_link = handshake.AgentLink
    monkeypatch.setattr(handshake, "AgentLink", lambda launch: starts.append(clock.now()) or start_link(launch))
    site = behind("exec sleep 30", "n[1-8]", connect_timeout=10)
    site.chosen.fan_out = 2
    ends = [(clock.now(), outcome.message) for _, outcome in connect(site, {}, StopRequest(), clock)]
    assert starts == [turn * handshake.LOGIN_SECONDS for turn in range(4) for _ in range(2)]
    assert [message for _, message in ends] == ["the agent did not start within 10 s"] * 8
    # Every host was started before the first was given up, and each was given the whole timeout and little more.
    assert starts[-1] < ends[0][0]
    assert all(10 <= end - start <= 12 for start, (end, _) in zip(starts, ends, strict=True))


def test_a_stop_ends_the_wait(behind):
    stop = StopRequest()
    threading.Timer(0.1, setattr, [stop, "reason", "SIGINT"]).start()
    with pytest.raises(Stopped, match="SIGINT"):
        next(connect(behind("exec sleep 30", "a,b"), {}, stop))


def test_abandoning_it_ends_the_launchers_and_their_children(behind, tmp_path):
    script = f"test $host = a && exit 1; sleep 30 & echo $! > {tmp_path}/part; mv {tmp_path}/part {tmp_path}/pid; wait"
    with closing(connect(behind(script, "b,a"), {}, StopRequest())) as outcomes:
        assert next(outcomes)[0] == "a"
        wait_until((tmp_path / "pid").exists, "the launcher's child")
        child = psutil.Process(int((tmp_path / "pid").read_text()))
    assert_all_end([child])


def test_the_limit_on_open_files_is_raised_for_many_nodes(behind):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    site = behind("exec sleep 30", "n[1-30]", connect_timeout=0.1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        with connected(site) as outcomes:
            assert {each.message for each in outcomes.values()} == {"the agent did not start within 0.1 s"}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_shipped_archive_holds_every_module_of_the_node_package_and_its_subpackages():
    order = json.loads(shipping.serve_order(60).removeprefix(MARK))
    shipped = json.loads(zlib.decompress(base64.b64decode(order["arguments"]["archive"])))
    found = {module.name for module in pkgutil.walk_packages(node.__path__, "pytest_fabric.node.")}
    names = {path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in shipped}
    assert "pytest_fabric.node.inventory.nvidia.nvlink" in found
    assert names == {"pynvml", "fabric_node", *(name.replace("pytest_fabric.node", "fabric_node") for name in found)}


def test_the_command_holds_nothing_that_a_login_shell_mangles():
    assert set("".join(shipping.python_command(None))) & set("'\\!\n") == set()


@pytest.mark.process
@pytest.mark.slow
def test_an_agent_that_hears_nothing_ends_itself_and_its_workers():
    with connected(replace(site_of(), silence_limit=2)) as outcomes:
        [link] = outcomes.values()
        [rank] = ask(link, START)
        assert_all_end([psutil.Process(rank["pid"]), psutil.Process(rank["pid"]).parent()])
        assert "without a word from the controller" in link.loss().message


BUSY = "echo 'Error from server (TooManyRequests): try later' >&2; exit 1"


def test_a_start_that_was_turned_away_is_tried_again(behind, tmp_path):
    script = f'echo >> {tmp_path}/$host; test $(wc -l < {tmp_path}/$host) = 4 && exec "$@"\n{BUSY}'
    with connected(behind(script, "a,b")) as outcomes:
        assert sorted(links_of(outcomes)) == ["a", "b"]


def test_retries_back_off_and_end_with_the_connect_timeout_and_the_launchers_reason(behind, tmp_path):
    message = only_failure(behind(f"echo >> {tmp_path}/tries; {BUSY}", connect_timeout=2), "launcher_busy")
    assert message.endswith("try later")
    assert 2 <= len((tmp_path / "tries").read_text()) <= 4


def test_a_refused_login_is_not_repeated(behind, tmp_path):
    only_failure(behind(f"echo >> {tmp_path}/tries; echo 'Permission denied (publickey).' >&2; exit 255"), "lost")
    assert (tmp_path / "tries").read_text() == "\n"


def test_a_worker_may_open_as_many_files_as_the_hard_limit_allows(behind):
    with connected(behind('ulimit -n 2048; ulimit -Sn 64; exec "$@"')) as outcomes:
        [rank] = ask(outcomes["a"], START)
        assert psutil.Process(rank["pid"]).rlimit(psutil.RLIMIT_NOFILE) == (2048, 2048)
