import json
import shutil

import pytest

from tests.support.cuda.pretend_nodes import one_gpu
from tests.support.gpu_records import FILE, HEADING, NOTHING_YET, what_has_run
from tests.support.running import NODE, ROOT

TESTS = """
    import pytest, torch, uuid
    from tests.support.cuda.node import Node
    from tests.support.cuda.stand_in import installed

    stand_in = installed(Node([f"GPU-{uuid.UUID(int=1)}"]))
    stand_in.__enter__()
    torch.cuda.is_available = lambda: HAS_GPU

    @pytest.fixture
    def broken():
        raise OSError("hunter2")

    @pytest.mark.gpu
    def test_good(): pass
    @pytest.mark.gpu
    def test_bad(): assert not "hunter2"
    @pytest.mark.gpu
    def test_broken(broken): pass
    @pytest.mark.gpu
    def test_two(): pytest.skip("needs two GPUs")
    def test_other(): pass
"""


def test_the_readme_says_what_the_committed_records_show():
    section = (ROOT / "README.md").read_text().partition("## What has run on real hardware\n\n")[2]
    wanted = what_has_run(ROOT / "docs" / "gpu-records")
    assert section.partition("\n\n")[0] == wanted, f"Open that section of the README with:\n{wanted}"


def run_tests(project, *, has_gpu):
    shutil.copy(ROOT / "conftest.py", project.path)
    project.write("pytest.ini", "[pytest]\nmarkers = gpu\n")
    project.write("test_it.py", TESTS.replace("HAS_GPU", str(has_gpu)))
    # The file is named, or pytest would search the made-up sysfs, whose links form loops.
    return project.pytest("test_it.py", env=one_gpu(project) | {"PYTHONPATH": ROOT})


@pytest.mark.slow
def test_a_run_leaves_a_record_of_its_gpu_tests_which_gives_the_readmes_row(project):
    run = run_tests(project, has_gpu=True)
    assert str(project.path / FILE) in run.output
    text = (project.path / FILE).read_text()
    record = json.loads(text)
    outcomes = {name.partition("::test_")[2]: test["outcome"] for name, test in record["tests"].items()}
    assert outcomes == {"good": "passed", "bad": "failed", "broken": "failed", "two": "skipped"}
    assert [private for private in ("hunter2", "GPU-", str(project.path), f'"{NODE}"') if private in text] == []
    card = f"[1 x NVIDIA H100 80GB HBM3](docs/project/{FILE})"
    row = f"| {card} | 580.105.08 | {record['torch']} | 0.0.0 | {record['date']} | 1 | 2 | 1 |"
    assert what_has_run(project.path).splitlines() == [*HEADING, row]


@pytest.mark.slow
def test_without_a_gpu_there_is_no_record(project):
    assert "4 skipped" in run_tests(project, has_gpu=False).output
    assert what_has_run(project.path) == NOTHING_YET
