"""Step times in a log of Megatron or NeMo."""

import re

from pytest_fabric.importers.model import Content, StepLog, Unreadable
from pytest_fabric.importers.text import Reader, note, quoted
from pytest_fabric.node.step_log import FORMATS, read_step

MARKS = {"megatron": "elapsed time per iteration (ms): ", "nemo": "train_step_timing in s: "}
FAILURE = (
    r"Traceback \(most recent call last\)|ChildFailedError|Watchdog caught collective operation timeout"
    r"|\*\*\* (?:JOB|STEP) .{0,200}CANCELLED|Segmentation fault|exits with return code = -?[1-9]\d*"
    r"|srun: error: \S+ tasks? [\d,-]+: (?:Exited with exit code \d+|Killed|Aborted)"
)

_PATTERNS = {name: re.compile(pattern) for name, pattern in FORMATS.items()}
_HAS_FAILED = re.compile(FAILURE).search
# Megatron leaves a loss that is not a number out of the line, and counts it.
_BAD_LOSS = re.compile(r"loss: +[-+]?(?i:nan|inf)\b|number of nan iterations: +[1-9]\d*")
_PLANNED = re.compile(r"iteration\s+(\d+)/\s*\1 \|")


class StepLogReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self.logs: list[StepLog] = []
        self._has_done_every_step = False
        self._failed_at = 0

    def feed(self, number: int, line: str, is_whole: bool = True) -> None:
        for name, mark in MARKS.items():
            if mark in line:
                self._step(name, number, line, is_whole)
                return
        if not self.logs:
            return
        log = self.logs[-1]
        if "found NaN in local" in line:
            log.wrong_data = log.wrong_data or f"line {number}: the job found NaN in its loss or gradients"
        # Only the match is quoted: a launcher's line may hold the job's whole command.
        if not log.problem and (match := _HAS_FAILED(line)):
            if self._has_done_every_step and match[0].startswith("exits"):
                note(self._notes, number, f"after its last planned step the job {match[0]}")
            else:
                log.problem, self._failed_at = f"after step {log.steps[-1][0]}: {quoted(match[0])}", number

    def finish(self) -> list[Content]:
        return list(self.logs)

    def _step(self, name: str, number: int, line: str, is_whole: bool) -> None:
        after = line.partition(MARKS[name])[2]
        if not is_whole and not (after.rstrip().endswith("|") if name == "megatron" else " " in after):
            if self.logs:
                self.logs[-1].problem = f"the log is cut off after step {self.logs[-1].steps[-1][0]}"
            return
        try:
            found = read_step(_PATTERNS[name], line) if re.match(r"[\w.+-]+(?:\s|$)", after) else None
        except ValueError:
            found = None
        if found is None or found[0] is None:
            if after.startswith("{"):  # The statement that prints it, in a traceback.
                return
            raise Unreadable(f"a damaged step of {name}: expected its number, and a time above zero", number)
        step = (found[0], found[1])
        log = self.logs[-1] if self.logs else None
        if log is None or log.format != name or (step[0] <= log.steps[-1][0] and step != log.steps[-1]):
            self.logs.append(log := StepLog(number, name))
        if step not in log.steps[-1:]:  # Two log handlers print each line twice.
            if log.problem:
                note(self._notes, self._failed_at, f"the steps went on {log.problem}")
            log.steps.append(step)
            log.problem = None
        if not log.wrong_data and (match := _BAD_LOSS.search(line)):
            log.wrong_data = f"at step {step[0]}: {quoted(match[0])}"
        self._has_done_every_step = bool(_PLANNED.search(line))
