import os

import pytest

from tests.lab.machine import why_no_lab


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A hook, so that it comes before the fixtures of every scope."""
    if reason := why_no_lab():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
