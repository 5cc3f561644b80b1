"""Reads from a training job's output whether its loss stopped being finite, and whether it died or was cancelled."""

import re
from typing import Literal, NamedTuple

# Every alternative in these patterns begins with a plain character, which makes the search several times faster.
_UP_TO_THE_VALUE = (
    r"['\"\]]{0,2}(?: is| became|\s{0,24}(?:[:=|]|[-=]>))?\s{0,24}"
    r"(?:(?:(?:tf\.)?[Tt]ensor|[Aa]rray|np\.float\d\d)\()?\[{0,3}['\"]?[-+]?"
)
# Under a longer name, such as `loss_scale` or `loss_clip`, infinity may be a setting, so only NaN counts there.
_NOT_FINITE = (
    rf"(?:(?:es|_step|_epoch|/train| value)?{_UP_TO_THE_VALUE}(?i:nan|inf|infinity)"
    rf"|(?:[\d_/][\w/]{{0,30}}| ?\(\w{{1,12}}\)){_UP_TO_THE_VALUE}(?<![\w/])(?i:nan))\b"
)
_BAD_LOSS = (
    rf"loss{_NOT_FINITE}|L(?:oss|OSS){_NOT_FINITE}"
    # Megatron leaves such a loss out of the line and counts it.
    r"|number[ _]of[ _]nan[ _]iterations[:=] *[1-9]\d*|found (?:NaN|Inf) in local|Loss or gradient norm is not finite"
    # Hugging Face's Trainer logs such a loss as zero. A gradient norm of NaN alone is normal with fp16.
    r"|'loss': '?0(?:\.0)?'?, 'grad_norm': '?nan"
)
_ERROR = (
    r"Traceback \(most recent call last\)|CUDA (?:out of memory|error\b)|HIP out of memory|NCCL error\b"
    r"|nccl[A-Z]\w{1,20}Error\b|RESOURCE_EXHAUSTED"
)
_EXIT = (
    r"ChildFailedError|failed \(exitcode: -?\d+\)|exits with return code = -?[1-9]\d*"
    r"|srun: error: \S+ tasks? [\d,-]+: [A-Z][\w ]{0,40}|exited on signal \d+|exited with non-zero status"
    r"|returned a non-zero exit code|BAD TERMINATION OF ONE|rank \d+ (?:died from signal|exited with code) [1-9]\d*"
    r"|K(?<!.K)illed$|: +\d+ (?:Killed|Aborted|Terminated)\b|terminate called (?:after|without)|\(core dumped\)"
    r"|command terminated with exit code [1-9]\d*|TERM_(?:MEMLIMIT|UNKNOWN)"
)
_FAULT = (
    r"Watchdog caught collective operation timeout|watchdog (?:got stuck|thread terminated)|Segmentation fault"
    r"|Bus error|Fatal Python error|oom[-_]kill event|OOMKilled|: Out Of Memory|Out of memory: Kill"
    r"|DUE TO NODE FAILURE|Node failure on|uncorrectable (?:ECC|NVLink) error"
)
_CANCEL = r"\*\*\* (?:JOB|STEP) .{0,200}CANCELLED[^*]{0,80}|K(?<!except K)eyboardInterrupt$"
SIGNS = "|".join([_BAD_LOSS, _ERROR, _EXIT, _FAULT, _CANCEL])
"""A pattern for every line that `JobHealth` acts on."""

EndingKind = Literal["error", "exit", "fault", "cancel"]
"""An error that the job may have caught; a process that ended; a crash or hang; or a stop from outside."""

_FIND_SIGN = re.compile(SIGNS).search
_FIND_BAD_LOSSES = re.compile(_BAD_LOSS).finditer
# Many scripts start with `best_val_loss = inf`.
_NAMES_A_BOUND = re.compile(r"(?i)(?<![a-z])(?:best|lowest|min|max)[_ /-](?:[a-z]+[_ /-])?$").search
_ENDINGS: dict[EndingKind, re.Pattern[str]] = {
    "fault": re.compile(_FAULT),
    "cancel": re.compile(_CANCEL),
    "exit": re.compile(_EXIT),
    "error": re.compile(_ERROR),
}


class Ending(NamedTuple):
    kind: EndingKind
    words: str
    """Only the words that show it, because a launcher's line may hold the job's whole command."""
    line: int


class JobHealth:
    def __init__(self) -> None:
        self.bad_loss: str | None = None
        """The words that show a loss that is not finite."""
        self.ending: Ending | None = None
        self._follows_ignored_exception = False

    def read(self, number: int, line: str) -> None:
        # Python prints this before the traceback of a failed `__del__` or exit handler.
        is_ignored, self._follows_ignored_exception = self._follows_ignored_exception, "Exception ignored " in line
        if not _FIND_SIGN(line):
            return
        # Lightning 1 shows `loss=nan` on its bar until the first step is over.
        if not self.bad_loss and "| 0/" not in line:
            found = (each for each in _FIND_BAD_LOSSES(line) if not _NAMES_A_BOUND(line[: each.start()][-40:]))
            self.bad_loss = next((each[0] for each in found), None)
        for kind, pattern in _ENDINGS.items():
            if not is_ignored and (match := pattern.search(line)):
                self._add(Ending(kind, match[0].strip(), number))
                return

    def note_progress(self, *, is_restart: bool = False) -> None:
        """Forgets an error that the job survived. Other endings stay, since the last steps may be logged after them.

        A job that goes back to a checkpoint after an error did not survive it.
        """
        if self.ending and self.ending.kind == "error":
            self.ending = self.ending._replace(kind="exit") if is_restart else None

    def _add(self, new: Ending) -> None:
        old = self.ending
        # Slurm also cancels a job that ran out of memory, and may say why only afterwards.
        if old is None or (new.kind == "fault" and old.kind != "fault"):
            self.ending = new
        elif old.kind != "error":
            return  # Tracebacks and exit codes follow any ending, even a cancellation.
        elif new.words.endswith("KeyboardInterrupt"):
            self.ending = new  # The error was the traceback of Ctrl-C.
        else:
            self.ending = Ending("error" if new.kind == "error" else "exit", old.words, new.line)
