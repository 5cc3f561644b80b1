"""A worker that runs one rank of a user's program, and reads its output. It opens no device itself."""

import os
import re
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable

from .network import family_of
from .protocol import Message, look_up
from .step_log import FORMATS, plain, read_step

# The watcher holds our end of a pipe. However this worker dies, the pipe closes and the program's group is killed.
_WATCHED = 'exec 3<&0 </dev/null; ( (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & ); exec "$@" 3<&-'
_LAST_LINES = 8
_LONGEST_LINE = 20_000
_MOST_OUTPUT = 64 << 20


class ProgramWorker:
    _process: subprocess.Popen[bytes]
    _reader: threading.Thread

    def __init__(self) -> None:
        self._steps: deque[tuple[int | None, float]] = deque()
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._problem: str | None = None
        self._keeps_output = False
        self._output: deque[bytes] = deque()
        self._kept = 0

    def handle(self, call: Message) -> object:
        methods: dict[str, Callable[..., object]] = {
            "ready": os.getpid,
            "free_port": _free_port,
            "launch": self._launch,
            "poll": self._poll,
        }
        return look_up(methods, call["method"], "method")(**call["arguments"])

    def _launch(
        self,
        command: list[str],
        env: dict[str, str],
        pattern: str | None,
        format: str | None,
        keeps_output: bool = False,
    ) -> None:
        self._keeps_output = keeps_output
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *command],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        pattern = FORMATS[format] if format else pattern
        self._reader = threading.Thread(target=self._read, args=[re.compile(pattern) if pattern else None], daemon=True)
        self._reader.start()

    def _read(self, pattern: re.Pattern[str] | None) -> None:
        assert self._process.stdout
        unfinished = b""
        while True:
            chunk = os.read(self._process.stdout.fileno(), 1 << 16)
            if self._keeps_output:
                self._keep(chunk)
            # Progress bars end their lines with a carriage return.
            *lines, unfinished = re.split(rb"[\r\n]", unfinished[-_LONGEST_LINE:] + (chunk or b"\n"))
            for line in filter(None, (plain(line.decode(errors="replace")).rstrip() for line in lines)):
                self._last_lines.append(line[:300])
                try:
                    if pattern and (step := read_step(pattern, line)):
                        self._steps.append(step)
                except ValueError as error:
                    self._problem = self._problem or str(error)
            if not chunk:
                return

    def _keep(self, chunk: bytes) -> None:
        self._kept += len(chunk)
        if self._kept > _MOST_OUTPUT:
            self._problem = f"the tool printed more than the limit of {_MOST_OUTPUT >> 20} MiB"
        else:
            self._output.append(chunk)

    def _poll(self, seconds: float) -> Message:
        """Wait that long, and then return the steps and the output since the last poll."""
        time.sleep(seconds)
        status = self._process.poll()
        if status is not None:
            self._reader.join(1)
        steps = [self._steps.popleft() for _ in range(len(self._steps))]
        output = b"".join(self._output.popleft() for _ in range(len(self._output))).decode(errors="replace")
        state = {"status": status, "problem": self._problem, "last_lines": list(self._last_lines)}
        return {"steps": steps, "output": output, **state}


def _free_port(address: str) -> int:
    with socket.create_server((address, 0), family=family_of(address)) as listener:
        return int(listener.getsockname()[1])
