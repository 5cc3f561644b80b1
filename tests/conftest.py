import os
from pathlib import Path

import pytest

from tests.support.running import Project


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests of one folder on one worker under `--dist=loadgroup`, because they share their runs."""
    for item in items:
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(item.path.stem if folder == "tests" else folder))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def captures(pytestconfig):
    """The folder of output captured on real clusters, which is not part of this repository."""
    if not (name := os.environ.get("PYTEST_FABRIC_CAPTURES")):
        pytest.skip("PYTEST_FABRIC_CAPTURES does not name a folder of output captured on real clusters")
    folder = Path(pytestconfig.invocation_params.dir, name).resolve()
    if not folder.is_dir():
        pytest.fail(f"PYTEST_FABRIC_CAPTURES names {folder}, which is not a folder")
    return folder
