"""The values of options and ini keys, checked."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_fabric.cluster.launchers import SiteOptions
from pytest_fabric.errors import InputError
from pytest_fabric.spec.units import DURATION


class Given(NamedTuple):
    text: str
    folder: Path
    """What a relative path starts from: the current folder for an option, the ini file's for a key."""

    @property
    def path(self) -> Path:
        return self.folder / os.path.expanduser(self.text)  # noqa: PTH111 - pathlib's raises on an unknown user


def given(config: pytest.Config, name: str) -> Given | None:
    key = f"fabric_{name.replace('-', '_')}"
    option = config.getoption(key)
    if option == "":
        raise InputError(f"--fabric-{name} is empty. Was it meant to come from a variable that is not set?")
    if option:
        return Given(option, config.invocation_params.dir)
    value = config.getini(key)
    return Given(value, config.inipath.parent if config.inipath else config.invocation_params.dir) if value else None


def _text(config: pytest.Config, name: str) -> str | None:
    value = given(config, name)
    return value.text if value else None


def site_options(config: pytest.Config) -> SiteOptions:
    hosts, timeout = given(config, "hosts"), _text(config, "connect-timeout")
    try:
        seconds = DURATION.parse(timeout).value if timeout else None
    except ValueError as error:
        raise InputError(f"--fabric-connect-timeout: {error}") from None
    return SiteOptions(
        hosts=hosts.text if hosts else None,
        hosts_folder=hosts.folder if hosts else Path(),
        exec_template=_text(config, "exec"),
        python=_text(config, "python"),
        srun_args=_text(config, "srun-args"),
        connect_timeout=seconds,
    )


def interfaces(config: pytest.Config) -> list[str]:
    text = _text(config, "interface")
    names = [name.strip() for name in text.split(",")] if text else []
    if not all(re.fullmatch(r"[^\s/=^]{1,15}", name) for name in names) or len(set(names)) < len(names):
        raise InputError(f"--fabric-interface={text} must list different interfaces by name, like eth0,eth1.")
    return names


def refuse_conflicts(config: pytest.Config) -> None:
    if config.getoption("dist", "no") != "no" and config.getoption("tx", None):
        raise InputError(
            "--fabric cannot run with xdist workers, which would compete for the devices they measure. Add -n0."
        )
    if config.getoption("benchmark_compare_fail", None):
        raise InputError(
            "--benchmark-compare-fail would fail the run behind the back of the verdict and the JUnit report. "
            "Put the limit in the threshold file."
        )
