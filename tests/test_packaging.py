"""The wheel works in an empty folder, under the same test ids as the checkout."""

import ast
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support.running import DEADLINE, ROOT


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    for name in ("pytest_fabric", "suites", "thresholds"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", folder, source)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_module_suite_and_profile(wheel):
    expected = {
        f"pytest_fabric/{path.relative_to(ROOT).as_posix().removeprefix('pytest_fabric/')}"
        for name in ("pytest_fabric", "suites", "thresholds")
        for path in (ROOT / name).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.slow
def test_an_installed_wheel_runs_under_the_checkouts_ids(wheel, project, tmp_path):
    # It borrows our dependencies. A folder named in a .pth file does not bring its editable installs along.
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    [packages] = (tmp_path / "env/lib").glob("*/site-packages")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(packages)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    project.write("conftest.py", f"import pytest_fabric\nassert pytest_fabric.__file__.startswith({str(packages)!r})")
    installed = project.fabric("--fabric-thresholds=cpu-smoke", "-k", "not small", python=python)
    assert (installed.status, set(installed.outcomes.values())) == (0, {"pass"}), installed.output

    project.path = ROOT
    listed = project.pytest("--fabric", "--fabric-thresholds=cpu-smoke", "--collect-only", "-q").output
    ids = [check["id"] for check in installed.summary["checks"]] + installed.summary["not_selected"]
    assert sorted(ids) == sorted(line for line in listed.splitlines() if "::" in line)


def test_the_source_and_its_regular_expressions_are_those_of_python_3_10():
    """Possessive quantifiers and atomic groups came with 3.11, and no linter knows."""
    newer = re.compile(r"[\w\])][*+?}]\+|\(\?>")
    for path in [*(ROOT / "pytest_fabric").rglob("*.py"), *(ROOT / "suites").glob("*.py")]:
        parts = ast.walk(ast.parse(path.read_text(), feature_version=(3, 10)))
        texts = [str(part.value) for part in parts if isinstance(part, ast.Constant)]
        assert list(filter(newer.search, texts)) == [], path


def test_the_node_package_needs_only_the_standard_library_torch_and_pynvml():
    imported = set()
    for path in (ROOT / "pytest_fabric/node").rglob("*.py"):
        for statement in ast.walk(ast.parse(path.read_text())):
            if isinstance(statement, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom) and not statement.level:
                imported.add(statement.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"torch", "pynvml"}
