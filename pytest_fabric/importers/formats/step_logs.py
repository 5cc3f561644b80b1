"""Step times in the log of a Megatron or NeMo training job."""

import re
from dataclasses import dataclass, field

from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.checks.probes import COMMAND
from pytest_fabric.checks.scopes import Scope
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import (
    Content,
    FileEvidence,
    LoggedTrial,
    Unreadable,
)
from pytest_fabric.importers.text import (
    add_note,
    quoted,
)
from pytest_fabric.node.step_log import FORMATS, read_step

_MARKS = {"megatron": "elapsed time per iteration (ms): ", "nemo": "train_step_timing in s: "}
_FAILURE = (
    r"Traceback \(most recent call last\)|ChildFailedError|Watchdog caught collective operation timeout"
    r"|\*\*\* (?:JOB|STEP) .{0,200}CANCELLED|Segmentation fault|exits with return code = -?[1-9]\d*"
    r"|srun: error: \S+ tasks? [\d,-]+: (?:Exited with exit code \d+|Killed|Aborted)"
)
_FOUND_NAN = "found NaN in local"

_PATTERNS = {name: re.compile(pattern) for name, pattern in FORMATS.items()}
_HAS_FAILED = re.compile(_FAILURE).search
# Megatron leaves a loss that is not a number out of the line, and counts it.
_BAD_LOSS = re.compile(r"loss: +[-+]?(?i:nan|inf)\b|number of nan iterations: +[1-9]\d*")
_LAST_PLANNED_STEP = re.compile(r"iteration\s+(\d+)/\s*\1 \|")


@dataclass
class StepLog(Content):
    """The steps of one start of a job. A restart begins another."""

    format: str
    steps: list[tuple[int, float]] = field(default_factory=list)
    """Each step's number and seconds, in the order printed."""
    problem: str | None = None
    """Why the job did not finish."""
    wrong_data: str | None = None

    def add_to(self, file: FileEvidence) -> None:
        file.add_run(self.format, self.line, self.problem, variables={})
        file.jobs.append(self._trial)
        file.nodes.update(file.node_names.from_option(file.path))

    def _trial(self, nodes: tuple[str, ...]) -> LoggedTrial:
        scope: Scope = "node" if len(nodes) == 1 else "cluster"
        measurement = Measurement(probe=COMMAND.name, scope=scope, under=QUIET, timing="each", format=self.format)
        if self.problem and not self.wrong_data:
            return LoggedTrial(measurement, nodes, 1, self.line, problem=f"the job did not finish: {self.problem}")
        flows, steps = {WHOLE_GROUP: [seconds for _, seconds in self.steps]}, [step for step, _ in self.steps]
        caveat = "the log does not show which nodes the job ran on"
        return LoggedTrial(measurement, nodes, 1, self.line, flows, fault=self.wrong_data, caveat=caveat, steps=steps)


class StepLogReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._logs: list[StepLog] = []
        self._has_done_every_step = False
        self._failed_at = 0

    def feed(self, number: int, line: str, is_whole: bool = True) -> None:
        for name, mark in _MARKS.items():
            if mark in line:
                self._step(name, number, line, is_whole)
                return
        if not self._logs:
            return
        log = self._logs[-1]
        if _FOUND_NAN in line:
            log.wrong_data = log.wrong_data or f"line {number}: the job found NaN in its loss or gradients"
        # Only the match is quoted: a launcher's line may hold the job's whole command.
        if not log.problem and (match := _HAS_FAILED(line)):
            if self._has_done_every_step and match[0].startswith("exits"):
                add_note(self._notes, number, f"after its last planned step the job {match[0]}")
            else:
                log.problem, self._failed_at = f"after step {log.steps[-1][0]}: {quoted(match[0])}", number

    def has_found_job(self) -> bool:
        return bool(self._logs)

    def feed_failure_of_other_rank(self, number: int, line: str) -> None:
        self.feed(number, line)

    def finish(self) -> list[Content]:
        return list(self._logs)

    def _step(self, name: str, number: int, line: str, is_whole: bool) -> None:
        after = line.partition(_MARKS[name])[2]
        if not is_whole and not (after.rstrip().endswith("|") if name == "megatron" else " " in after):
            if self._logs:
                self._logs[-1].problem = f"the log is cut off after step {self._logs[-1].steps[-1][0]}"
            return
        try:
            found = read_step(_PATTERNS[name], line) if re.match(r"[\w.+-]+(?:\s|$)", after) else None
        except ValueError:
            found = None
        if found is None or found[0] is None:
            if after.startswith("{"):  # This is the job's print statement, shown in a traceback.
                return
            raise Unreadable(f"a damaged step of {name}: expected its number, and a time above zero", number)
        step = (found[0], found[1])
        log = self._logs[-1] if self._logs else None
        if log is None or log.format != name or (step[0] <= log.steps[-1][0] and step != log.steps[-1]):
            self._logs.append(log := StepLog(number, name))
        if step not in log.steps[-1:]:  # A job with two log handlers prints each line twice.
            if log.problem:
                add_note(self._notes, self._failed_at, f"the job continued despite an error {log.problem}")
            log.steps.append(step)
            log.problem = None
        if not log.wrong_data and (match := _BAD_LOSS.search(line)):
            log.wrong_data = f"at step {step[0]}: {quoted(match[0])}"
        self._has_done_every_step = bool(_LAST_PLANNED_STEP.search(line))


FORMAT = Format(
    "a Megatron or NeMo job",
    text=TextOutput(StepLogReader, marks=tuple(_MARKS.values()), failure=f"{_FAILURE}|{_FOUND_NAN}"),
)
