"""The file that nccl-tests writes with -J."""

import math
from typing import Any

from pytest_fabric.importers.formats.nccl_tests.run import (
    CPU_TIME,
    Timings,
    check_average,
    check_ranks,
    kept_variables,
    operation,
)
from pytest_fabric.importers.formats.nccl_tests.text_output import nccl_version
from pytest_fabric.importers.model import CollectiveRow, CollectiveRun, LoggedDevice, Timing, Unreadable
from pytest_fabric.importers.text import member, note, optional, quoted

_MOST_GPUS_IN_A_PROCESS = 256


def read_nccl_tests_json(document: dict[str, Any], line: int, notes: list[str]) -> CollectiveRun:
    config = member(document, "config", dict, line)
    run = CollectiveRun(line, ranks=_ranks(config, line), iterations=optional(config, "iterations", int, line))
    if (arguments := optional(document, "args", list, line)) and isinstance(arguments[0], str):
        run.op = operation(arguments[0][-200:])
    if code := optional(document, "nccl_version", int, line):
        run.nccl = nccl_version(code)
    environment = optional(document, "env", list, line) or []
    run.variables = kept_variables(
        dict(each.split("=", 1) for each in environment if isinstance(each, str) and "=" in each)
    )

    timings = Timings(run)
    for result in optional(document, "results", list, line) or []:
        size = member(result, "size", int, line)
        first, second = (_timing(timings, result, key, line) for key in ("out_of_place", "in_place"))
        variant = " ".join(optional(result, key, str, line) or "" for key in ("type", "redop", "root"))
        run.rows.append(CollectiveRow(line, size, first, second, " ".join(variant.split())))

    if (check := optional(document, "out_of_bounds", dict, line)) is None:
        run.problem = "the run is cut off before its summary"
    elif (count := member(check, "count", int, line)) or check.get("okay") in ("false", False):
        run.wrong_data = f"Out of bounds values : {count} FAILED"
    if not run.rows:
        run.problem = "the run has no results"
    # Older builds misspell both words.
    for spelling in ("bandwidth", "bandwidith"):
        if run.rows and (average := optional(document, f"average_bus_{spelling}", dict, line)):
            key = "bandwidth" if "bandwidth" in average else "bandwidith"
            run.average_busbw = member(average, key, float, line) * 1e9
    check_average(run, notes, line)
    for error in optional(document, "errors", list, line) or []:
        if isinstance(error, str) and error.strip():
            note(notes, line, f"NCCL's last error: {quoted(error)}")
    return run


def _ranks(config: dict[str, Any], line: int) -> list[LoggedDevice]:
    """Only the first GPU of each process is listed. Its others have the next numbers."""
    each = (optional(config, "nthreads", int, line) or 1) * (optional(config, "ngpus", int, line) or 1)
    if each > _MOST_GPUS_IN_A_PROCESS:
        raise Unreadable(f"the JSON gives each process {each} GPUs", line)
    devices = optional(config, "devices", list, line) or []
    numbers = [member(device, "rank", int, line) for device in devices]
    step = 1 if numbers[:2] == [0, 1] else each
    groups = {optional(device, "group", int, line) or 0 for device in devices}
    check_ranks([number + extra for number in numbers for extra in range(step)], groups, line)
    ranks = []
    for device in devices:
        host, index = optional(device, "hostname", str, line) or None, member(device, "device", int, line)
        name, bus_id = (optional(device, key, str, line) for key in ("device_info", "device_hex"))
        ranks += [
            LoggedDevice(host, index, name, bus_id),
            *(LoggedDevice(host, index + n, None, None) for n in range(1, step)),
        ]
    return ranks


def _timing(timings: Timings, result: dict[str, Any], key: str, line: int) -> Timing | None:
    if (figures := optional(result, key, dict, line)) is None:
        return None
    if "cpu_time" in figures:
        raise Unreadable(CPU_TIME, line)
    printed = [f"{member(figures, name, float, line):.6f}" for name in ("time", "alg_bw", "bus_bw")]
    wrong = optional(figures, "nwrong", float, line)
    return timings.read(line, result["size"], printed, None if wrong is None else math.ceil(wrong))
