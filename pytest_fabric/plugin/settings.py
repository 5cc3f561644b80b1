"""Options and ini keys, resolved into what this run will judge."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from pytest_fabric.cluster.detection import detect_profile
from pytest_fabric.cluster.launchers import find_site
from pytest_fabric.cluster.stopping import StopRequest
from pytest_fabric.cluster.switches import read_switches
from pytest_fabric.cluster.target import Target
from pytest_fabric.errors import InputError
from pytest_fabric.evidence import storage
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.records import NodeFault
from pytest_fabric.plugin import options
from pytest_fabric.plugin.options import Given
from pytest_fabric.spec.checks import Check
from pytest_fabric.spec.expansion import expand_checks
from pytest_fabric.spec.loader import load_thresholds, locate
from pytest_fabric.spec.profiles import SMOKE, shipped_profiles
from pytest_fabric.spec.schema import Thresholds

_DEFAULT_FILES = ("fabric.yaml", "fabric.yml")
_NO_PROFILE = "the implicit checks"


@dataclass(frozen=True)
class Chosen:
    thresholds: Thresholds
    label: str
    resolved: bytes
    """The content of the run's thresholds.yaml."""
    smoke: bool = False
    is_automatic: bool = False
    reason: str | None = None
    """Why the hardware led to these."""
    faults: Sequence[NodeFault] = ()
    """Where no profile could be chosen, what is wrong with each node."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.resolved).hexdigest()


@dataclass(frozen=True)
class Recorded:
    folder: Path
    evidence: Evidence


@dataclass(frozen=True)
class Settings:
    chosen: Chosen
    checks: list[Check]
    out: Path | None
    default_parent: Path
    source: Target | Recorded


def read_settings(config: pytest.Config, stop: StopRequest) -> Settings:
    options.refuse_conflicts(config)
    here = config.invocation_params.dir
    named, out, replay = (options.given(config, name) for name in ("thresholds", "out", "evidence"))
    source: Target | Recorded
    if replay:
        source = Recorded(replay.path, storage.read_evidence(replay.path))
        nodes = source.evidence.run.nodes
    else:
        source = _target(config, stop)
        config.add_cleanup(source.close)
        nodes = source.site.nodes
        named = named or next((Given(name, here) for name in _DEFAULT_FILES if os.path.lexists(here / name)), None)
    if out and not config.getoption("collectonly"):
        storage.refuse_used_folder(out.path)
    if named:
        chosen = _load(locate(*named), named.text)
    else:
        chosen = _own_thresholds(source) if isinstance(source, Recorded) else _by_hardware(source)
    checks = expand_checks(chosen.thresholds, nodes, automatic=chosen.is_automatic)
    return Settings(chosen, checks, out.path if out else None, here / "fabric-results", source)


def _target(config: pytest.Config, stop: StopRequest) -> Target:
    site = find_site(options.site_options(config), os.environ)
    switches = options.given(config, "switches")
    switch_map = read_switches(switches.path, site.nodes) if switches else None
    return Target(site, options.interfaces(config), switch_map, stop)


def _load(path: Path, label: str) -> Chosen:
    thresholds = load_thresholds(path)
    return Chosen(thresholds, label, thresholds.to_yaml().encode(), _is_smoke(thresholds))


def _is_smoke(thresholds: Thresholds) -> bool:
    return thresholds.name == SMOKE and thresholds == load_thresholds(shipped_profiles()[SMOKE])


def _by_hardware(target: Target) -> Chosen:
    # The run goes on with the same agents, which is sound because no shipped profile has an `env`.
    profile, reason, faults = detect_profile(target.agents({}), target.site.nodes)
    if profile:
        return replace(_load(shipped_profiles()[profile], profile), is_automatic=True, reason=reason)
    thresholds = Thresholds.model_validate({"device": "cuda"})
    return Chosen(thresholds, _NO_PROFILE, thresholds.to_yaml().encode(), reason=reason, faults=faults)


def _own_thresholds(recorded: Recorded) -> Chosen:
    folder = recorded.folder
    path, run = folder / storage.THRESHOLDS, recorded.evidence.run
    if not path.is_file():
        raise InputError(f"{folder} has no {storage.THRESHOLDS}. Name some with --fabric-thresholds=FILE.")
    thresholds = load_thresholds(path, may_lack_checks=run.thresholds == _NO_PROFILE)
    resolved = path.read_bytes()
    if hashlib.sha256(resolved).hexdigest() == run.thresholds_sha256:
        # The run says whether it was a smoke test, because the shipped profile may have changed since.
        return Chosen(thresholds, run.thresholds, resolved, run.smoke, run.automatic)
    return _load(path, f"{path} (not those that the run was measured with)")
