"""What the node has, read from NVML and sysfs without torch. `None` always means unknown, never zero."""

import os
import platform
import socket
import sys
from pathlib import Path
from typing import Any

from ..settings import nccl_conf_files, recorded_variables
from . import cgroups, host, interfaces, nvml, pci, rdma, sysfs
from .accelerators import other_accelerators
from .visibility import select_visible


def survey() -> dict[str, Any]:
    found = nvml.survey_gpus()
    visible, visibility_problem = select_visible(found.gpus, os.environ)
    gpus = [found.gpus[index] for index in visible]
    for gpu in gpus:
        gpu["cpus"] = pci.local_cpus(gpu["bus_id"])
    ports = rdma.ports()
    for port in ports:
        port["distances"] = [pci.distance(gpu["bus_id"], port["bus_id"]) for gpu in gpus]
    return {
        "hostname": socket.gethostname(),
        "boot_id": sysfs.read(Path("/proc/sys/kernel/random/boot_id")),
        "network_namespace": sysfs.link_name(Path("/proc/self/ns/net"), strict=False),
        "addresses": (addresses := interfaces.addresses()),
        "main_interface": interfaces.main_interface(addresses),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "python_path": sys.executable,
        "variables": recorded_variables(os.environ),
        "nccl_conf": _nccl_conf(),
        "sockets": host.sockets(),
        "cpu_count": os.sysconf("SC_NPROCESSORS_ONLN"),
        "cpus_allowed": sorted(os.sched_getaffinity(0)),
        "cpu_quota": cgroups.cpu_quota(),
        "memory": host.memory(),
        "nvme": host.nvme(),
        "memlock": host.memlock(),
        "shm": host.shm(),
        "driver": found.driver,
        "cuda": found.cuda,
        "nvml_problem": found.problem,
        "driver_installed": Path("/dev/nvidiactl").exists() or sysfs.root().joinpath("module/nvidia").exists(),
        "pci_gpus": pci.nvidia_gpus(),
        "other_accelerators": other_accelerators(),
        "gpus": gpus,
        "hidden_gpus": [gpu["name"] for index, gpu in enumerate(found.gpus) if index not in visible],
        "lost_gpus": found.lost,
        "denied_gpus": found.denied,
        "visibility_problem": visibility_problem,
        "gpu_links": [[found.links[a][b] for b in visible] for a in visible],
        "p2p": [[found.p2p[a][b] for b in visible] for a in visible],
        "nvswitches": pci.nvswitches(may_be_hidden=found.may_have_switches),
        "ports": ports,
    }


def _nccl_conf() -> dict[str, str]:
    """Return the recorded settings of each of NCCL's config files, as the evidence stores them: `A=1 B=2`."""
    files = {name: recorded_variables(settings) for name, settings in reversed(nccl_conf_files().items())}
    return {
        name: " ".join(f"{key}={value.rstrip()}" for key, value in settings.items())
        for name, settings in files.items()
        if settings
    }
