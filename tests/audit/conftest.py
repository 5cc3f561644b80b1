import shutil
import subprocess
from itertools import count

import pytest

from pytest_fabric.cli import main
from tests.audit.runs import AGREED, healthy, record_run, slow


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Returns a function that runs a command beside an `agreed.yaml`, and returns its exit status and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / "agreed.yaml").write_text(AGREED)

    def command(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return status, printed.err + printed.out

    return command


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    parent = tmp_path_factory.mktemp("runs")
    return {name: record_run(parent / name, AGREED, model()) for name, model in {"good": healthy, "bad": slow}.items()}


@pytest.fixture
def copy_of(originals, tmp_path):
    numbers = count(1)
    return lambda name: shutil.copytree(originals[name], tmp_path / f"{name}{next(numbers)}")


@pytest.fixture
def good(copy_of):
    return copy_of("good")


@pytest.fixture
def bad(copy_of):
    return copy_of("bad")


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """A folder with a key for each party, and `signers`, which names the customer and the provider."""
    folder = tmp_path_factory.mktemp("keys")
    for name, kind in {"customer": "ed25519", "provider": "ecdsa", "stranger": "ed25519"}.items():
        subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", folder / name], check=True, timeout=30)
    lines = [f"{name} {(folder / f'{name}.pub').read_text()}" for name in ("customer", "provider")]
    (folder / "signers").write_text("# The parties\n\n" + "".join(lines))
    return folder


@pytest.fixture(scope="session")
def import_of_ten_nodes(captures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs") / "imported"
    assert main(["import", str(captures / "pair-scan-10-nodes-healthy"), f"--out={folder}", "--op=sendrecv"]) == 0
    return folder


@pytest.fixture
def imported(import_of_ten_nodes, tmp_path):
    """Real logs of ten nodes, and thresholds that they meet in `logs.yaml`."""
    shutil.copytree(import_of_ten_nodes, tmp_path / "imported")
    limit = "{op: sendrecv, size: 16 GiB, scope: pairs, floor: {busbw: 38 GB/s}}"
    (tmp_path / "logs.yaml").write_text(f"nodes: 10\ncollectives: {{scan: {limit}}}\n")
    return tmp_path / "imported"
