"""Makes NCCL log to a file that the worker and its agent can read. NCCL reads these settings once, at first use."""

import os
import re
import socket
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..scratch import scratch_file

AGENTS_FILE = "PYTEST_FABRIC_NCCL_LOG_FD"
"""In a worker, this variable holds the descriptor of a file for the log that the agent keeps open too."""

_WARNING = re.compile(rb"NCCL WARN ([^\r\n]*)")
_SEARCHED_BYTES = 4 << 20
_MOST_WARNINGS = 3
_LONGEST_WARNING = 400


class NcclLogFile:
    def __init__(self) -> None:
        settings = _configured() | os.environ
        if settings.get("NCCL_DEBUG", "").upper() != "TRACE":
            os.environ["NCCL_DEBUG"] = "INFO"
        if "NCCL_DEBUG_SUBSYS" in settings:
            os.environ["NCCL_DEBUG_SUBSYS"] = _with_init(settings["NCCL_DEBUG_SUBSYS"])
        self._file, path = _users_file() or _nameless_file()
        weakref.finalize(self, self._file.close)
        os.environ["NCCL_DEBUG_FILE"] = path.replace("%", "%%")

    def read(self) -> str:
        """What is new since the last call. NCCL writes each line out at once."""
        return self._file.read().decode(errors="replace")


def last_warnings(pid: int, agents_file: int) -> list[str]:
    """The last distinct WARN lines of the worker with that process id, oldest first. The agent calls this."""
    end = _end_of(agents_file)
    if not end and (path := _users_path(pid)):
        with suppress(OSError), path.open("rb") as file:
            end = _end_of(file.fileno())
    lines = (line.decode(errors="replace").strip()[:_LONGEST_WARNING] for line in reversed(_WARNING.findall(end)))
    return list(dict.fromkeys(lines))[:_MOST_WARNINGS][::-1]


def _end_of(fd: int) -> bytes:
    return os.pread(fd, _SEARCHED_BYTES, max(0, os.fstat(fd).st_size - _SEARCHED_BYTES))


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


def _users_file() -> tuple[IO[bytes], str] | None:
    with suppress(OSError):
        if path := _users_path(os.getpid()):
            return path.open("w+b", buffering=0), str(path)
    return None


def _users_path(pid: int) -> Path | None:
    """Where the user wants that process's log. None if nowhere, or if it could not be read back, as from a pipe."""
    pattern = (_configured() | os.environ).get("NCCL_DEBUG_FILE")
    if not pattern or pattern.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return None
    # Ranks that shared a file would write over each other's lines.
    own = pattern + "".join(f".{field}" for field in ("%h", "%p") if field not in re.findall("%.", pattern))
    with suppress(OSError):
        named = Path(_expanded(pattern, pid))
        if named.is_file() or not named.exists():
            return Path(_expanded(own, pid)).absolute()
    return None


def _expanded(pattern: str, pid: int) -> str:
    fields = {"%%": "%", "%h": socket.gethostname().partition(".")[0], "%p": str(pid)}
    return re.sub("%.", lambda field: fields.get(field[0], field[0]), pattern)


def _nameless_file() -> tuple[IO[bytes], str]:
    inherited = os.environ.get(AGENTS_FILE)
    file = os.fdopen(os.dup(int(inherited)), "rb", buffering=0) if inherited else scratch_file()
    return file, f"/proc/self/fd/{file.fileno()}"
