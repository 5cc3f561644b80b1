"""Where each GPU's NVLinks lead, and so how two GPUs are connected."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pynvml

from . import pci
from .queries import FAULTS, field_of, query

# Numbers from nvml.h, since older releases of pynvml lack some of the names.
_MAX_LINKS = 36
_FIELD_LINK_STATE = 165
_ACTIVE, _ASLEEP = 1, 2
_REMOTE_GPU, _REMOTE_IBM_NPU, _REMOTE_SWITCH = 0, 1, 2
_P2P_INDEX_NVLINK, _P2P_OK = 2, 0
_ANCESTORS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_NO_SUCH_LINK = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_PLACEHOLDER = "ff:ff."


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
