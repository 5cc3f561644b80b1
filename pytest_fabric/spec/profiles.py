"""The shipped profiles, and which hardware each is chosen for."""

import re
from collections.abc import Iterable
from pathlib import Path

from pytest_fabric.shipped import PROFILES

SMOKE = "cpu-smoke"

# By model alone: a node that has lost a GPU or a link must not be taken for a smaller system.
_GPU_NAMES = {"hgx-h100": r"\bH100\b.*\b(HBM3|SXM5?)\b"}


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PROFILES.glob("*.yaml"))}


def profile_for(gpu_names: Iterable[str]) -> str | None:
    for name in gpu_names:
        for profile, pattern in _GPU_NAMES.items():
            if re.search(pattern, name):
                return profile
    return None
