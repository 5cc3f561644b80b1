"""The values of options and ini keys, checked."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_fabric.checks.rehearsal import FEWEST_NODES, MOST_NODES
from pytest_fabric.checks.units import DURATION
from pytest_fabric.cluster.launchers import SiteOptions
from pytest_fabric.errors import InputError

_NOT_IN_A_REHEARSAL = {
    "hosts": "a rehearsal's nodes are pretend ones, on this machine",
    "exec": "a rehearsal's nodes are pretend ones, on this machine",
    "srun-args": "a rehearsal uses this machine alone, also inside a Slurm allocation",
    "interface": "a rehearsal's traffic stays on loopback",
    "switches": "there is no switch between pretend nodes",
    "evidence": "a replay measures nothing, and the evidence says whether its run was a rehearsal",
}


class OptionValue(NamedTuple):
    text: str
    folder: Path
    """What a relative path starts from: the current folder for an option, the ini file's for a key."""

    @property
    def path(self) -> Path:
        return self.folder / os.path.expanduser(self.text)  # noqa: PTH111 - pathlib's raises on an unknown user


def _key(name: str) -> str:
    return f"fabric_{name.replace('-', '_')}"


def given(config: pytest.Config, name: str) -> OptionValue | None:
    key = _key(name)
    option = config.getoption(key)
    if isinstance(option, list):
        if len(values := list(dict.fromkeys(option))) > 1:
            raise InputError(f"--fabric-{name} is given more than once, as {' and '.join(values)}. Keep one.")
        option = values[0]
    if option == "":
        raise InputError(f"--fabric-{name} is empty. Was it meant to come from a variable that is not set?")
    if option:
        return OptionValue(option, config.invocation_params.dir)
    if name in _NOT_IN_A_REHEARSAL and config.getoption(_key("rehearse")):
        return None  # The ini file describes the real cluster.
    value = config.getini(key)
    return (
        OptionValue(value, config.inipath.parent if config.inipath else config.invocation_params.dir) if value else None
    )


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
        pretend_nodes=_pretend_nodes(config),
    )


def _pretend_nodes(config: pytest.Config) -> int | None:
    if (text := _text(config, "rehearse")) is None:
        return None
    if text not in map(str, range(FEWEST_NODES, MOST_NODES + 1)):
        raise InputError(
            f"--fabric-rehearse={text} must be a number of pretend nodes from {FEWEST_NODES} to {MOST_NODES}, "
            "which all share this machine. 3 is enough for any file, whatever its `nodes`."
        )
    return int(text)


def interfaces(config: pytest.Config) -> list[str]:
    text = _text(config, "interface")
    names = [name.strip() for name in text.split(",")] if text else []
    if not all(re.fullmatch(r"[^\s/=^]{1,15}", name) for name in names) or len(set(names)) < len(names):
        raise InputError(f"--fabric-interface={text} must list different interfaces by name, like eth0,eth1.")
    return names


def refuse_conflicts(config: pytest.Config) -> None:
    for name, reason in _NOT_IN_A_REHEARSAL.items():
        if given(config, "rehearse") and given(config, name):
            raise InputError(
                f"--fabric-rehearse cannot go with --fabric-{name}: {reason}. Remove one of them, "
                "from the command line or from pytest's ini file."
            )
    if config.getoption("dist", "no") != "no" and config.getoption("tx", None):
        raise InputError(
            "--fabric cannot run with xdist workers, which would compete for the devices they measure. Add -n0."
        )
    if config.getoption("benchmark_compare_fail", None):
        raise InputError(
            "--benchmark-compare-fail would fail the run behind the back of the verdict and the JUnit report. "
            "Put the limit in the threshold file."
        )
