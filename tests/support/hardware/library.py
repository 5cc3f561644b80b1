"""Compiles nvml.c and verbs.c, once per process for each set of calls left out."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

_SOURCES = {"libnvidia-ml.so.1": "nvml.c", "libibverbs.so.1": "verbs.c"}


@functools.cache
def library_folder(absent_symbols: frozenset[str]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="stand-in-nvml-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # Under another name a symbol is really absent, as in an older driver.
    renames = [f"-D{symbol}=absent_{symbol}" for symbol in absent_symbols]
    for library, source in _SOURCES.items():
        command = ["cc", "-shared", "-fPIC", *renames, "-o", folder / library, Path(__file__).with_name(source)]
        subprocess.run(command, check=True, timeout=120)
    return folder
