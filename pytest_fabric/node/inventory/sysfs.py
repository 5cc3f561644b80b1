"""Reading sysfs, where any file may be absent or refuse to be read."""

import os
from pathlib import Path

from ..settings import SYSFS_VARIABLE


def root() -> Path:
    return Path(os.environ.get(SYSFS_VARIABLE) or "/sys")


def read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def number(path: Path) -> int | None:
    """A counter that the device does not keep reads `N/A (no PMA)`."""
    text = read(path) or ""
    return int(text) if text.isascii() and text.isdigit() else None


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def link_name(link: Path, *, strict: bool = True) -> str | None:
    """Return the last part of the path that a symbolic link leads to."""
    try:
        return link.resolve(strict=strict).name
    except OSError:
        return None
