"""Reads step times from a training job's output."""

import re

_NUMBER = r"[0-9.eE+-]+|nan|inf"
FORMATS = {
    "megatron": rf"iteration\s+(?P<step>\d+)/\s*\d+ \|.*?elapsed time per iteration \(ms\): (?P<ms>{_NUMBER})",
    # NeMo's `iteration` starts again with each epoch.
    "nemo": rf"global_step: (?P<step>\d+) \|.*?train_step_timing in s: (?P<s>{_NUMBER})",
}

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def plain(line: str) -> str:
    return _COLOUR.sub("", line)


def read_step(pattern: re.Pattern[str], line: str) -> tuple[int | None, float] | None:
    """Return the step's number, if the pattern has one, and its seconds. Raise ValueError if they are not numbers."""
    if not (match := pattern.search(line)):
        return None
    groups = match.groupdict()
    try:
        seconds = float(groups["ms"]) / 1000 if "ms" in groups else float(groups["s"])
        step = int(groups["step"]) if "step" in groups else None
    except (TypeError, ValueError):
        raise ValueError(f"the pattern matched, but not on numbers, in: {line[:200]}") from None
    if not 0 < seconds < float("inf"):
        raise ValueError(f"a step time that is not a positive number, in: {line[:200]}")
    return step, seconds
