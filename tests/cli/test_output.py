"""Every command copes with a closed pipe, a full disk, and a run's file that is far too large."""

import os
import resource
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from pytest_fabric.cli import _COMMANDS_BY_MODULE, main
from pytest_fabric.evidence import storage
from tests.audit.runs import AGREED, contents, healthy, record_run
from tests.cost.conftest import Desk
from tests.importers.outputs import NCCL
from tests.support.running import DEADLINE

COMMANDS = {
    "validate": "validate agreed.yaml --resolved",
    "profiles": "profiles",
    "schema": "schema",
    "init": "init run",
    "import": "import nccl.log --out=offer",
    "gate": "gate run --thresholds=agreed.yaml --junit=all.xml --markdown=all.md",
    "sign": "sign run --key=key",
    "verify": "verify signed --signers=signers",
    "diff": "diff run run",
    "sla": "sla run",
    "compare": "compare job --job=job.yaml --html=page.html",
    "manifest": "manifest --nodes=2 --image=example/image",
}
pytestmark = pytest.mark.process


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copytree(record_run(folder / "run", AGREED, healthy()), folder / "signed")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True, timeout=DEADLINE)
    assert main(["sign", str(folder / "signed"), f"--key={folder / 'key'}"]) == 0
    (folder / "signers").write_text(f"customer {(folder / 'key.pub').read_text()}")
    (folder / "agreed.yaml").write_text(AGREED)
    (folder / "nccl.log").write_text(NCCL)
    Desk(None).record(folder / "job")
    (folder / "job.yaml").write_text("check: train\nwork: 100 steps\nruns: {job: {node_hour: $1}}")
    return folder


@pytest.fixture(autouse=True)
def here(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "here"))
    return tmp_path / "here"


def closed_pipe(**options):
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w", **options)


@contextmanager
def room_for(size):
    """Makes a write fail past that size in any file, as it does when the disk fills."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_no_command_is_left_out_here():
    assert set(COMMANDS) == {name for names in _COMMANDS_BY_MODULE.values() for name in names}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_closed_pipe_is_quiet_and_costs_no_report(command, capsys):
    with closed_pipe(buffering=1) as pipe, redirect_stdout(pipe):
        assert main(shlex.split(command)) == 141
    assert capsys.readouterr().err == ""
    assert all(Path(name).stat().st_size for name in ("all.xml", "all.md", "page.html") if name in command)


@pytest.mark.parametrize("argument", ["schema", "--help"])
def test_python_itself_is_quiet_at_exit(argument):
    with closed_pipe() as pipe:
        command = [sys.executable, "-m", "pytest_fabric", argument]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=DEADLINE)
    assert done.stderr == b""


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_output_to_a_full_disk_is_an_error(command, capsys):
    with Path("/dev/full").open("w") as full, redirect_stdout(full):
        assert main(shlex.split(command)) == 2
    assert capsys.readouterr().err == "cannot write the output: No space left on device.\n"


def test_there_may_be_no_output_at_all():
    with redirect_stdout(None):
        assert main(shlex.split(COMMANDS["validate"])) == 0


def test_an_error_that_cannot_be_printed_still_exits_2():
    with Path("/dev/full").open("w", buffering=1) as full, redirect_stderr(full):
        assert main(["sla", "nowhere"]) == 2


@pytest.mark.parametrize(
    "command",
    [
        "gate run --thresholds=agreed.yaml --junit=all.xml",
        "gate run --thresholds=agreed.yaml --markdown=all.md",
        COMMANDS["compare"],
        "init",
        COMMANDS["init"],
        COMMANDS["import"],
        COMMANDS["sign"],
    ],
)
def test_a_full_disk_leaves_every_file_as_it_was(command, here, capsys):
    for name in ("all.xml", "all.md", "page.html"):
        Path(name).write_text('<body id="compare">earlier')
    before = contents(here)
    with room_for(200):
        status = main(shlex.split(command))
    assert (status, "File too large" in capsys.readouterr().err, contents(here)) == (2, True, before)
    assert main(shlex.split(command)) == 0


def test_a_full_disk_is_not_taken_for_a_bad_signature(capsys):
    with room_for(0):
        assert main(["verify", "signed"]) == 0
        assert main(["verify", "signed", "--signers=signers"]) == 2
    assert "File too large" in capsys.readouterr().err


def test_a_replaced_report_keeps_its_link_and_its_mode():
    Path("real.xml").touch(0o600)
    Path("all.xml").symlink_to("real.xml")
    assert main(shlex.split(COMMANDS["gate"])) == 0
    assert (Path("real.xml").read_bytes()[:1], Path("real.xml").stat().st_mode & 0o777) == (b"<", 0o600)


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(storage, "MAX_BYTES", 2**20)


@pytest.mark.parametrize("name", ["init", "gate", "sign", "verify", "diff", "sla", "compare"])
@pytest.mark.parametrize("file", ["evidence.jsonl", "thresholds.yaml"])
def test_endless_zeros_are_refused_at_the_limit(name, file, small_limit, capsys):
    """The file is sparse, and so large that reading or hashing all of it would not end in time."""
    command = shlex.split(COMMANDS[name])
    os.truncate(Path(command[1], file), 2**40)
    assert main(command) == 2
    message = capsys.readouterr().err
    assert (file in message, "than the limit of" in message) == (True, True), message


@pytest.mark.parametrize("file", ["junit.xml", "summary.json", "bad_nodes.txt", "manifest.sha256"])
def test_so_are_the_folders_other_files(file, capsys):
    Path("signed", file).touch()
    os.truncate(Path("signed", file), 2**40)
    assert main(["verify", "signed"]) == 2
    assert f"{file}: the file is longer than the limit of 256 MiB" in capsys.readouterr().err
