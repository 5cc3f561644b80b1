"""The settings that can change a measurement. Only listed variables are recorded, so secrets stay out."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

SYSFS_VARIABLE = "PYTEST_FABRIC_SYSFS"

_RECORDED = re.compile(
    r"(NCCL|TORCH_NCCL|FI|GLOO)_\w+|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)"
    rf"|PYTORCH_(CUDA_)?ALLOC_CONF|OMP_NUM_THREADS|{SYSFS_VARIABLE}"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY$")


def recorded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value.encode(errors="replace").decode()
        for name, value in sorted(environment.items())
        if _RECORDED.fullmatch(name) and not _SECRET.search(name)
    }


def nccl_conf_files() -> dict[str, dict[str, str]]:
    """Return the settings in each of NCCL's config files that can be read. The user's file comes first, and wins."""
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")  # noqa: PTH111
    files: dict[str, dict[str, str]] = {}
    for name in (users_file, "/etc/nccl.conf"):
        with suppress(OSError):
            settings = re.findall(r"^(\w+)=(.*)", Path(name).read_text(errors="replace"), re.MULTILINE)
            files[name] = dict(reversed(settings))  # NCCL keeps the first value that a file gives to a name.
    return files
