"""A run's folder, judged again from its evidence. Its summary.json is never read."""

import hashlib
from dataclasses import replace
from pathlib import Path

from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.checks.profiles import AUTOMATIC, AUTOMATIC_SMOKE, REVISION, SMOKE, require_profile, shipped_profiles
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.storage import THRESHOLDS, read_evidence, read_file
from pytest_fabric.judge.judged_run import NO_PROFILE, JudgedRun, SelectedThresholds, judge_evidence
from pytest_fabric.run.automatic.selection import for_logs

_FAULTS_NEED_NO_LIMIT = "the logs show a fault, which rejects without any limit"


def judge_folder(folder: Path, thresholds: Path | None = None) -> JudgedRun:
    """Judges the run against that threshold file, or by default against the thresholds in its folder."""
    evidence = read_evidence(folder)
    chosen = choose_file(thresholds, str(thresholds)) if thresholds else own_thresholds(folder, evidence)
    return judge_evidence(folder, evidence, chosen)


def choose_file(path: Path, label: str, revision: int = REVISION) -> SelectedThresholds:
    """Loads a threshold file. The profiles that it extends are taken from that revision."""
    thresholds = load_thresholds(path, revision=revision)
    smoke = shipped_profiles(revision)[SMOKE]
    is_smoke = thresholds.name == SMOKE and thresholds == load_thresholds(smoke, revision=revision)
    is_smoke = is_smoke or thresholds.name == AUTOMATIC_SMOKE
    is_automatic = thresholds.name in (AUTOMATIC, AUTOMATIC_SMOKE)
    reason = f"with revision {revision} of the shipped profiles, as the run had" if revision < REVISION else None
    return SelectedThresholds(thresholds, label, thresholds.to_yaml().encode(), is_smoke, is_automatic, reason)


def choose_profile(profile: str, reason: str) -> SelectedThresholds:
    return replace(choose_file(shipped_profiles()[profile], profile), is_automatic=True, reason=reason)


def keeps_its_thresholds(folder: Path, evidence: Evidence) -> bool | None:
    """Whether its thresholds.yaml is the one that the run was measured with. None if it has none."""
    path = folder / THRESHOLDS
    if not path.is_file():
        return None
    return hashlib.sha256(read_file(path)).hexdigest() == evidence.run.thresholds_sha256


def own_thresholds(folder: Path, evidence: Evidence) -> SelectedThresholds:
    path, run = folder / THRESHOLDS, evidence.run
    if not path.is_file():
        names = [gpu.name for inventory in evidence.inventories.values() for gpu in inventory.gpus if gpu.name]
        # Imports of revision 1 were judged by the model's profile alone.
        if run.source == "import" and run.profile_revision > 1 and (chosen := for_logs(evidence)):
            return chosen
        if evidence.hardware_faults:
            no_limits = Thresholds.model_validate({"device": run.device})
            return SelectedThresholds(no_limits, NO_PROFILE, no_limits.to_yaml().encode(), reason=_FAULTS_NEED_NO_LIMIT)
        if run.source == "import" and names:
            return choose_profile(require_profile(names), f"chosen for {names[0]}")
        why = f"{folder} has no {THRESHOLDS}"
        if run.source == "import":
            why = f"the logs in {folder} do not name every GPU's model, so no thresholds can be chosen"
        raise InputError(f"{why}. Name some with --fabric-thresholds=FILE.")
    thresholds = load_thresholds(path, may_lack_checks=run.thresholds == NO_PROFILE, for_stored_run=True)
    resolved = read_file(path)
    if hashlib.sha256(resolved).hexdigest() == run.thresholds_sha256:
        # The run says whether it was a smoke test, because the shipped profile may have changed since.
        return SelectedThresholds(thresholds, run.thresholds or str(path), resolved, run.smoke, run.automatic)
    remark = " (not those that the run was measured with)" if run.source == "live" else ""
    return choose_file(path, f"{path}{remark}")
