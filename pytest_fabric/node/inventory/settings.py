"""The settings that can change a measurement. Only listed variables are recorded, so secrets stay out."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from .sysfs import ROOT_VARIABLE, read

_RECORDED = re.compile(
    r"(NCCL|TORCH_NCCL|FI|GLOO)_\w+|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)"
    rf"|PYTORCH_(CUDA_)?ALLOC_CONF|OMP_NUM_THREADS|{ROOT_VARIABLE}"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY$")


def recorded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value.encode(errors="replace").decode()
        for name, value in sorted(environment.items())
        if _RECORDED.fullmatch(name) and not _SECRET.search(name)
    }


def nccl_conf() -> dict[str, str]:
    """The settings in NCCL's own files, by file."""
    names = ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))  # noqa: PTH111
    files = {}
    for name in names:
        lines = (read(Path(name)) or "").splitlines()
        if settings := recorded_variables(dict(line.strip().split("=", 1) for line in lines if "=" in line)):
            files[name] = " ".join(f"{key}={value}" for key, value in settings.items())
    return files
