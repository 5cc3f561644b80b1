"""Makes NCCL log its connections to a file that this process can read. NCCL reads these settings once, at first use."""

import os
import re
import socket
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO


class NcclLogFile:
    def __init__(self) -> None:
        settings = _configured() | os.environ
        if settings.get("NCCL_DEBUG", "").upper() != "TRACE":
            os.environ["NCCL_DEBUG"] = "INFO"
        if "NCCL_DEBUG_SUBSYS" in settings:
            os.environ["NCCL_DEBUG_SUBSYS"] = _with_init(settings["NCCL_DEBUG_SUBSYS"])
        self._file, path = _users_file(settings.get("NCCL_DEBUG_FILE")) or _nameless_file()
        weakref.finalize(self, self._file.close)
        os.environ["NCCL_DEBUG_FILE"] = path.replace("%", "%%")

    def read(self) -> str:
        """What is new since the last call. NCCL writes each line out at once."""
        return self._file.read().decode(errors="replace")


def _configured() -> dict[str, str]:
    """What NCCL takes from its files where the environment is silent. The first mention counts."""
    settings: dict[str, str] = {}
    for name in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):  # noqa: PTH111
        with suppress(OSError):
            for key, value in re.findall(r"^(\w+)=(.*)", Path(name).read_text(errors="replace"), re.MULTILINE):
                settings.setdefault(key, value)
    return settings


def _with_init(subsystems: str) -> str:
    names = [name for name in subsystems.removeprefix("^").upper().split(",") if name]
    if not subsystems.startswith("^"):
        return subsystems if {"INIT", "ALL"}.intersection(names) else ",".join([*names, "INIT"])
    if "ALL" in names:
        return "INIT"
    left_out = [name for name in names if name != "INIT"]
    return f"^{','.join(left_out)}" if left_out else "ALL"


def _users_file(pattern: str | None) -> tuple[IO[bytes], str] | None:
    """None where it could not be read back: a terminal, a pipe, a folder that is missing."""
    if not pattern or pattern.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return None
    # Ranks that shared a file would write over each other's lines.
    own = pattern + "".join(f".{field}" for field in ("%h", "%p") if field not in re.findall("%.", pattern))
    path = Path(_expanded(own)).absolute()
    with suppress(OSError):
        named = Path(_expanded(pattern))
        if named.is_file() or not named.exists():
            return path.open("w+b", buffering=0), str(path)
    return None


def _expanded(pattern: str) -> str:
    fields = {"%%": "%", "%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid())}
    return re.sub("%.", lambda field: fields.get(field[0], field[0]), pattern)


def _nameless_file() -> tuple[IO[bytes], str]:
    """It is in no folder, so it goes with the process, however that ends."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - open for the worker's life
    return file, f"/proc/self/fd/{file.fileno()}"
