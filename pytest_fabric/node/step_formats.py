"""The output of known training frameworks, which a threshold file names with `format`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from .step_log import PatternReader, StepLine, StepReader

_VALUE = r"[^\s|/]+"
# Megatron-DeepSpeed's forks print seconds, or `key=value`. AMD's Primus adds a running mean after a slash.
_MEGATRON = (
    r"iteration[ =]\s*(?P<step>\d+)/\s*(?P<total>\d+) \|.{0,500}?elapsed[ _]time[ _]per[ _]iteration"
    rf"(?:(?: \(ms\): |_ms=) *(?P<ms>{_VALUE})| \(s\): +(?P<s>{_VALUE}))"
)
# NeMo's `iteration` starts again with each epoch.
_NEMO = rf"global_step: (?P<step>\d+) \|.{{0,2000}}?train_step_timing in s: (?P<s>{_VALUE})"
_MAXTEXT = r"completed step: (?P<step>\d+), seconds: (?P<s>[^\s,]+(?:,\d+)*)"
_TORCHTITAN = r"(?<!validate )\bstep: +(?P<step>\d+) +loss: .{1,80}memory: "
# Only the pipeline engine prints a time. The throughput timer has its own count, which a resumed job starts again.
_DEEPSPEED_ENGINE = (
    r"\bstep(?:=|s: )(?P<step>\d+)(?:, skipped=\d+, lr=| loss: .{0,500}?iter time \(s\): (?P<s>\S+) samples/sec)"
)
_DEEPSPEED_TIMER = r"/global_step=(?P<step>\d+), RunningAvgSamplesPerSec="

_BAR_UNITS = ("it", "iter", "step", "steps", "batch")
_BAR_RATES = tuple(rate for unit in _BAR_UNITS for rate in (f"{unit}/s", f"s/{unit}"))
_BAR = re.compile(
    r"(?:\| *(?P<step>\d{1,12})/(?P<total>\d{1,12}|\?)|(?<![\d.])(?P<count>\d{1,12})it) "
    rf"\[(?P<elapsed>\d{{1,6}}(?::\d\d){{1,2}})(?:<[\d:?]+)?, *[\d.?]+ ?(?:{'|'.join(_BAR_RATES)})"
)
_NOT_TRAINING = re.compile(r"(?i)\W*(?:(?:down)?load|fetch|sav|writ|map|tokeniz|valid|val\b|eval|test|sanity|predict)")
_TRAINER_PLAN = re.compile(r"Total optimization steps = (\d[\d,]{0,15})")
_TRAINER_METRICS = re.compile(r"\{.*'(?:loss|train_runtime)': ")
_MOST_HELD_LINES = 1_000_000


class _Bar(NamedTuple):
    """One drawing of a tqdm progress bar."""

    description: str
    total: int | None
    line: StepLine


def _bar_in(line: str, time: float | None) -> _Bar | None:
    """Parses a bar. Without an arrival time its own elapsed time is used, and its smoothed rate never is."""
    if not (match := _BAR.search(line)):
        return None
    if time is None:
        time = sum(int(part) * 60**place for place, part in enumerate(reversed(match["elapsed"].split(":"))))
    number = int(match["step"] or match["count"])
    description = line[: match.start()].partition("|")[0].rstrip("0123456789%").strip(": ")
    total = int(match["total"]) if match["total"] not in (None, "?") else None
    return _Bar(description, total, StepLine(number, None, time, is_start=number == 0))


class _LightningReader(StepReader):
    """Reads the bar of the training epoch, and not those of validation or testing."""

    def read(self, line: str, time: float | None) -> list[StepLine]:
        bar = _bar_in(line, time)
        if not bar or not re.fullmatch(r"Epoch \d+", bar.description):
            return []
        self._count_progress(bar.line.number)
        return [bar.line]


class _TqdmReader(StepReader):
    """Reads a job's only bar, apart from those whose description says that they load, save or evaluate."""

    def __init__(self) -> None:
        super().__init__()
        self._first: _Bar | None = None

    def read(self, line: str, time: float | None) -> list[StepLine]:
        bar = _bar_in(line, time)
        if not bar or _NOT_TRAINING.match(bar.description):
            return []
        if not bar.line.is_start:
            self._first = self._first or bar
            self._count_progress(bar.line.number)
        if self._first is None or bar.total == self._first.total:
            return [bar.line]
        if bar.line.is_start:
            return []
        raise ValueError(
            f"the job shows progress bars of {self._first.total} and of {bar.total} steps. "
            "Use a `pattern` that matches only the one for training"
        )


class _TrainerReader(StepReader):
    """Reads the training bar of Hugging Face's Trainer.

    That bar has no description, and neither has the Trainer's evaluation bar or a script's own loop over its data. So
    bars are held back until the Trainer shows which is its own, by logging the number of steps or its metrics.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[int | None, list[StepLine]] = {}
        """By each bar's total. The bar that was drawn last comes last."""
        self._reached = 0

    def read(self, line: str, time: float | None) -> list[StepLine]:
        if plan := _TRAINER_PLAN.search(line):
            self.planned_steps, self._held, self._reached = int(plan[1].replace(",", "")), {}, 0
        bar = _bar_in(line, time)
        if not bar or bar.description:
            return self.finish() if _TRAINER_METRICS.search(line) else []
        self._count_progress(bar.line.number, bar.total)
        if self.planned_steps is not None:
            return self._advancing([bar.line]) if bar.total == self.planned_steps else []
        held = self._held[bar.total] = self._held.pop(bar.total, [])
        if bar.line.is_start and held and held[-1].number == bar.total:
            held.clear()
        if len(held) < _MOST_HELD_LINES:
            held.append(bar.line)
        return []

    def finish(self) -> list[StepLine]:
        if not self._held:
            return []
        self.planned_steps, lines = self._held.popitem()
        self._held = {}
        return self._advancing(lines)

    def _advancing(self, lines: list[StepLine]) -> list[StepLine]:
        """Drops a bar that is drawn again, or an evaluation bar that has the same total."""
        kept = []
        for line in lines:
            if line.number and line.number > self._reached:
                self._reached = line.number
                kept.append(line)
        return kept


@dataclass(frozen=True)
class StepFormat:
    reader: Callable[[], StepReader]
    marks: tuple[str, ...]
    """Each line that the reader needs has one of these strings."""
    prints_times: bool = False
    """Whether every step line has the step's time."""
    is_bar: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables that make a live job show every step. They change only its output, and the user's own values win."""


_EVERY_STEP = {"TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}

FORMATS = {
    "megatron": StepFormat(
        partial(PatternReader, _MEGATRON),
        ("elapsed time per iteration (ms): ", "elapsed time per iteration (s): ", "elapsed_time_per_iteration_ms="),
        prints_times=True,
    ),
    "nemo": StepFormat(partial(PatternReader, _NEMO), ("train_step_timing in s: ",), prints_times=True),
    "maxtext": StepFormat(partial(PatternReader, _MAXTEXT), ("completed step: ",), prints_times=True),
    "torchtitan": StepFormat(partial(PatternReader, _TORCHTITAN), ("GiB(",)),
    "deepspeed": StepFormat(
        partial(PatternReader, _DEEPSPEED_ENGINE, _DEEPSPEED_TIMER),
        (", skipped=", "iter time (s): ", "RunningAvgSamplesPerSec="),
    ),
    "huggingface": StepFormat(
        _TrainerReader,
        ("it/s", "s/it", "Total optimization steps = ", "'loss': ", "'train_runtime': "),
        is_bar=True,
        env={**_EVERY_STEP, "TRANSFORMERS_VERBOSITY": "info"},
    ),
    "lightning": StepFormat(_LightningReader, ("it/s", "s/it"), is_bar=True, env=_EVERY_STEP),
    "tqdm": StepFormat(_TqdmReader, _BAR_RATES, is_bar=True, env=_EVERY_STEP),
}
