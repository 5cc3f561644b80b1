import os

import pytest

from tests.running import CAPTURES, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def captures():
    if not CAPTURES.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the captures of real tools are not at {CAPTURES}")
    return CAPTURES
