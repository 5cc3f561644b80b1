"""Parses the text that nccl-tests prints: its settings, its list of ranks and its summary. `table` parses the rows."""

import re

from pytest_fabric.importers.formats.base import Reader
from pytest_fabric.importers.formats.nccl_tests.operations import operation
from pytest_fabric.importers.formats.nccl_tests.run import (
    RAN_ALONE,
    CollectiveRun,
    check_average,
    check_ranks,
    nccl_version,
)
from pytest_fabric.importers.formats.nccl_tests.table import HASH, HEADING, ROW_START, Table, columns_of
from pytest_fabric.importers.model import (
    Content,
    LoggedDevice,
    Unreadable,
)
from pytest_fabric.importers.text import (
    NUMBER,
    add_note,
    quoted,
)
from pytest_fabric.node.settings import recorded_variables

_COMMENT = (
    r"nccl-tests version \d|Collective test (?:starting|concluded)|nThread \d|Using devices\s*$"
    r"|Rank\s+\d+\s.*\bon\s.*\bdevice\s"
)
OPENING = rf"{HASH}(?:{_COMMENT}|out-of-place\s+in-place)|\s*#\s*Rank\s|{HEADING}|{ROW_START}"
FAILURE = r"Test (?:NCCL |CUDA )?failure|Test timeout|\*\*\* (?:JOB|STEP) .{0,200}CANCELLED|Segmentation fault"

# The lines before a table, in the order printed. A run prints each at most once, so a line that repeats or comes out
# of order starts the next run.
_STAGES = ("nccl-tests version", "Collective test starting", "nThread", "Using devices")
_TABLE = len(_STAGES)
_RANK = re.compile(
    r"Rank\s+(\d{1,9})\s+(?:Group\s+(-?\d{1,10})\s+)?(?:Pid\s+(\d{1,10})\s+)?"
    r"on\s+(\S+)\s+device\s+(\d{1,9})\s+\[(\S+)\]\s*(.*)"
)
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values\s*:\s*(\d{1,20})\s+(OK|FAILED)")
_AVERAGE = re.compile(rf"Avg bus bandwidth\s*:\s*({NUMBER})(?:\s|$)")
_NCCL_VERSION = re.compile(r"NCCL version (\d{1,4}\.\d{1,4}\.\d{1,4})\+")
_VARIABLE = re.compile(r"NCCL INFO (NCCL_\w+) set by environment to (\S*?)\.?$")
_IS_COMMENT_WITHOUT_HASH = re.compile(
    rf"{_COMMENT}|{HEADING}|Out of bounds|Avg bus|out-of-place\s|\(B\)\s+\(elements\)"
).match
_IS_HEADING = re.compile(HEADING).match
_IS_ROW = re.compile(ROW_START).match
_HAS_FAILED = re.compile(FAILURE).search


class NcclTestsReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._runs: list[CollectiveRun] = []
        self._run: CollectiveRun | None = None
        """The current run, until its summary line."""
        self._table: Table | None = None
        self._stage = 0
        self._other_rank_failure: CollectiveRun | None = None
        self._rank_numbers: list[int] = []
        self._groups: set[int] = set()
        self._rank_zero_lines = 0
        """How many lines have named rank 0 since the last row of a run with several ranks."""

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        try:
            return self._read_line(number, line, is_whole)
        except Unreadable:
            # Processes that did not find each other print their whole outputs into one another.
            if self._rank_zero_lines > 1:
                raise Unreadable(RAN_ALONE, number) from None
            raise

    def _read_line(self, number: int, line: str, is_whole: bool) -> bool:
        text = line.lstrip()
        if text.startswith(("#", "\\#")) or _IS_COMMENT_WITHOUT_HASH(text):
            comment = text.lstrip("\\# \t")
            self._read_comment(number, line, comment, is_whole)
            return self._run is not None or bool(_IS_COMMENT_WITHOUT_HASH(comment))
        if self._run is None and _IS_ROW(line):
            self._start_table_without_heading(number, line)
        if self._run is None:
            if self._runs and "Test " in line and _HAS_FAILED(line) and "Test failure" not in line:
                # A program that cannot open its GPU fails before it prints anything else.
                self._runs.append(CollectiveRun(number, problem=quoted(line)))
                return True
            return False
        if "NCCL INFO" not in line and _HAS_FAILED(line):
            self._run.problem = self._run.problem or quoted(line)
            if self._table:
                self._table.notice_wrong_data(line)
            return True
        if is_whole and "NCCL" in line:
            self._read_nccl_message(self._run, line)
        if self._table is None and _IS_ROW(line):
            raise Unreadable("a row of nccl-tests comes before its table's heading", number)
        if self._table and self._table.feed(number, line, is_whole):
            if len(self._run.ranks) > 1:
                self._rank_zero_lines = 0
            return True
        return "NCCL version" in line

    def _start_table_without_heading(self, number: int, row: str) -> None:
        """After a run that lists its ranks, a row on its own is damage and not another pasted table."""
        if (self._runs and self._runs[-1].ranks) or not (columns := columns_of(row)):
            raise Unreadable("a row of nccl-tests is outside any table: its heading is missing", number)
        self._table = Table(self._enter_stage(_TABLE, number), number, columns)

    def job_formats(self) -> list[str]:
        return ["nccl-tests"] if self._runs else []

    def feed_omission(self, number: int) -> None:
        if self._run and self._run.ranks and not self._table:
            self._run.may_lack_ranks = True

    def feed_failure_of_other_rank(self, number: int, line: str) -> bool:
        """The failure is the likely reason if this run is cut off. If this run finishes, another run has failed."""
        if not (self._run and _HAS_FAILED(line)):
            return False
        self._other_rank_failure = self._other_rank_failure or CollectiveRun(number, problem=quoted(line))
        return True

    def finish(self) -> list[Content]:
        self._end_unfinished_run()
        return list(self._runs)

    def _read_nccl_message(self, run: CollectiveRun, line: str) -> None:
        if "NCCL version" in line and (match := _NCCL_VERSION.search(line)):
            run.nccl = match[1]
        elif "set by environment" in line and (match := _VARIABLE.search(line)) and len(run.variables) < 500:
            run.variables |= recorded_variables({match[1]: match[2]})

    def _read_comment(self, number: int, line: str, text: str, is_whole: bool) -> None:
        if match := _OUT_OF_BOUNDS.match(text):
            self._read_summary(number, int(match[1]), match[2])
        elif not is_whole:
            return
        elif text.startswith(_STAGES):
            run = self._enter_stage(
                next(stage for stage, start in enumerate(_STAGES) if text.startswith(start)), number
            )
            if match := re.search(r"nccl-library=(\d{4,7})\b", text):
                run.nccl = nccl_version(int(match[1]))
            elif match := re.match(r"Collective test starting: (\S+)", text):
                run.op = operation(match[1])
            elif match := re.search(r"(?<!warmup )(?<!agg )\biters: (\d{1,12})\b", text):
                run.iterations = int(match[1])
        elif re.match(r"Rank\s+\d", text) and (self._run or " device " in text):
            self._read_rank(number, text)
        elif _IS_HEADING(line):
            run = self._enter_stage(_TABLE, number)
            if not run.ranks and self._rank_zero_lines > 1:
                raise Unreadable(RAN_ALONE, number)
            check_ranks(self._rank_numbers, self._groups, number)
            run.has_heading = True
            self._table = Table(run, number, text.split())
        elif (match := _AVERAGE.match(text)) and self._runs and self._run is None:
            self._runs[-1].average_busbw = float(match[1]) * 1e9
            check_average(self._runs[-1], self._notes, number)
        elif text.startswith("error: ") and self._runs:
            add_note(self._notes, number, f"NCCL's last {quoted(text)}")

    def _read_rank(self, number: int, text: str) -> None:
        if not (match := _RANK.match(text)):
            raise Unreadable(f"a damaged line in the list of ranks: {quoted(text)}", number)
        run = self._run if self._run and not self._table else self._enter_stage(_TABLE - 1, number)
        self._rank_numbers.append(int(match[1]))
        self._groups.add(int(match[2] or 0))
        self._rank_zero_lines += int(match[1]) == 0
        pid = int(match[3]) if match[3] else None
        run.ranks.append(LoggedDevice(match[4], int(match[5]), quoted(match[7]) or None, match[6], pid))

    def _enter_stage(self, stage: int, number: int) -> CollectiveRun:
        if self._run is None or stage <= self._stage:
            self._end_unfinished_run()
            self._run = CollectiveRun(number)
            self._runs.append(self._run)
            self._rank_numbers, self._groups, self._other_rank_failure = [], set(), None
        self._stage = stage
        return self._run

    def _read_summary(self, number: int, count: int, word: str) -> None:
        if self._run is None or self._table is None:
            raise Unreadable("this summary of nccl-tests has no table before it, or two runs are mixed", number)
        self._table.refuse_partial_row()
        if count or word != "OK":
            self._run.wrong_data = f"Out of bounds values : {count} {word}"
        if not self._run.rows:
            self._run.problem = self._run.problem or "the table has no rows"
        if self._other_rank_failure:
            self._runs.insert(-1, self._other_rank_failure)
        self._run = self._table = None

    def _end_unfinished_run(self) -> None:
        if self._run and not self._run.problem:
            rows = self._run.rows
            where = f"after the row for {rows[-1].size} bytes" if rows else "before its first row"
            reason = f" ({self._other_rank_failure.problem})" if self._other_rank_failure else ""
            self._run.problem = f"the run is cut off {where}{reason}"
        self._run = self._table = None
