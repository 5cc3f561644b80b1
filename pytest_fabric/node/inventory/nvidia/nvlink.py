"""A GPU's NVLinks: where they lead, and so how two GPUs are connected, and their speed and error counters."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pynvml

from .. import pci
from .queries import FAULTS, field_of, field_of_links, query

# Numbers from nvml.h, since older releases of pynvml lack some of the names.
_MAX_LINKS = 36
_FIELD_LINK_STATE = 165
_ACTIVE, _ASLEEP = 1, 2
_REMOTE_GPU, _REMOTE_IBM_NPU, _REMOTE_SWITCH = 0, 1, 2
_P2P_INDEX_NVLINK, _P2P_OK = 2, 0
_ANCESTORS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_NO_SUCH_LINK = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_PLACEHOLDER = "ff:ff."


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


@dataclass
class Wiring:
    handle: Any
    bus_id: str
    active: int | None = 0
    """The number of active links, or None if some link's state or far end cannot be read."""
    up: list[int] = field(default_factory=list)
    down: list[int] = field(default_factory=list)
    to_switches: int = 0
    to_gpus: Counter[str] = field(default_factory=Counter)
    to_unseen: int = 0

    @property
    def switch_links(self) -> int:
        # As in NCCL, a far end that cannot be seen is a switch. But in a mesh it is a CPU, or another job's GPU.
        return self.to_switches + (0 if self.to_gpus else self.to_unseen)


def read_wiring(handle: Any, bus_id: str) -> Wiring:
    wiring = Wiring(handle, bus_id)
    readable = True
    # Every index is tried: the link count field may leave out dead links.
    for link in range(_MAX_LINKS):
        try:
            state = _link_state(handle, link)
        except pynvml.NVMLError as error:
            if error.value in FAULTS:
                raise
            readable &= error.value in _NO_SUCH_LINK
            continue
        if state in (_ACTIVE, _ASLEEP):
            wiring.up.append(link)
            readable &= _follow(wiring, link)
        else:
            wiring.down.append(link)
    wiring.active = len(wiring.up) if readable else None
    return wiring


def _link_state(handle: Any, link: int) -> int:
    """From Hopper on the field is the one to read; older drivers and GPUs have only the call."""
    state = field_of(handle, _FIELD_LINK_STATE, link)
    return int(pynvml.nvmlDeviceGetNvLinkState(handle, link)) if state is None else state


def _follow(wiring: Wiring, link: int) -> bool:
    """Count the link under the kind of device at its far end. Return whether that could be told."""
    kind = query(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, wiring.handle, link)
    if kind == _REMOTE_SWITCH:
        wiring.to_switches += 1
    elif kind != _REMOTE_IBM_NPU:
        remote = query(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, wiring.handle, link)
        if remote is None:
            return False
        address = None if _PLACEHOLDER in remote.busId.lower() else pci.normal_bus_id(remote.busId)
        if address and (kind == _REMOTE_GPU or _is_gpu(address)):
            wiring.to_gpus[address] += 1
        elif kind == _REMOTE_GPU:
            return False
        else:
            wiring.to_unseen += 1
    return True


def _is_gpu(bus_id: str) -> bool:
    try:
        pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
    except pynvml.NVMLError as error:
        # A fault at the far end is not this GPU's.
        return error.value in (*FAULTS, pynvml.NVML_ERROR_NO_PERMISSION) or pci.is_gpu(bus_id)
    return True


def link_between(a: Wiring, b: Wiring) -> str | None:
    """Return `NV18`, `PXB` and so on, as `nvidia-smi topo -m` does. If the two ends differ, the worse one counts."""
    if a.active is None or b.active is None:
        return None
    links = min(a.to_gpus[b.bus_id], b.to_gpus[a.bus_id])
    if through_switches := min(a.switch_links, b.switch_links):
        # Links to a switch do not show that it routes between these two.
        status = query(pynvml.nvmlDeviceGetP2PStatus, a.handle, b.handle, _P2P_INDEX_NVLINK)
        if status is None:
            return None
        links += through_switches if status == _P2P_OK else 0
    if links:
        return f"NV{links}"
    return _ANCESTORS.get(query(pynvml.nvmlDeviceGetTopologyCommonAncestor, a.handle, b.handle))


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
