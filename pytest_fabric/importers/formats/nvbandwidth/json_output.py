"""Parses the JSON that nvbandwidth prints with --json."""

import re
from typing import Any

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
    Unreadable,
)
from pytest_fabric.importers.text import (
    optional_field,
    quoted,
    required_field,
)

_DEVICE = re.compile(r"(\d{1,6}): (.*?)(?:: \((\S*)\))?")
# The assertion that fails when copied data differs from the pattern.
_WRONG_DATA = re.compile(r"errorFlag|checking the pattern")


def read_nvbandwidth_json(document: dict[str, Any], line: int, notes: list[str]) -> CopyRun:
    report = required_field(document, "nvbandwidth", dict, line)
    run = CopyRun(
        line,
        version=optional_field(report, "version", str, line) or optional_field(report, "git_version", str, line),
        driver=optional_field(report, "Driver Version", str, line),
        problem=optional_field(report, "error", str, line),
    )
    for text in optional_field(report, "GPU Device list", list, line) or []:
        if not isinstance(text, str) or not (match := _DEVICE.fullmatch(quoted(text))):
            raise Unreadable("an entry of `GPU Device list` is not like `0: NAME`", line)
        run.devices.append(read_device(match[3] or None, int(match[1]), match[2]))
    errors = [run.problem]
    for case in optional_field(report, "testcases", list, line) or []:
        test, status = required_field(case, "name", str, line), required_field(case, "status", str, line)
        errors.append(error := optional_field(case, "error", str, line))
        if status.lower() == "passed" and not error:
            run.matrices += _matrices(run, case, test, line)
        else:
            reason = {"waived": WAIVED, "running": "cut off"}.get(status.lower(), f"failed: {status}")
            run.without_figures[test] = f"failed: {error}" if error else reason
    run.wrong_data = next((error for error in errors if error and _WRONG_DATA.search(error)), None)
    if not run.matrices and not run.without_figures:
        run.problem = run.problem or "the run ends before any test"
    return run


def _matrices(run: CopyRun, case: dict[str, Any], test: str, line: int) -> list[Matrix]:
    """A bidirectional test's three matrices come as one list of rows, under the description of the last."""
    description = required_field(case, "bandwidth_description", str, line)
    rows = required_field(case, "bandwidth_matrix", list, line)
    if not rows or not all(isinstance(row, list) and row and len(row) == len(rows[0]) for row in rows):
        raise Unreadable(f"the matrix of {test} is empty, or its rows differ in length", line)
    cells = [[read_cell(str(each) if type(each) in (int, float) else each, line) for each in row] for row in rows]
    tall = row_count(description, len(cells[0]))
    if len(cells) != tall and (len(cells) != 3 * tall or matrix_part(description) != "total"):
        raise Unreadable(f"the matrix of {test} has {len(cells)} rows, not {tall}", line)
    last = Matrix(line, test, description, cells[-tall:], matrix_part(description))
    check_width(run, last)
    if (total := optional_field(case, "sum", float, line)) is not None:
        check_sum(last, total, line)
    verb = "Write" if "write" in test else "Read"
    ways = [
        Matrix(line, test, description.replace("Total", f"{verb}{way}"), cells[start : start + tall], "one_way")
        for way, start in enumerate(range(0, len(cells) - tall, tall), 1)
    ]
    return [*ways, last]
