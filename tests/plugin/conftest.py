import os
import sys
from pathlib import Path

import pytest

from tests.support.running import Finished, Project

# The plugin that is left out collects all the garbage of this large process at each exit.
_IN_PROCESS = ["-p", "pytest_fabric.plugin", "-p", "no:unraisableexception", "--assert=plain", "--capture=sys"]

# One limit of each kind that no machine can meet, beside one that any can.
MIXED = """
    device: cpu
    env: {NCCL_DEBUG: WARN}
    bandwidth:
      easy: {between: peers, size: 64 KiB, floor: 1 kB/s, clause: "A.1 <&>"}
      impossible: {between: peers, size: 64 KiB, floor: 100 TB/s, clause: A.2}
      wished: {between: host, size: 64 KiB, floor: 100 TB/s, required: false}
    collectives:
      latency: {op: broadcast, size: 8 B, ceiling: {p50: 60 s, p95: 1 ns, mean: 60 s}, min_duration: 0 s}
      rate: {op: broadcast, size: 8 B, floor: {busbw: 0.01 B/s, algbw: 1 TB/s}}
    step_time:
      tiny:
        workload: ddp-v1
        model: {layers: 1, hidden: 8, heads: 1, sequence: 4, batch: 1, vocabulary: 16}
        budget: {p50: 1 us, max: 60 s}
        min_samples: 20
        min_duration: 0 s
"""


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """One live run in a strict project, shared by the tests that only read it."""
    project = Project(tmp_path_factory.mktemp("mixed"))
    project.write("pytest.ini", "[pytest]\naddopts = --strict-markers --strict-config\nfilterwarnings = error\n")
    secrets = {"NCCL_ALGO": "Ring", "NCCL_API_TOKEN": "hunter2", "AWS_SECRET_ACCESS_KEY": "hunter2"}
    return project.fabric("--junitxml=own.xml", "--benchmark-json=bench.json", thresholds=MIXED, env=secrets)


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """`pytest --fabric` in an empty folder."""
    project = Project(tmp_path_factory.mktemp("smoke"))
    run = project.pytest("--fabric", "--fabric-thresholds=cpu-smoke")
    [run.folder] = (project.path / "fabric-results").iterdir()
    return run


@pytest.fixture
def in_process(project, monkeypatch, capsys):
    """Runs pytest in the project without a process of its own, for runs that measure nothing."""
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setitem(sys.modules, "conftest", None)
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "")

    def run(*arguments):
        sys.modules.pop("conftest", None)
        earlier = set(project.path.glob("fabric-results/*"))
        status = pytest.main([*_IN_PROCESS, *map(str, arguments)])
        for name, module in list(sys.modules.items()):
            if Path(getattr(module, "__dict__", {}).get("__file__") or "/").is_relative_to(project.path):
                del sys.modules[name]
        [folder] = set(project.path.glob("fabric-results/*")) - earlier or [project.path]
        return Finished(status, "".join(capsys.readouterr()), folder)

    return run
