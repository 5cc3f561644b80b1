"""The `process` marker cannot be forgotten."""

import os
import subprocess

import pytest

from tests.support.running import Project


@pytest.mark.parametrize(
    "start",
    [
        lambda folder: subprocess.run(["touch", folder / "started"], timeout=30),
        lambda folder: os.system(f"touch '{folder}/started'"),
        lambda folder: Project(folder).fabric("--junitxml=started", "--collect-only", thresholds="extends: cpu-smoke"),
    ],
    ids=["subprocess", "system", "fork server"],
)
def test_a_test_without_the_marker_cannot_start_a_process(start, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"needs @pytest\.mark\.process"):
        start(tmp_path)
    assert not (tmp_path / "started").exists()
