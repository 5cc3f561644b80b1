import os

import pytest

from tests.support.running import CAPTURES, Project


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For `--dist=loadgroup`: the tests of one folder share their runs."""
    for item in items:
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(item.path.stem if folder == "tests" else folder))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def captures():
    if not CAPTURES.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the captures of real tools are not at {CAPTURES}")
    return CAPTURES
