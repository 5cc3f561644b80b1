"""Options and ini keys, resolved into what this run will judge."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_fabric.cluster.detection import detect_profile
from pytest_fabric.cluster.launchers import local_node_name
from pytest_fabric.errors import InputError
from pytest_fabric.evidence import storage
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.spec.checks import Check, expand_checks
from pytest_fabric.spec.loader import load_thresholds, locate
from pytest_fabric.spec.profiles import SMOKE, shipped_profiles
from pytest_fabric.spec.schema import Thresholds

_DEFAULT_FILES = ("fabric.yaml", "fabric.yml")
_NO_PROFILE = "the implicit checks"


class Given(NamedTuple):
    text: str
    folder: Path
    """What a relative path starts from: the current folder for an option, the ini file's for a key."""

    @property
    def path(self) -> Path:
        return self.folder / os.path.expanduser(self.text)  # noqa: PTH111 - pathlib's raises on an unknown user


@dataclass(frozen=True)
class Chosen:
    thresholds: Thresholds
    label: str
    resolved: bytes
    """The content of the run's thresholds.yaml."""
    smoke: bool = False
    reason: str | None = None
    """Why the hardware led to these."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.resolved).hexdigest()

    @property
    def is_unidentified(self) -> bool:
        return self.label == _NO_PROFILE


@dataclass(frozen=True)
class Settings:
    chosen: Chosen
    nodes: list[str]
    checks: list[Check]
    out: Path | None
    default_parent: Path
    replay_folder: Path | None
    recorded: Evidence | None


def read_settings(config: pytest.Config) -> Settings:
    _refuse_conflicts(config)
    here = config.invocation_params.dir
    named, out, replay = (_given(config, name) for name in ("thresholds", "out", "evidence"))
    if out and not config.getoption("collectonly"):
        storage.refuse_used_folder(out.path)
    recorded = storage.read_evidence(replay.path) if replay else None
    if replay and recorded and not named:
        chosen = _own_thresholds(replay.path, recorded)
    else:
        local = next((Given(name, here) for name in _DEFAULT_FILES if os.path.lexists(here / name)), None)
        given = named or local
        chosen = _load(locate(*given), given.text) if given else _by_hardware()
    nodes = recorded.run.nodes if recorded else [local_node_name()]
    checks = expand_checks(chosen.thresholds, nodes)
    return Settings(
        chosen,
        nodes,
        checks,
        out.path if out else None,
        here / "fabric-results",
        replay and replay.path,
        recorded,
    )


def _given(config: pytest.Config, name: str) -> Given | None:
    option = config.getoption(f"fabric_{name}")
    if option == "":
        raise InputError(f"--fabric-{name} is empty. Was it meant to come from a variable that is not set?")
    if option:
        return Given(option, config.invocation_params.dir)
    key = config.getini(f"fabric_{name}")
    return Given(key, config.inipath.parent if config.inipath else config.invocation_params.dir) if key else None


def _refuse_conflicts(config: pytest.Config) -> None:
    if config.getoption("dist", "no") != "no" and config.getoption("tx", None):
        raise InputError(
            "--fabric cannot run with xdist workers, which would compete for the devices they measure. Add -n0."
        )
    if config.getoption("benchmark_compare_fail", None):
        raise InputError(
            "--benchmark-compare-fail would fail the run behind the back of the verdict and the JUnit report. "
            "Put the limit in the threshold file."
        )


def _load(path: Path, label: str, reason: str | None = None) -> Chosen:
    thresholds = load_thresholds(path)
    return Chosen(thresholds, label, thresholds.to_yaml().encode(), _is_smoke(thresholds), reason)


def _is_smoke(thresholds: Thresholds) -> bool:
    return thresholds.name == SMOKE and thresholds == load_thresholds(shipped_profiles()[SMOKE])


def _by_hardware() -> Chosen:
    profile, reason = detect_profile()
    if profile:
        return _load(shipped_profiles()[profile], profile, reason)
    thresholds = Thresholds.model_validate({"device": "cuda"})
    return Chosen(thresholds, _NO_PROFILE, thresholds.to_yaml().encode(), reason=reason)


def _own_thresholds(folder: Path, recorded: Evidence) -> Chosen:
    path, run = folder / storage.THRESHOLDS, recorded.run
    if not path.is_file():
        raise InputError(f"{folder} has no {storage.THRESHOLDS}. Name some with --fabric-thresholds=FILE.")
    thresholds = load_thresholds(path, may_lack_checks=run.thresholds == _NO_PROFILE)
    resolved = path.read_bytes()
    if hashlib.sha256(resolved).hexdigest() == run.thresholds_sha256:
        # The run says whether it was a smoke test, because the shipped profile may have changed since.
        return Chosen(thresholds, run.thresholds, resolved, run.smoke)
    return _load(path, f"{path} (not those that the run was measured with)")
