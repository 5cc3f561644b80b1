"""A worker that runs one rank of a user's program and reads its output. It opens no device itself.

Each line is timed here, as it arrives, so that the network and the controller add nothing to a step's time.
"""

import math
import os
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from .job_health import JobHealth
from .network import family_of
from .protocol import Message, look_up
from .step_formats import FORMATS
from .step_log import PatternReader, StepLine, plain
from .supervisor import SupervisedProgram

_LAST_LINES = 8
_LONGEST_LINE = 20_000
_MOST_OUTPUT = 64 << 20
_DRAIN_SECONDS, _KILL_SECONDS = 1, 5


class ProgramOutput:
    """Splits one rank's output into lines, and reads them. One thread may call `add` while another calls `take`."""

    def __init__(self, pattern: str | None, format: str | None) -> None:
        self._reader = FORMATS[format].reader() if format else PatternReader(pattern) if pattern else None
        self._health = JobHealth()
        self._unfinished, self._unfinished_since = b"", 0.0
        self._line_count = 0
        self._has_epochs = not format or FORMATS[format].is_bar
        self._lowest_step, self._latest_step = math.inf, 0
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._steps: deque[StepLine] = deque()
        self.problem: str | None = None

    def add(self, chunk: bytes, now: float) -> None:
        """Reads what arrived at that time. An empty chunk ends the output."""
        # A line has the time of its first byte, because a progress bar ends only when the next one is drawn.
        arrival = self._unfinished_since if self._unfinished else now
        *lines, self._unfinished = re.split(rb"[\r\n]", self._unfinished[-_LONGEST_LINE:] + (chunk or b"\n"))
        for line in lines:
            if text := plain(line.decode(errors="replace")).rstrip():
                self._read_line(text, arrival)
            arrival = now
        self._unfinished_since = arrival
        if self._reader and not chunk:
            self._steps.extend(self._reader.finish())

    def _read_line(self, line: str, arrival: float) -> None:
        self._last_lines.append(line[:300])
        if not self._reader:
            return
        self._line_count += 1
        progress = self._reader.progress
        try:
            steps = self._reader.read(line, arrival)
        except ValueError as error:
            self.problem, steps = self.problem or str(error), []
        if self._reader.progress and not progress:
            self._health.ending = None  # As in a log, nothing before the first step says how the job ended.
        elif self._reader.progress > progress:
            self._health.note_progress(is_restart=any(map(self._is_restart, steps)))
        for step in steps:
            self._latest_step = step.number or 0
            self._lowest_step = min(self._lowest_step, self._latest_step)
        self._health.read(self._line_count, line)
        # The steps come last, so that `take` never returns a step without the bad loss on the same line.
        self._steps.extend(steps)

    def _is_restart(self, step: StepLine) -> bool:
        """Returns whether the step's number goes back, other than to the start of an epoch."""
        number = step.number or 0
        return number < self._latest_step and not (self._has_epochs and number <= max(1, self._lowest_step))

    def take(self) -> Message:
        """Returns the steps since the last call, and what the output has shown of the job so far."""
        return {
            "steps": [self._steps.popleft() for _ in range(len(self._steps))],
            "problem": self.problem,
            "bad_loss": self._health.bad_loss,
            "ending": self._health.ending,
            "last_lines": list(self._last_lines),
        }


class ProgramWorker:
    _program: SupervisedProgram
    _output: ProgramOutput
    _thread: threading.Thread

    def __init__(self) -> None:
        self._kept: deque[bytes] = deque()
        self._kept_size = 0

    def handle(self, call: Message) -> object:
        methods: dict[str, Callable[..., object]] = {
            "ready": os.getpid,
            "free_port": _free_port,
            "launch": self._launch,
            "poll": self._poll,
            "kill": self._kill,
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
        defaults = FORMATS[format].env if format else {}
        self._output = ProgramOutput(pattern, format)
        self._program = SupervisedProgram(command, {**defaults, **os.environ, "PYTHONUNBUFFERED": "1", **env})
        self._thread = threading.Thread(target=self._read_output, args=[keeps_output], daemon=True)
        self._thread.start()

    def _read_output(self, keeps_output: bool) -> None:
        while True:
            chunk = os.read(self._program.output, 1 << 16)
            self._output.add(chunk, time.monotonic())
            if keeps_output:
                self._keep(chunk)
            if not chunk:
                return

    def _keep(self, chunk: bytes) -> None:
        self._kept_size += len(chunk)
        if self._kept_size > _MOST_OUTPUT:
            self._output.problem = f"the tool printed more than the limit of {_MOST_OUTPUT >> 20} MiB"
        else:
            self._kept.append(chunk)

    def _poll(self, seconds: float) -> Message:
        """Waits that long, and returns the program's state with the steps and the output since the last poll."""
        time.sleep(seconds)
        status = self._program.status()
        if status is not None:
            # A process that the program left behind would keep the output open, and its last line unread.
            self._thread.join(_DRAIN_SECONDS)
            self._kill()
            self._thread.join(_DRAIN_SECONDS)
        kept = b"".join(self._kept.popleft() for _ in range(len(self._kept))).decode(errors="replace")
        return {**self._output.take(), "output": kept, "status": status}

    def _kill(self) -> None:
        self._program.kill(_KILL_SECONDS)


def _free_port(address: str) -> int:
    with socket.create_server((address, 0), family=family_of(address)) as listener:
        return int(listener.getsockname()[1])
