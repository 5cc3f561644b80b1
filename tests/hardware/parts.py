"""The parts that a made-up node is built from. Tests change them freely before the node is installed."""

from dataclasses import dataclass, field
from typing import NamedTuple

SWITCH, CPU, UNNAMED_GPU = "switch", "cpu", "gpu"
INACTIVE, ACTIVE, ASLEEP, TRAFFIC_DISABLED = range(4)
HANG, CRASH = -1, -2
"""In place of an NVML status: the call never returns, or kills its process."""
EVERY_CALL = "*"


class Slot(NamedTuple):
    """A place in the PCI tree."""

    numa: int
    host_bridge: int
    ports: tuple[int, ...] = (0,)
    """The root port, then the downstream port of each switch on the way. None at all in a hypervisor's flat tree."""


@dataclass
class Link:
    far_end: str
    """SWITCH, CPU, UNNAMED_GPU, or a GPU's bus id."""
    state: int = ACTIVE


@dataclass
class Gpu:
    name: str
    uuid: str
    bus_id: str
    slot: Slot
    mebibytes: int
    pcie_max: tuple[int, int]
    """Generation and width."""
    pcie_now: tuple[int, int]
    links: list[Link] = field(default_factory=list)
    has_link_state_field: bool = True
    has_nvlink_peer_access: bool = True
    mig: tuple[int, int] | None = None
    """The current and the pending mode, where the GPU has MIG."""
    failures: dict[str, int] = field(default_factory=dict)
    """A status by the call's name without `nvmlDeviceGet`, or EVERY_CALL. `NvLinkState 3` is for one link."""


@dataclass
class Nic:
    name: str
    bus_id: str | None
    """None for a device in software."""
    slot: Slot
    rate: str | None = "400 Gb/sec (4X NDR)"
    state: str | None = "4: ACTIVE"
    link_layer: str | None = "InfiniBand"
    driver: str = "mlx5_core"
    physical_function: str | None = None
    """For a virtual function, its card's bus id."""
    subfunction: int | None = None
    """A subfunction has a number, and its card's own bus id."""
    ports: int = 1
