"""Compiles nvml.c, once per process for each set of calls left out."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

_SOURCE = Path(__file__).with_name("nvml.c")


@functools.cache
def library_folder(absent_symbols: frozenset[str]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="stand-in-nvml-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # Under another name a symbol is really absent, as in an older driver.
    renames = [f"-D{symbol}=absent_{symbol}" for symbol in absent_symbols]
    command = ["cc", "-shared", "-fPIC", *renames, "-o", folder / "libnvidia-ml.so.1", _SOURCE]
    subprocess.run(command, check=True, timeout=120)
    return folder
