"""Chooses and marks the tests, as docs/internals/testing.md describes. `pytest --fabric` loads this file too."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.running import Project

TESTS = Path(__file__).resolve().parent
KUBERNETES = TESTS / "kubernetes"

# A test that needs one of these fixtures, directly or through another, gets the marker.
SLOW_FIXTURES = {"far_worker", "on_ranks", "rehearsed"}
PROCESS_FIXTURES = {"browser", "keys", "live", "mixed", "programs", "project", "smoke", "survey", "wheel"}
PROCESS_FIXTURES |= SLOW_FIXTURES

_PROCESS_EVENTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
_unmarked_tests = []
"""Holds the running test while that has no `process` marker."""


def _refuse_a_process(event, arguments):
    if _unmarked_tests and event in _PROCESS_EVENTS:
        pytest.fail(f"{_unmarked_tests[-1].name} starts a process, so it needs @pytest.mark.process")


sys.addaudithook(_refuse_a_process)


@contextmanager
def _held_to_its_marker(item):
    if not item.get_closest_marker("process"):
        _unmarked_tests.append(item)
    try:
        yield
    finally:
        _unmarked_tests.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _held_to_its_marker(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _held_to_its_marker(item):
        return (yield)


def _needs_a_process(item):
    fixtures = set(item.fixturenames)
    if "in_process" in fixtures:
        fixtures.discard("project")  # It is only the folder of those runs.
    return fixtures & PROCESS_FIXTURES or any(map(item.get_closest_marker, ("gpu", "lab", "kubernetes")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Adds the markers that follow from a test's folder and fixtures, before pytest selects by them."""
    for item in items:
        if item.path.is_relative_to(TESTS / "lab"):
            item.add_marker("lab")
        if item.path.is_relative_to(KUBERNETES):
            item.add_marker("kubernetes")
        if _needs_a_process(item):
            item.add_marker("process")
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
        # The tests of one folder share their runs, so `--dist=loadgroup` keeps them on one worker.
        item.add_marker(pytest.mark.xdist_group(item.path.stem if item.path.parent == TESTS else item.path.parent.name))
    # This is not in `addopts`, because it would then hide tests that were asked for by their path.
    if not config.option.markexpr and [Path(argument).resolve() for argument in config.args] == [TESTS]:
        config.option.markexpr = "not lab and not slow"
    # These download Kubernetes and take minutes, so they run only when their marker or their folder is named.
    paths = (Path(argument.partition("::")[0]).resolve() for argument in config.args)
    if "kubernetes" not in config.option.markexpr and not any(path.is_relative_to(KUBERNETES) for path in paths):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("kubernetes")])
        items[:] = [item for item in items if not item.get_closest_marker("kubernetes")]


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
