"""Parses the text that nvbandwidth prints."""

import re

from pytest_fabric.importers.formats.base import Reader
from pytest_fabric.importers.formats.nvbandwidth.run import (
    WAIVED,
    CopyRun,
    Matrix,
    check_sum,
    check_width,
    matrix_part,
    read_cell,
    read_device,
    row_count,
)
from pytest_fabric.importers.model import (
    Content,
    Unreadable,
)
from pytest_fabric.importers.text import (
    NUMBER,
    add_note,
    quoted,
)

_TEST = r"(?:multinode|host|device|all|one)_\w{1,100}"
_WRONG_DATA = "Invalid value when checking the pattern"
OPENING = rf"\s*(?:nvbandwidth Version|Running {_TEST}\.\s*$|{_WRONG_DATA}|(?:memcpy|memory latency) .*\((?:GB/s|ns)\))"

_OPENS = re.compile(OPENING).match
_DEVICE = re.compile(r"(?:Process +\d+ \((\S+)\): d|D)evice (\d{1,6}): (.+)")
_HOST = re.compile(r"[A-Za-z0-9][\w.-]*")
_DESCRIPTION = re.compile(r".*(?:\(column\)|bandwidth|latency).*\((?:GB/s|ns)\)")
_SUM = re.compile(rf"SUM (\w+) ({NUMBER})")
_ERROR = re.compile(r"(?:ERROR|Error): |\[CUDA_ERROR_|\[cudaError|ASSERT in expression")
_REMARK = re.compile(
    r"Built from Git|(?:CUDA Runtime|CUDA Driver|MPI) [Vv]ersion|COEFFICIENT_OF_VARIATION |NOTE: Th"
    r"|Performance can vary|Additional system-specific"
)
_WHOLE_CELL = re.compile(r"(?:N/A|\.\d\d)$")


class NvbandwidthReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._runs: list[CopyRun] = []
        self._run: CopyRun | None = None
        self._host: str | None = None
        self._test: str | None = None
        self._matrices: list[Matrix] = []
        """The current test's complete matrices. A bidirectional test counts only when it has all three."""
        self._unfinished: Matrix | None = None
        """The matrix whose rows are being read."""
        self._width = 0

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if (self._run is None and not _OPENS(line)) or not (text := line.strip()):
            return False
        if self._run is None or text.startswith("nvbandwidth Version"):
            self._end_run()
            self._run, self._host = CopyRun(number), None
            self._runs.append(self._run)
        run = self._run
        if _WRONG_DATA in text:
            run.wrong_data = f"line {number}: {_WRONG_DATA}"
        elif self._unfinished and text[0].isdigit():
            if is_whole or (len(text.split()) == self._width + 1 and _WHOLE_CELL.search(text)):
                self._row(run, self._unfinished, number, text.split())
        elif not is_whole:
            return False
        elif match := re.match(r"(Running|Waiving) ([a-z]+_\w{1,100})\.$", text):
            self._end_test(run)
            if match[1] == "Running":
                self._test = match[2]
            else:
                run.without_figures[match[2]] = WAIVED
        elif _ERROR.match(text):
            self._fail(run, number, quoted(text))
        elif text.startswith("Waived:"):
            add_note(self._notes, number, "nvbandwidth waived a test, and does not say which")
        elif match := _SUM.fullmatch(text):
            self._refuse_unfinished_matrix(number)
            if self._matrices and match[1].startswith(self._matrices[-1].test):
                check_sum(self._matrices[-1], float(match[2]), number)
            elif self._test not in run.without_figures:
                raise Unreadable(
                    f"the matrix of {match[1][:100]} is missing, or the lines above it are damaged", number
                )
        elif text.endswith(("(GB/s)", "(ns)")) and not text.startswith("#") and _DESCRIPTION.fullmatch(text):
            self._refuse_unfinished_matrix(number)
            if self._test is None or self._is_complete():
                raise Unreadable("a matrix of nvbandwidth has no `Running TEST.` line before it", number)
            self._unfinished, self._width = Matrix(number, self._test, quoted(text), [], matrix_part(text)), 0
        elif self._test is None and not run.matrices:
            return self._preamble(run, text)
        else:
            return bool(_REMARK.match(text))
        return True

    def finish(self) -> list[Content]:
        self._end_run()
        return list(self._runs)

    def _preamble(self, run: CopyRun, text: str) -> bool:
        name, _, value = text.partition(": ")
        if name == "nvbandwidth Version":
            run.version = quoted(value)
        elif name == "Driver Version":
            run.driver = quoted(value)
        elif match := _DEVICE.fullmatch(text):
            run.devices.append(read_device(match[1] or self._host, int(match[2]), match[3]))
        elif not run.devices:
            # Newer versions print the host's name alone, just above the devices.
            self._host = text if _HOST.fullmatch(text) else None
            return bool(self._host or _REMARK.match(text))
        else:
            return bool(_REMARK.match(text))
        return True

    def _row(self, run: CopyRun, matrix: Matrix, number: int, words: list[str]) -> None:
        if not self._width:
            if words == [str(column) for column in range(len(words))]:
                self._width = len(words)
            elif matrix.test.startswith("multinode") and "GPU(row)" not in matrix.description:
                run.without_figures[matrix.test] = "its columns are not single GPUs"
                self._unfinished = None
            else:
                raise Unreadable(f"expected the numbers of the columns of {matrix.test}", number)
            return
        if words[0] != str(len(matrix.cells)) or len(words) != self._width + 1:
            raise Unreadable(f"expected row {len(matrix.cells)} of {matrix.test}, with {self._width} cells", number)
        matrix.cells.append([read_cell(word, number) for word in words[1:]])
        if len(matrix.cells) == row_count(matrix.description, self._width):
            check_width(run, matrix)
            self._matrices.append(matrix)
            self._unfinished = None

    def _refuse_unfinished_matrix(self, number: int) -> None:
        if self._unfinished:
            raise Unreadable(f"the matrix of {self._unfinished.test} lacks row {len(self._unfinished.cells)}", number)

    def _fail(self, run: CopyRun, number: int, reason: str) -> None:
        if self._test and not self._is_complete():
            run.without_figures.setdefault(self._test, f"failed: {reason}")
        elif reason.lower().startswith("error"):
            add_note(self._notes, number, reason)
        if not reason.lower().startswith("error"):
            run.problem = run.problem or reason

    def _is_complete(self) -> bool:
        return bool(self._matrices) and self._unfinished is None and self._matrices[-1].part != "one_way"

    def _end_test(self, run: CopyRun) -> None:
        if self._is_complete():
            run.matrices += self._matrices
        elif self._test:
            run.without_figures.setdefault(self._test, "cut off")
        self._test, self._unfinished, self._matrices = None, None, []

    def _end_run(self) -> None:
        if run := self._run:
            test = self._test
            self._end_test(run)
            if test and run.without_figures.get(test) == "cut off":
                run.problem = run.problem or f"the run is cut off in {test}"
            elif not run.matrices and not run.without_figures:
                run.problem = run.problem or "the run ends before any test"
