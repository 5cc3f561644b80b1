"""Temporary files without a name. They disappear with the processes that hold them, even after a SIGKILL."""

import os
import tempfile
from typing import IO


def scratch_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError:  # The container is read-only, or the disk is full.
        return os.fdopen(os.memfd_create("scratch"), "w+b", buffering=0)
