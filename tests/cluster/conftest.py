import os
import textwrap

import pytest

from tests.support.agents import plain_environment


class Programs:
    """Shell scripts that stand first on PATH."""

    def __init__(self, folder):
        self.folder = folder

    def add(self, name, script="exit 1"):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{textwrap.dedent(script)}\n")
        path.chmod(0o755)
        return str(path)

    def environment(self, **extra):
        return plain_environment(PATH=f"{self.folder}:{os.environ['PATH']}", **extra)


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)
