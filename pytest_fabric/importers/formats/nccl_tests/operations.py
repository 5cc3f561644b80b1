"""Tells which collective a table of nccl-tests is from. Only versions since 2025 print its name."""

import re
from collections.abc import Sequence

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.checks.probes import bus_factor
from pytest_fabric.importers.formats.nccl_tests.rows import CollectiveRow

PROGRAM = r"([a-z][a-z0-9_]*?)_perf(?:_mpi)?(?:\.exe)?"
GATHER_OR_SCATTER = "gather or scatter"
"""These two print the same columns, and no check uses either."""

_PRINTED_PRECISION = 0.0051e9
_REDUCING = {"all_reduce", "reduce_scatter", "reduce"}
_ROOTED = {"broadcast", "reduce", GATHER_OR_SCATTER}
_NOT_CHECKED_IN_PLACE = {"all_to_all", "sendrecv"}
# At each place in a name the first of these that matches counts, so `reduce` comes last.
_IN_FILE_NAMES = {
    "all_reduce": r"all.?reduce",
    "all_gather": r"all.?gather",
    "reduce_scatter": r"reduce.?scatter",
    "all_to_all": r"all.?(?:to|2).?all|a2a",
    "broadcast": r"broadcast|bcast",
    "sendrecv": r"send.?recv",
    GATHER_OR_SCATTER: r"gather|scatter",
    "reduce": r"reduce",
}
_NAME_IN_FILE_NAME = re.compile("|".join(f"({pattern})" for pattern in _IN_FILE_NAMES.values()), re.IGNORECASE)


def operation(program: str) -> str | None:
    """Returns the collective that a program such as all_reduce_perf runs."""
    match = re.fullmatch(rf"(?:.*[/\\])?{PROGRAM}", program)
    return match and {"alltoall": "all_to_all"}.get(match[1], match[1])


def operation_in_file_name(name: str) -> str | None:
    """Returns the collective that a file's name mentions, unless it mentions several."""
    found = {list(_IN_FILE_NAMES)[(match.lastindex or 1) - 1] for match in _NAME_IN_FILE_NAME.finditer(name)}
    return found.pop() if len(found) == 1 else None


def has_bus_factor_of(op: str, rows: Sequence[CollectiveRow], ranks: int) -> bool:
    """Whether busbw / algbw in every row is what this collective gives on that many ranks."""
    factor = bus_factor("all_gather" if op == GATHER_OR_SCATTER else op, ranks)
    timings = (timing for row in rows for timing in (row.out_of_place, row.in_place) if timing)
    return all(abs(each.busbw - each.algbw * factor) <= _PRINTED_PRECISION * (1 + factor) for each in timings)


def fitting_operations(rows: Sequence[CollectiveRow], ranks: int) -> list[str]:
    """Returns the collectives that could have printed these rows."""
    return [
        op
        for op in (*OPERATIONS, GATHER_OR_SCATTER)
        if all(_has_columns_of(op, row) for row in rows) and has_bus_factor_of(op, rows, ranks)
    ]


def _has_columns_of(op: str, row: CollectiveRow) -> bool:
    # sendrecv prints a reduction that it does not use.
    if op != "sendrecv" and (row.redop not in (None, "none")) != (op in _REDUCING):
        return False
    # Some builds print a root of 0 for the collectives that divide their size among the ranks.
    has_root = row.root is not None and row.root >= 0
    if has_root != (op in _ROOTED) and op not in ("all_gather", "reduce_scatter", "all_to_all"):
        return False
    if not (row.out_of_place and row.in_place) or row.out_of_place.wrong is None:
        return True
    if row.in_place.wrong is None:
        return op in _NOT_CHECKED_IN_PLACE
    # For a month in 2022 alltoall printed a count in place too. Its redop column was still blank then.
    return op not in _NOT_CHECKED_IN_PLACE or row.redop is None
