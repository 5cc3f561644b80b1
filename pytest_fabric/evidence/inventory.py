"""What a node has. `None` always means unknown, never zero."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt, model_validator

from pytest_fabric.checks.fields import PCI_DISTANCES

_Link = Annotated[str, Field(pattern=rf"^(NV[1-9][0-9]?|{'|'.join(PCI_DISTANCES)})$")]
_Distance = Annotated[str, Field(pattern=rf"^({'|'.join(PCI_DISTANCES)})$")]


class NvlinkFabric(BaseModel):
    """How far a GPU has got in joining its NVSwitch fabric."""

    state: Literal["unsupported", "not started", "in progress", "completed"]
    problem: str | None = None
    """The status, or where that is success, a fault in the fabric's health."""
    degraded: bool | None = None
    cluster: str | None = None
    """A UUID. All zeros outside a multi-node NVLink domain."""
    clique: int | None = None


class Gpu(BaseModel):
    uuid: str | None = None
    name: str | None = None
    bus_id: str | None = None
    serial: str | None = None
    compute_capability: str | None = None
    """Such as `9.0`."""
    memory: int | None = None
    mig: bool | None = None
    virtualization: Literal["none", "passthrough", "vgpu"] | None = None
    ecc: bool | None = None
    ecc_errors: int | None = None
    """Uncorrected, since the driver was loaded."""
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    sram_threshold_exceeded: bool | None = None
    """Whether the uncorrected SRAM errors of the GPU's whole life meet NVIDIA's criterion for its return."""
    channel_repair_pending: bool | None = None
    tpc_repair_pending: bool | None = None
    unrepairable_memory: bool | None = None
    processes: int | None = None
    pcie_max_generation: int | None = None
    pcie_max_width: int | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    nvlinks: int | None = None
    """How many are active."""
    nvlinks_down: list[int] = []
    nvlink_speed: float | None = None
    """Of the slowest active link, in one direction."""
    nvlink_errors: dict[str, dict[int, int | None]] = {}
    """By counter, then by active link."""
    nvlink_traffic: int | None = None
    """Bytes sent and received."""
    c2c_links: int | None = None
    fabric: NvlinkFabric | None = None
    cpus: list[int] = []


class BondMember(BaseModel):
    name: str
    is_up: bool | None = None
    is_standby: bool = False
    """In an active-backup bond, it carries nothing until the other fails."""
    rate: float | None = None


class Port(BaseModel):
    name: str
    physical: str
    """The same for virtual functions that share one port."""
    bus_id: str | None = None
    model: str | None = None
    """The card's board id, or where that is not given, its chip."""
    guid: str | None = None
    """As ibstat prints it: `0x` and 16 digits."""
    state: str | None = None
    rate: float | None = None
    """For a bond whose members are known, the sum of those that carry traffic."""
    link_layer: str | None = None
    members: list[BondMember] = []
    """Empty for a port that is no bond, and where the bond's interfaces cannot be seen."""
    mtu: int | None = None
    can_open: bool | None = None
    """Whether the job can open the device's uverbs file. A pod's sysfs also shows devices that it was not given."""
    errors: dict[str, int | None] = {}
    """By counter."""
    traffic: int | None = None
    """Bytes sent and received."""
    distances: list[_Distance | None] = []
    """To each GPU."""


class GpuState(BaseModel):
    """A state that a GPU was seen in while it was put under load."""

    times: PositiveInt
    utilization: int | None = None
    """In percent."""
    pcie_generation: int | None = None
    pcie_width: int | None = None
    clock_reasons: int | None = None
    """NVML's bit mask."""


class Inventory(BaseModel):
    hostname: str | None = None
    gpus_observed: bool = True
    """False where the source may not show them all: those listed are real, but a shortfall means nothing."""
    ports_observed: bool = True
    boot_id: str | None = None
    network_namespace: str | None = None
    addresses: dict[str, str] = {}
    """By interface, for those that are up, loopback aside."""
    main_interface: str | None = None
    kernel: str | None = None
    python: str | None = None
    python_path: str | None = None
    variables: dict[str, str] = {}
    nccl_conf: dict[str, str] = {}
    """By the path of each nccl.conf, its settings as `NAME=value NAME=value`."""
    sockets: int | None = None
    cpu_count: int | None = None
    """The machine's online CPUs."""
    cpus_allowed: list[int] = []
    """The job's CPU affinity. Empty where that is not known."""
    cpu_quota: float | None = None
    """In CPUs, if a cgroup sets one."""
    memory: int | None = None
    nvme: int | None = None
    memlock: int | None = None
    """The limit on locked memory, if there is one that binds."""
    shm: int | None = None
    """The size of /dev/shm."""
    driver: str | None = None
    cuda: str | None = None
    """The newest that the driver supports, as nvidia-smi shows it."""
    nccl: str | None = None
    """From an imported log. In a live run the ranks tell theirs."""
    nvml_problem: str | None = None
    driver_installed: bool = False
    """A kernel driver is there, even if the PCI bus is hidden, as it is in some sandboxes."""
    pci_gpus: list[str] = []
    other_accelerators: list[str] = []
    """A name for each one on the PCI bus that is not NVIDIA's."""
    gpus: list[Gpu] = []
    """Those that the run may use, in PCI order. Rank i runs on the i-th."""
    hidden_gpus: list[str] = []
    lost_gpus: list[str] = []
    denied_gpus: int = 0
    """How many this job has no permission to open."""
    visibility_problem: str | None = None
    gpu_links: list[list[_Link | None]] = []
    p2p: list[list[bool | None]] = []
    """Whether the row's GPU can read and write the memory of the column's."""
    nvswitches: int | None = None
    ports: list[Port] = []

    @property
    def nccl_settings(self) -> dict[str, str]:
        """The settings as NCCL sees them: the environment overrides the user's file, which overrides the system's."""
        settings: dict[str, str] = {}
        for file in sorted(self.nccl_conf, key=lambda file: file != "/etc/nccl.conf"):
            settings.update(re.findall(r"(\w+)=(.*?)(?= [A-Z]\w*=|$)", self.nccl_conf[file]))
        return settings | self.variables

    @model_validator(mode="after")
    def _fit_tables_to_gpus(self) -> "Inventory":
        """A table that is left out is unknown. One of another size would be judged against the wrong GPUs."""
        self.gpu_links = self.gpu_links or [[None for _ in self.gpus] for _ in self.gpus]
        self.p2p = self.p2p or [[None for _ in self.gpus] for _ in self.gpus]
        for port in self.ports:
            port.distances = port.distances or [None for _ in self.gpus]
        rows = self.gpu_links + self.p2p + [port.distances for port in self.ports]
        if {len(self.gpu_links), len(self.p2p), *map(len, rows)} != {len(self.gpus)}:
            raise ValueError("the links and distances do not have one entry for each GPU")
        return self

    def distinct_gpus(self) -> int:
        return len({gpu.uuid or index for index, gpu in enumerate(self.gpus)})

    def gpu_problem(self, ranks: int) -> str | None:
        """Why that many CUDA ranks cannot run here."""
        if not self.gpus_observed:
            return "the evidence does not show all the GPUs"
        on_bus = f"{len(self.pci_gpus)} NVIDIA {'GPU is' if len(self.pci_gpus) == 1 else 'GPUs are'} on the PCI bus"
        if self.nvml_problem and self.pci_gpus:
            return f"{on_bus}, but the driver does not work ({self.nvml_problem})"
        if self.nvml_problem:
            return f"no GPU: none is on the PCI bus, and there is no working driver ({self.nvml_problem})"
        if self.lost_gpus:
            return f"a GPU does not answer ({'; '.join(self.lost_gpus)})"
        if self.visibility_problem:
            return self.visibility_problem
        if not self.gpus and self.denied_gpus:
            return "this job has no permission to open any of the node's GPUs"
        if not self.gpus:
            return f"{on_bus}, but the driver offers none" if self.pci_gpus else "no GPU: the driver offers none"
        if self.distinct_gpus() < len(self.gpus):
            return "two GPUs report the same UUID"
        if split := [str(index) for index, gpu in enumerate(self.gpus) if gpu.mig]:
            return f"MIG is on for GPU {', '.join(split)}, and CUDA can then use only a slice"
        if ranks > len(self.gpus):
            return f"{ranks} ranks need {ranks} GPUs, and {len(self.gpus)} can be used"
        return None
