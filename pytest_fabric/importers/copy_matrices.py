"""What holds for nvbandwidth's matrices, whether they came as text or as JSON."""

import re
from typing import Literal

from .contents import CopyRun, LoggedDevice, Matrix, Unreadable
from .figures import IS_NUMBER, quoted

_NAME_AND_BUS = re.compile(r"(.*?) \(([0-9a-fA-F]+:[0-9a-fA-F:.]+)\)")


def device(host: str | None, index: int, text: str) -> LoggedDevice:
    match = _NAME_AND_BUS.fullmatch(text := quoted(text))
    return LoggedDevice(host, index, *((match[1], match[2]) if match else (text, None)))


def cell(text: object, line: int) -> float | None:
    if text == "N/A":
        return None
    if not isinstance(text, str) or not IS_NUMBER(text):
        raise Unreadable(f"a cell of nvbandwidth's matrix is not a number: {quoted(str(text))[:40]}", line)
    return float(text)


def height(description: str, width: int) -> int:
    return width if "GPU(row)" in description else 1


def part(description: str) -> Literal["one_way", "total"] | None:
    if re.search(r"\b(?:Read|Write)[12] ", description):
        return "one_way"
    return "total" if "GPU(row) <-> GPU(column) Total" in description.replace("CPU(", "GPU(") else None


def check_width(run: CopyRun, matrix: Matrix) -> None:
    width = len(matrix.cells[0])
    # Some multinode tests have a column for each pair or group.
    if run.devices and width != len(run.devices) and not matrix.test.startswith("multinode"):
        raise Unreadable(f"{matrix.test} has {width} columns, but {len(run.devices)} GPUs are listed", matrix.line)


def check_sum(matrix: Matrix, printed: float, line: int) -> None:
    values = [value for row in matrix.cells for value in row if value is not None]
    # Text has two decimals, and JSON six digits.
    if abs(sum(values) - printed) > 0.00501 * (len(values) + 1) + 1e-5 * printed:
        raise Unreadable(f"the cells of {matrix.test} add up to {sum(values):.2f}, not to {printed:.2f}", line)
