"""The text that nccl-tests prints. Its heading says which columns a table has."""

import re

from pytest_fabric.importers.formats.nccl_tests.run import check_average, check_ranks, kept_variables, operation
from pytest_fabric.importers.formats.nccl_tests.table import HEADING, ROW_START, Table
from pytest_fabric.importers.model import CollectiveRun, Content, LoggedDevice, Unreadable
from pytest_fabric.importers.text import NUMBER, Reader, note, quoted

OPENING = rf"\s*#\s*(?:nccl-tests version|Collective test starting|nThread|Using devices|Rank\s)|{HEADING}|{ROW_START}"
FAILURE = r"Test (?:NCCL |CUDA )?failure|Test timeout|\*\*\* (?:JOB|STEP) .{0,200}CANCELLED|Segmentation fault"

# In the order printed. A run has each once at most, so one that is not further down starts the next run.
_STAGES = ("nccl-tests version", "Collective test starting", "nThread", "Using devices")
_TABLE = len(_STAGES)
_RANK = re.compile(
    r"Rank\s+(\d{1,9})\s+(?:Group\s+(-?\d{1,10})\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\s+(\d{1,9})\s+\[(\S+)\]\s*(.*)"
)
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values\s*:\s*(\d{1,20})\s+(OK|FAILED)")
_AVERAGE = re.compile(rf"Avg bus bandwidth\s*:\s*({NUMBER})(?:\s|$)")
_NCCL_VERSION = re.compile(r"NCCL version (\d{1,4}\.\d{1,4}\.\d{1,4})\+")
_VARIABLE = re.compile(r"NCCL INFO (NCCL_\w+) set by environment to (\S*?)\.?$")
_IS_HEADING = re.compile(HEADING).match
_IS_ROW = re.compile(ROW_START).match
_HAS_FAILED = re.compile(FAILURE).search


def nccl_version(code: int) -> str:
    """2.8.4 is 2804, and 2.9.6 is 20906."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


class NcclTestsReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self.runs: list[CollectiveRun] = []
        self._run: CollectiveRun | None = None
        """Until its table has ended."""
        self._table: Table | None = None
        self._stage = 0
        self._overheard = ""
        self._numbers: list[int] = []
        self._groups: set[int] = set()

    def feed(self, number: int, line: str, is_whole: bool = True) -> None:
        text = line.lstrip()
        if text.startswith(("#", "Out of bounds", "Avg bus")):
            self._comment(number, line, text.lstrip("# \t"), is_whole)
        elif self._run is None:
            if _IS_ROW(line):
                raise Unreadable("a row of nccl-tests stands outside any table: its heading is missing", number)
            if self.runs and "Test " in line and _HAS_FAILED(line) and "Test failure" not in line:
                # A program that cannot open its GPU fails before it prints anything else.
                self.runs.append(CollectiveRun(number, problem=quoted(line)))
        elif "NCCL INFO" not in line and _HAS_FAILED(line):
            self._run.problem = self._run.problem or quoted(line)
            if self._table:
                self._table.notice_wrong_data(line)
        else:
            if is_whole and "NCCL" in line:
                self._library_line(self._run, line)
            if self._table:
                self._table.feed(number, line, is_whole)
            elif _IS_ROW(line):
                raise Unreadable("a row of nccl-tests stands before its table's heading", number)

    def overhear(self, line: str) -> None:
        """Another process's failure, which may be another job's: it only explains a run that is cut off."""
        if self._run and not self._overheard and _HAS_FAILED(line):
            self._overheard = f" ({quoted(line)})"

    def finish(self) -> list[Content]:
        self._abandon()
        return list(self.runs)

    def _library_line(self, run: CollectiveRun, line: str) -> None:
        if "NCCL version" in line and (match := _NCCL_VERSION.search(line)):
            run.nccl = match[1]
        elif "set by environment" in line and (match := _VARIABLE.search(line)) and len(run.variables) < 500:
            run.variables |= kept_variables({match[1]: match[2]})

    def _comment(self, number: int, line: str, text: str, is_whole: bool) -> None:
        if match := _OUT_OF_BOUNDS.match(text):
            self._conclude(number, int(match[1]), match[2])
        elif not is_whole:
            return
        elif text.startswith(_STAGES):
            run = self._reach(next(stage for stage, start in enumerate(_STAGES) if text.startswith(start)), number)
            if match := re.search(r"nccl-library=(\d{4,7})\b", text):
                run.nccl = nccl_version(int(match[1]))
            elif match := re.match(r"Collective test starting: (\S+)", text):
                run.op = operation(match[1])
            elif match := re.search(r"(?<!warmup )(?<!agg )\biters: (\d{1,12})\b", text):
                run.iterations = int(match[1])
        elif re.match(r"Rank\s+\d", text) and (self._run or " device " in text):
            self._rank(number, text)
        elif _IS_HEADING(line):
            run = self._reach(_TABLE, number)
            check_ranks(self._numbers, self._groups, number)
            run.has_heading = True
            self._table = Table(run, number, text.split())
        elif (match := _AVERAGE.match(text)) and self.runs and self._run is None:
            self.runs[-1].average_busbw = float(match[1]) * 1e9
            check_average(self.runs[-1], self._notes, number)
        elif text.startswith("error: ") and self.runs:
            note(self._notes, number, f"NCCL's last {quoted(text)}")

    def _rank(self, number: int, text: str) -> None:
        if not (match := _RANK.match(text)):
            raise Unreadable(f"a damaged line in the list of ranks: {quoted(text)}", number)
        run = self._run if self._run and not self._table else self._reach(_TABLE - 1, number)
        self._numbers.append(int(match[1]))
        self._groups.add(int(match[2] or 0))
        run.ranks.append(LoggedDevice(match[3], int(match[4]), quoted(match[6]) or None, match[5]))

    def _reach(self, stage: int, number: int) -> CollectiveRun:
        if self._run is None or stage <= self._stage:
            self._abandon()
            self._run = CollectiveRun(number)
            self.runs.append(self._run)
            self._numbers, self._groups, self._overheard = [], set(), ""
        self._stage = stage
        return self._run

    def _conclude(self, number: int, count: int, word: str) -> None:
        if self._run is None or self._table is None:
            raise Unreadable("a run of nccl-tests ends here that has no table, or two runs are mixed", number)
        self._table.check_nothing_is_held()
        if count or word != "OK":
            self._run.wrong_data = f"Out of bounds values : {count} {word}"
        if not self._run.rows:
            self._run.problem = self._run.problem or "the table has no rows"
        self._run = self._table = None

    def _abandon(self) -> None:
        if self._run and not self._run.problem:
            rows = self._run.rows
            where = f"after the row for {rows[-1].size} bytes" if rows else "before its first row"
            self._run.problem = f"the run is cut off {where}{self._overheard}"
        self._run = self._table = None
