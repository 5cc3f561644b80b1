"""The GPUs, as NVML describes them."""

from contextlib import suppress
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
    denied: int = 0
    """How many a cgroup keeps for other jobs."""
    links: list[list[str | None]] = field(default_factory=list)


def survey_gpus() -> GpuSurvey:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        survey = GpuSurvey(driver=query(pynvml.nvmlSystemGetDriverVersion))
    except pynvml.NVMLError as error:
        return GpuSurvey(problem=str(error))
    opened: list[tuple[dict[str, Any], Wiring]] = []
    for index in range(count):
        handle = None
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpu = _describe(handle)
            wiring = read_wiring(handle, gpu["bus_id"])
        except pynvml.NVMLError as error:
            if handle is None and error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                survey.denied += 1
            else:
                survey.lost.append(f"NVML index {index}: {error}")
        else:
            opened.append((gpu | {"nvlinks": wiring.active, "nvlinks_down": wiring.down}, wiring))
    opened.sort(key=lambda pair: (len(pair[0]["bus_id"]), pair[0]["bus_id"]))
    survey.gpus = [gpu for gpu, _ in opened]
    try:
        survey.links = [[None if a is b else link_between(a, b) for _, b in opened] for _, a in opened]
    except pynvml.NVMLError as error:
        survey.lost.append(f"while the links were read: {error}")
        survey.links = [[None for _ in opened] for _ in opened]
    with suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()
    return survey


def _describe(handle: Any) -> dict[str, Any]:
    bus_id = pynvml.nvmlDeviceGetPciInfo(handle).busId
    memory = query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    mig_modes = query(pynvml.nvmlDeviceGetMigMode, handle)
    return {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": pynvml.nvmlDeviceGetName(handle),
        "bus_id": normal_bus_id(bus_id) or bus_id,
        "serial": query(pynvml.nvmlDeviceGetSerial, handle),
        "memory": None if memory is None else memory.total,
        "mig": None if mig_modes is None else bool(mig_modes[0]),
        "pcie_max_generation": query(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        "pcie_max_width": query(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        "pcie_generation": query(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle),
        "pcie_width": query(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
    }
