"""The part of the inventory that is about NVIDIA's GPUs. No module outside this package imports pynvml.

Another vendor's GPUs would get a package beside this one, with its own `survey`.
"""

import os
from pathlib import Path
from typing import Any

from .. import pci, sysfs
from .gpus import survey_gpus
from .visibility import select_visible


def survey() -> dict[str, Any]:
    """Return the inventory's fields for the driver, the GPUs that this run may use, and the links between them."""
    found = survey_gpus()
    visible, visibility_problem = select_visible(found.gpus, os.environ)
    return {
        "driver": found.driver,
        "cuda": found.cuda,
        "nvml_problem": found.problem,
        "driver_installed": Path("/dev/nvidiactl").exists() or sysfs.root().joinpath("module/nvidia").exists(),
        "pci_gpus": pci.nvidia_gpus(),
        "gpus": [found.gpus[index] for index in visible],
        "hidden_gpus": [gpu["name"] for index, gpu in enumerate(found.gpus) if index not in visible],
        "lost_gpus": found.lost,
        "denied_gpus": found.denied,
        "visibility_problem": visibility_problem,
        "gpu_links": [[found.links[a][b] for b in visible] for a in visible],
        "p2p": [[found.p2p[a][b] for b in visible] for a in visible],
        "nvswitches": pci.nvswitches(may_be_hidden=found.may_have_switches),
    }
