"""The speed and the counters of a GPU's active NVLinks, and its C2C links."""

from typing import Any

import pynvml

from .queries import field_of, field_of_links, query

_SPEED, _COMMON_SPEED = 164, 90
_C2C_COUNT, _C2C_STATUS, _C2C_ACTIVE = 170, 171, 1
# Hopper has the first three, and Blackwell the rest. The totals of older drivers stay at zero on both.
_ERROR_FIELDS = {
    "replay": 161,
    "recovery": 162,
    "crc": 163,
    "malformed_packets": 206,
    "buffer_overruns": 207,
    "receive_errors": 208,
    "remote_errors": 209,
    "general_errors": 210,
    "integrity_errors": 211,
    "transmit_discards": 212,
    "recovery_events": 215,
    "effective_errors": 219,
    "symbol_errors": 221,
}
_ERROR_COUNTERS = {"replay": 0, "recovery": 1, "flit_crc": 2, "data_crc": 3}
_TRAFFIC_FIELDS = {(138, 139): 1024, (202, 204): 1}
"""Each key is the pair of fields for sent and received data, and its value is the bytes in one count."""


def link_health(handle: Any, links: list[int]) -> dict[str, Any]:
    return {
        "nvlink_speed": _slowest(handle, links),
        "nvlink_errors": _errors(handle, links),
        "nvlink_traffic": _traffic(handle, links),
        "c2c_links": _c2c_links(handle),
    }


def _slowest(handle: Any, links: list[int]) -> float | None:
    common = field_of(handle, _COMMON_SPEED)
    megabytes = [speed or common or 0 for speed in field_of_links(handle, _SPEED, links)]
    return min(megabytes, default=0) * 1e6 or None


def _errors(handle: Any, links: list[int]) -> dict[str, dict[int, int | None]]:
    def answered(counts: dict[str, list[int | None]]) -> dict[str, dict[int, int | None]]:
        return {name: dict(zip(links, each, strict=True)) for name, each in counts.items() if set(each) - {None}}

    def by_call(counter: int) -> list[int | None]:
        return [query(pynvml.nvmlDeviceGetNvLinkErrorCounter, handle, link, counter) for link in links]

    by_field = answered({name: field_of_links(handle, field, links) for name, field in _ERROR_FIELDS.items()})
    return by_field or answered({name: by_call(counter) for name, counter in _ERROR_COUNTERS.items()})


def _traffic(handle: Any, links: list[int]) -> int | None:
    for fields, unit in _TRAFFIC_FIELDS.items():
        counts = [count for field in fields for count in field_of_links(handle, field, links)]
        if counts and None not in counts:
            return unit * sum(filter(None, counts))
    return None


def _c2c_links(handle: Any) -> int | None:
    count = field_of(handle, _C2C_COUNT)
    states = field_of_links(handle, _C2C_STATUS, range(count or 0))
    return None if count is None or None in states else states.count(_C2C_ACTIVE)
