import hashlib
import textwrap
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.cli import main
from pytest_fabric.cluster.controller import Controller
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import THRESHOLDS, Recorder


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    def command(*arguments):
        status = main(list(map(str, arguments)))
        return SimpleNamespace(status=status, output="".join(capsys.readouterr()))

    return command


@pytest.fixture
def record():
    def record(name, model, thresholds):
        """A run's folder, from the real controller on a simulated cluster."""
        folder, text = Path(name), textwrap.dedent(thresholds).encode()
        folder.mkdir()
        (folder / THRESHOLDS).write_bytes(text)
        limits = load_thresholds(folder / THRESHOLDS)
        about = {"version": "0", "thresholds": "-", "thresholds_sha256": hashlib.sha256(text).hexdigest()}
        run = records.RunStart(device="cuda", nodes=model.nodes, env=limits.env, **about)
        checks = expand_checks(limits, model.nodes)
        with closing(Recorder(folder, run)) as recorder:
            controller = Controller(model, limits, checks, recorder)
            for check in checks:
                controller.gather(check)
            recorder.add(records.End())
        return folder

    return record
