"""The shipped profiles, and which hardware each is chosen for."""

import re
from collections.abc import Iterable
from pathlib import Path

from pytest_fabric.errors import InputError
from pytest_fabric.shipped import PROFILES

SMOKE = "cpu-smoke"
AUTOMATIC, AUTOMATIC_SMOKE = "automatic", "automatic-smoke"
"""The `name` of limits that a run chose for itself. It travels with their file, so a replay can accept no more."""
OUTLIERS = "outliers_"
"""How the names of the entries begin that such a run adds to look for outliers."""
REVISION = 2
"""The revision of the shipped profiles as a set. It rises with each release that changes one of them."""

# Only the model selects a profile, so that a node that has lost a GPU or a link is not taken for a smaller system.
_SELECTED_FOR = {
    "hgx-a100": r"\bA100-SXM4-(40|80)GB\b",
    "hgx-h100": r"\bH100\b(?!.*\b(NVL|PCIe)\b).*\b(HBM3|SXM5?)\b",
    "hgx-h200": r"\bH200\b(?!.*\b(NVL|PCIe)\b)",
    "hgx-b200": r"\bB200\b",
    "hgx-b300": r"\bB300\b",
    "gb200-nvl72": r"\bGB200\b",
    "gb300-nvl72": r"\bGB300\b",
}
# These models do not say how many GPUs a node should have, or how they are wired.
_SUGGESTED_FOR = {
    "dgx1-v100": r"\bV100-SXM2\b",
    "gh200": r"\bGH200\b",
    "pcie-gen5": r"\bH[12]00\b.*\b(NVL|PCIe)\b|\bRTX 5090\b",
    "pcie-gen4": r"\bA100\b.*\bPCIe\b|\b(A30|A40|L40S?|RTX A6000|RTX 6000 Ada|RTX [34]090)\b",
}
_HOW_TO_SET_LIMITS = (
    "Write your limits in fabric.yaml, which `pytest-fabric init` starts for you, "
    "or name a file with --fabric-thresholds=FILE."
)


def shipped_profiles(revision: int = REVISION) -> dict[str, Path]:
    require_known_revision(revision)
    folder = PROFILES if revision == REVISION else PROFILES / f"revision-{revision}"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def require_known_revision(revision: int) -> None:
    if revision > REVISION:
        raise InputError(
            f"the run was made with revision {revision} of the shipped profiles, and this version knows "
            f"1 to {REVISION}. Upgrade pytest-fabric."
        )


def model_of(gpu_name: str) -> str:
    """Returns a GPU's name without the brand, which differs between driver versions."""
    model = re.sub(r"^(NVIDIA |HGX |Tesla )+", "", " ".join(gpu_name.split()))
    return re.sub(r"^A100[- ]SXM4?[- ]", "A100-SXM4-", model)  # Some drivers leave out the 4.


def profile_for(gpu_names: Iterable[str]) -> str | None:
    """Returns the profile for these GPUs, or None if they are of several models or their model has no profile."""
    models = set(map(model_of, gpu_names))
    return _first_match(_SELECTED_FOR, models.pop()) if len(models) == 1 else None


def suggestion_for(gpu_name: str) -> str | None:
    """Returns a profile that may fit the GPU, although its model alone cannot select it."""
    return _first_match(_SUGGESTED_FOR, gpu_name)


def require_one_model(gpu_names: Iterable[str]) -> str:
    """Returns the name of these GPUs. Raises InputError if they are of several models."""
    names = list({model_of(name): name for name in gpu_names}.values())
    if len(names) != 1:
        raise InputError(f"no shipped profile is for a mix of GPUs ({', '.join(names)}). {_HOW_TO_SET_LIMITS}")
    return names[0]


def require_profile(gpu_names: Iterable[str]) -> str:
    """Returns the profile for these GPUs. Raises InputError with advice if there is none."""
    name = require_one_model(gpu_names)
    if profile := profile_for([name]):
        return profile
    nearest = suggestion_for(name)
    hint = (
        f"`{nearest}` may fit, but the model does not say how many GPUs a node should have."
        if nearest
        else "`pytest-fabric profiles` lists those there are."
    )
    raise InputError(f"no shipped profile is for {name} by default. {hint} {_HOW_TO_SET_LIMITS}")


def _first_match(patterns: dict[str, str], name: str) -> str | None:
    return next((profile for profile, pattern in patterns.items() if re.search(pattern, name, re.IGNORECASE)), None)
