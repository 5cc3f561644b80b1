"""A Python such as a user's training container has."""

import re
import sysconfig
import venv
from pathlib import Path

_LEFT_OUT = re.compile(r".*(pytest|fabric|pynvml|nvidia_ml_py|__pycache__|\.pth$)")


def make_bare_python(folder):
    """It has torch, but can import neither this package nor pynvml."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not _LEFT_OUT.match(entry.name):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"
