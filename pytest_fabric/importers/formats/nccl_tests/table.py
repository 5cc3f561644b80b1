"""Parses the rows of one nccl-tests table.

The heading says which columns the table has. nccl-tests prints a row in several writes, so with NCCL_DEBUG set a
message from NCCL can split a row over two lines. The parts are joined again.
"""

import math
import re

from pytest_fabric.importers.formats.nccl_tests.rows import CollectiveRow, Timing
from pytest_fabric.importers.formats.nccl_tests.run import CPU_TIME, CollectiveRun, TimingChecker
from pytest_fabric.importers.model import (
    Unreadable,
)
from pytest_fabric.importers.text import (
    IS_NUMBER,
    NUMBER,
    quoted,
)

HASH = r"\s*(?:\\?#+\s*)?"
"""People remove or escape the `#` that starts nccl-tests' comments, because Markdown makes headings of them."""
HEADING = rf"{HASH}(?:size\s+count|bytes\s+N)\s+type\s"
ROW_START = r"\s*\d+\s+\d+\s+(?:u?int\d*|b?float\d*|half|double|char|f(?:p)?8\w*)\s+\S+\s+\S+\s+\d"

_MESSAGE = re.compile(r":\d+:\d+ \[-?\d+\] (?:\S+ )?NCCL |NCCL version \d")
_BEFORE_HOST = re.compile(rf"N/A|-?{NUMBER}|")
_MESSAGE_TIME = re.compile(r"\[\d{4}-[^\]]{0,40}\] $")
_STARTS_ROW = re.compile(r"\s*\d+(?:\s+\d+(?:\s+[a-z]|\s*$)|\s*$)").match
_CELLS = {
    "time": f"({NUMBER})",
    "algbw": f"({NUMBER})",
    "busbw": f"({NUMBER})",
    "#wrong": f"({NUMBER}|N/A)",
    "error": f"({NUMBER}|N/A|-?nan|inf)",
    "timestamp": r"\S+\s+\S+",
}
_LABELS = {"redop": r"(?:\s+[a-z]\w*)?", "op": r"(?:\s+[a-z]\w*)?", "root": r"\s+-?\d+"}


class Table:
    def __init__(self, run: CollectiveRun, number: int, columns: list[str]) -> None:
        columns = ["#wrong" if name.lstrip("\\#") == "wrong" else name for name in columns]
        if "cputime" in columns:
            raise Unreadable(CPU_TIME, number)
        names = ["error" if name == "res" else name for name in columns[3:] if name not in _LABELS]
        known = [name for name in names if name in _CELLS and name != "timestamp"]
        half = known[:4]
        if half[:3] != ["time", "algbw", "busbw"] or half[3:] not in (["#wrong"], ["error"]) or known != half * 2:
            raise Unreadable(
                "expected the columns time, algbw, busbw and #wrong or error, for out of place and in place", number
            )
        if unknown := [name for name in columns[3 : columns.index("time")] if name not in _LABELS]:
            raise Unreadable(f"expected the column redop or root, not `{quoted(unknown[0])}`", number)
        labels = "".join(_LABELS.get(name, "") for name in columns[3:6])
        cells = "".join(r"\s+" + _CELLS.get(name, r"\S+") for name in names[:40])
        self._row = re.compile(rf"\s*(\d{{1,19}})\s+\d+\s+([a-z]\w*{labels}){cells}\s*").fullmatch
        self._start, self._names = re.compile(rf"\s*(\d{{1,19}})\s+\d+\s+[a-z]\w*{labels}").match, names
        self._counts_wrong = "#wrong" in known
        self._ends_with_check = names[-1] in ("#wrong", "error")
        self._run = run
        # The first release printed milliseconds.
        self._timings = TimingChecker(run, 1e-3 if columns[0] == "bytes" else 1e-6)
        self._hosts = {rank.host or "" for rank in run.ranks}
        self._partial_row: tuple[int, str] | None = None
        """The line number and text of an incomplete row. It is damage, unless its rest follows or the log ends."""
        self._was_interrupted = False

    def feed(self, number: int, line: str, is_whole: bool) -> bool:
        """Returns whether the line holds a row, or a part of one."""
        message = _MESSAGE.search(line) if "NCCL" in line else None
        if message:
            line = self._before_message(line[: message.start()], has_host=message[0].startswith(":"))
            self._was_interrupted = True
        if not _looks_like_figures(line):
            return False
        if self._partial_row:
            if not self._was_interrupted or self._row(line):
                if is_whole or self._row(line):
                    self.refuse_partial_row()
                return True
            number, line = self._partial_row[0], self._partial_row[1] + line
        match = self._row(line)
        if match and (is_whole or not self._ends_with_check or line.endswith((" ", "N/A", " 0"))):
            self._partial_row, self._was_interrupted = None, False
            size, figures = int(match[1]), match.groups()[2:]
            first, second = (self._timing(number, size, figures[at : at + 4]) for at in (0, 4))
            self._run.rows.append(CollectiveRow(number, size, first, second, " ".join(match[2].split())))
        else:
            self._partial_row, self._was_interrupted = (number, line[:1000]), bool(message)
            self.notice_wrong_data(line)
        return True

    def notice_wrong_data(self, part_of_row: str) -> None:
        """Looks for a #wrong above zero in an incomplete row. A count that has lost digits still shows wrong data."""
        if start := self._start(part_of_row):
            for name, cell in zip(self._names, part_of_row[start.end() :].split(), strict=False):
                if not (cell == "N/A" or IS_NUMBER(cell)):
                    return
                if name == "#wrong" and cell != "N/A" and float(cell):
                    self._run.wrong_data = f"#wrong is not zero at {start[1]} bytes"

    def refuse_partial_row(self) -> None:
        if self._partial_row:
            raise Unreadable(f"a damaged row of nccl-tests: {quoted(self._partial_row[1])}", self._partial_row[0])

    def _timing(self, number: int, size: int, cells: tuple[str, ...]) -> Timing:
        check = cells[3]
        if check.endswith(("nan", "inf")):
            self._run.wrong_data = f"the error at {size} bytes is {check}"
        # Old versions print the largest rounding error instead of #wrong, and it is above zero in a healthy run.
        wrong = math.ceil(float(check)) if self._counts_wrong and check != "N/A" else None
        return self._timings.read(number, size, cells[:3], wrong)

    def _before_message(self, text: str, *, has_host: bool) -> str:
        """The part of a row before NCCL's message. No space separates its last cell from the message's host name."""
        if not has_host:
            return text
        start = text.rfind(" ") + 1
        for at in range(start, min(len(text), start + 20)):
            if text[at:] in self._hosts:
                return _MESSAGE_TIME.sub("", text[:at])
        cell = _BEFORE_HOST.match(text, start) if text[:start].strip() else None
        return _MESSAGE_TIME.sub("", text[:start] + (cell[0] if cell else ""))


def columns_of(row: str) -> list[str] | None:
    """Returns the heading that a whole row must have had, or None if it has other than the usual columns."""
    words = row.split()
    labels, cells = words[3:-8], words[-8:]
    if len(words) < 11 or not all(IS_NUMBER(cell) or cell == "N/A" for cell in cells):
        return None
    names = ["redop" if label[0].isalpha() else "root" for label in labels]
    # The old column `error` is printed like 2e-07, and a large #wrong like 1.2e+06.
    check = "error" if re.fullmatch(r"\de[+-]\d\d", cells[3]) and float(cells[3]) < 1 else "#wrong"
    is_usual = names in ([], ["redop"], ["root"], ["redop", "root"])
    return ["size", "count", "type", *names, *["time", "algbw", "busbw", check] * 2] if is_usual else None


def _looks_like_figures(line: str) -> bool:
    if _STARTS_ROW(line):
        return True
    words = re.split(r"[\s,;|]+", line.strip()[:1000])
    return 2 * sum(1 for word in words if word == "N/A" or IS_NUMBER(word)) > len(words)
