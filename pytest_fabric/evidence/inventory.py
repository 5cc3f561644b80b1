"""What a node has. `None` always means unknown, never zero."""

from pydantic import BaseModel


class Gpu(BaseModel):
    uuid: str
    name: str
    bus_id: str
    serial: str | None = None
    memory: int | None = None
    pcie_max_generation: int | None = None
    pcie_max_width: int | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    nvlinks: int | None = None
    nvlinks_down: list[int] = []
    cpus: list[int] = []


class Port(BaseModel):
    name: str
    physical: str
    """The same for virtual functions that share one port."""
    bus_id: str | None = None
    state: str | None = None
    rate: float | None = None
    link_layer: str | None = None
    distances: list[str | None] = []
    """To each GPU."""


class Inventory(BaseModel):
    hostname: str
    kernel: str | None = None
    python: str | None = None
    variables: dict[str, str] = {}
    nccl_conf: dict[str, str] = {}
    driver: str | None = None
    nvml_problem: str | None = None
    driver_installed: bool = False
    """A kernel driver is there, even if the PCI bus is hidden, as it is in some sandboxes."""
    pci_gpus: list[str] = []
    gpus: list[Gpu] = []
    """Those that the run may use, in PCI order. Rank i runs on the i-th."""
    hidden_gpus: list[str] = []
    lost_gpus: list[str] = []
    visibility_problem: str | None = None
    gpu_links: list[list[str | None]] = []
    ports: list[Port] = []

    def gpu_problem(self, ranks: int) -> str | None:
        """Why that many CUDA ranks cannot run here."""
        on_bus = f"{len(self.pci_gpus)} NVIDIA GPUs are on the PCI bus"
        if self.nvml_problem and self.pci_gpus:
            return f"{on_bus}, but the driver does not work ({self.nvml_problem})"
        if self.nvml_problem:
            return f"no GPU: none is on the PCI bus, and there is no working driver ({self.nvml_problem})"
        if self.lost_gpus:
            return f"a GPU does not answer ({'; '.join(self.lost_gpus)})"
        if self.visibility_problem:
            return self.visibility_problem
        if not self.gpus:
            return f"{on_bus}, but the driver offers none" if self.pci_gpus else "no GPU: the driver offers none"
        if len({gpu.uuid for gpu in self.gpus}) < len(self.gpus):
            return "two GPUs report the same UUID"
        if ranks > len(self.gpus):
            return f"{ranks} ranks need {ranks} GPUs, and {len(self.gpus)} can be used"
        return None
