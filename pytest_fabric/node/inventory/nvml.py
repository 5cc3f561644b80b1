"""The GPUs, as NVML describes them."""

from dataclasses import dataclass, field
from typing import Any

import pynvml

from .nvlink import Wiring, link_between, query, read_wiring
from .pci import normal_bus_id


@dataclass
class GpuSurvey:
    problem: str | None = None
    """Why NVML could not be asked at all."""
    driver: str | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    """In PCI order: NVML's own order need not survive a reboot."""
    lost: list[str] = field(default_factory=list)
    links: list[list[str | None]] = field(default_factory=list)


def survey_gpus() -> GpuSurvey:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return GpuSurvey(problem=str(error))
    survey = GpuSurvey(driver=query(pynvml.nvmlSystemGetDriverVersion))
    opened: list[tuple[dict[str, Any], Wiring]] = []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpu = _describe(handle)
            wiring = read_wiring(handle, gpu["bus_id"])
        except pynvml.NVMLError as error:
            # The count includes GPUs that a cgroup keeps for other jobs.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                survey.lost.append(f"NVML index {index}: {error}")
        else:
            opened.append((gpu | {"nvlinks": wiring.active, "nvlinks_down": wiring.down}, wiring))
    opened.sort(key=lambda pair: (len(pair[0]["bus_id"]), pair[0]["bus_id"]))
    survey.gpus = [gpu for gpu, _ in opened]
    survey.links = [[None if a is b else link_between(a, b) for _, b in opened] for _, a in opened]
    pynvml.nvmlShutdown()
    return survey


def _describe(handle: Any) -> dict[str, Any]:
    bus_id = pynvml.nvmlDeviceGetPciInfo(handle).busId
    memory = query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": pynvml.nvmlDeviceGetName(handle),
        "bus_id": normal_bus_id(bus_id) or bus_id,
        "serial": query(pynvml.nvmlDeviceGetSerial, handle),
        "memory": None if memory is None else memory.total,
        "pcie_max_generation": query(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        "pcie_max_width": query(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        "pcie_generation": query(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle),
        "pcie_width": query(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
    }
