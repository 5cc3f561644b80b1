import textwrap

import pytest

from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.errors import InputError


@pytest.fixture
def load(tmp_path):
    def load(content, name="limits.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return load_thresholds(path)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(content):
        with pytest.raises(InputError) as caught:
            load(content)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
