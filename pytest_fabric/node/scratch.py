"""Files that have no name, and so go with the processes that hold them, however those end."""

import os
import tempfile
from typing import IO


def scratch_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError:  # A read-only container, or a full disk.
        return os.fdopen(os.memfd_create("scratch"), "w+b", buffering=0)
