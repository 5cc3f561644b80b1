"""Asking NVML, where any call or field may be absent. Numbers are from nvml.h, since older pynvml lacks some names."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

FAULTS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)

_VALUE_MEMBERS = {0: "dVal", 1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal", 6: "usVal"}


def query(function: Callable[..., Any], *arguments: Any, unsupported: Any = None) -> Any:
    """Return the answer, or None where this driver or GPU has none. A GPU that is lost or needs a reset raises."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in FAULTS:
            raise
        return unsupported if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED else None


def query_structure(name: str, handle: Any, structure: ctypes.Structure) -> Any:
    """Have the driver's function of that name fill the structure. Return it, or None if there is no answer.

    The call is looked up in the driver itself. A pynvml that is older than the driver has no wrapper for it, and a
    fault that the driver reports must not go unseen for that.
    """

    def call() -> ctypes.Structure:
        if status := pynvml._nvmlGetFunctionPointer(name)(handle, ctypes.byref(structure)):
            raise pynvml.NVMLError(status)
        return structure

    return query(call)


def field_of_links(handle: Any, field: int, links: Sequence[int]) -> list[int | None]:
    """Read one field for each link. The call can succeed although a field fails, so each answer is checked."""
    answers = query(pynvml.nvmlDeviceGetFieldValues, handle, [(field, link) for link in links]) if links else None
    if answers is None:
        return [None for _ in links]
    return [
        int(getattr(answer.value, _VALUE_MEMBERS[answer.valueType]))
        if answer.nvmlReturn == pynvml.NVML_SUCCESS and answer.valueType in _VALUE_MEMBERS
        else None
        for answer in answers
    ]


def field_of(handle: Any, field: int, link: int = 0) -> int | None:
    return field_of_links(handle, field, [link])[0]
