"""Parses the JSON that nccl-tests writes with -J."""

import math
from typing import Any

from pytest_fabric.importers.formats.nccl_tests.operations import operation
from pytest_fabric.importers.formats.nccl_tests.rows import CollectiveRow, Timing
from pytest_fabric.importers.formats.nccl_tests.run import (
    CPU_TIME,
    CollectiveRun,
    TimingChecker,
    check_average,
    check_ranks,
    nccl_version,
)
from pytest_fabric.importers.model import (
    LoggedDevice,
    Unreadable,
)
from pytest_fabric.importers.text import (
    add_note,
    optional_field,
    quoted,
    required_field,
)
from pytest_fabric.node.settings import recorded_variables

_MOST_GPUS_IN_A_PROCESS = 256


def read_nccl_tests_json(document: dict[str, Any], line: int, notes: list[str]) -> CollectiveRun:
    config = required_field(document, "config", dict, line)
    run = CollectiveRun(line, ranks=_ranks(config, line), iterations=optional_field(config, "iterations", int, line))
    if (arguments := optional_field(document, "args", list, line)) and isinstance(arguments[0], str):
        run.op = operation(arguments[0][-200:])
    if code := optional_field(document, "nccl_version", int, line):
        run.nccl = nccl_version(code)
    environment = optional_field(document, "env", list, line) or []
    run.variables = recorded_variables(
        dict(each.split("=", 1) for each in environment if isinstance(each, str) and "=" in each)
    )

    timings = TimingChecker(run)
    for result in optional_field(document, "results", list, line) or []:
        size = required_field(result, "size", int, line)
        first, second = (_timing(timings, result, key, line) for key in ("out_of_place", "in_place"))
        variant = " ".join(optional_field(result, key, str, line) or "" for key in ("type", "redop", "root"))
        run.rows.append(CollectiveRow(line, size, first, second, " ".join(variant.split())))

    if (check := optional_field(document, "out_of_bounds", dict, line)) is None:
        run.problem = "the run is cut off before its summary"
    elif (count := required_field(check, "count", int, line)) or check.get("okay") in ("false", False):
        run.wrong_data = f"Out of bounds values : {count} FAILED"
    if not run.rows:
        run.problem = "the run has no results"
    # Older builds write "bandwidith" in both keys.
    for spelling in ("bandwidth", "bandwidith"):
        if run.rows and (average := optional_field(document, f"average_bus_{spelling}", dict, line)):
            key = "bandwidth" if "bandwidth" in average else "bandwidith"
            run.average_busbw = required_field(average, key, float, line) * 1e9
    check_average(run, notes, line)
    for error in optional_field(document, "errors", list, line) or []:
        if isinstance(error, str) and error.strip():
            add_note(notes, line, f"NCCL's last error: {quoted(error)}")
    return run


def _ranks(config: dict[str, Any], line: int) -> list[LoggedDevice]:
    """The JSON may list only the first GPU of each process. The process's other GPUs have the next numbers."""
    each = (optional_field(config, "nthreads", int, line) or 1) * (optional_field(config, "ngpus", int, line) or 1)
    if each > _MOST_GPUS_IN_A_PROCESS:
        raise Unreadable(f"the JSON gives each process {each} GPUs", line)
    devices = optional_field(config, "devices", list, line) or []
    numbers = [required_field(device, "rank", int, line) for device in devices]
    step = 1 if numbers[:2] == [0, 1] else each
    groups = {optional_field(device, "group", int, line) or 0 for device in devices}
    check_ranks([number + extra for number in numbers for extra in range(step)], groups, line)
    ranks = []
    for device in devices:
        host, index = optional_field(device, "hostname", str, line) or None, required_field(device, "device", int, line)
        name, bus_id = (optional_field(device, key, str, line) for key in ("device_info", "device_hex"))
        ranks += [
            LoggedDevice(host, index, name, bus_id),
            *(LoggedDevice(host, index + n, None, None) for n in range(1, step)),
        ]
    return ranks


def _timing(timings: TimingChecker, result: dict[str, Any], key: str, line: int) -> Timing | None:
    if (figures := optional_field(result, key, dict, line)) is None:
        return None
    if "cpu_time" in figures:
        raise Unreadable(CPU_TIME, line)
    printed = [f"{required_field(figures, name, float, line):.6f}" for name in ("time", "alg_bw", "bus_bw")]
    wrong = optional_field(figures, "nwrong", float, line)
    return timings.read(line, result["size"], printed, None if wrong is None else math.ceil(wrong))
