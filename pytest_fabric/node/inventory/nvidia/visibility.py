"""Which GPUs CUDA_VISIBLE_DEVICES leaves to this run. NVML ignores it, but a hidden GPU is never measured."""

from collections.abc import Mapping
from typing import Any


def select_visible(gpus: list[dict[str, Any]], environment: Mapping[str, str]) -> tuple[list[int], str | None]:
    """Return the visible GPUs' indices in `gpus`, which is in PCI order, and any problem with the variable."""
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    if setting is None or not gpus:
        return list(range(len(gpus))), None
    # By default CUDA numbers the fastest first, which is PCI order only among equals.
    numbered_by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu["name"] for gpu in gpus}) == 1
    chosen: list[int] = []
    # CUDA stops at an empty entry, so only those at the end are harmless.
    listed = setting.rstrip(", ")
    words = [word.strip() for word in listed.split(",")] if listed else []
    for word in words:
        if word.isascii() and word.isdigit():
            matches = [int(word)] if int(word) < len(gpus) else []
        else:
            matches = [
                index for index, gpu in enumerate(gpus) if word.startswith("GPU-") and gpu["uuid"].startswith(word)
            ]
        if len(matches) != 1 or matches[0] in chosen:
            fault = "is a MIG instance, not a whole GPU" if word.startswith("MIG-") else "names no further GPU"
            entry = f"`{word}`" if word else "an empty entry"
            return sorted(chosen), f"{entry} in CUDA_VISIBLE_DEVICES={setting} {fault}"
        chosen.append(matches[0])
    if not chosen:
        return [], "CUDA_VISIBLE_DEVICES is empty, which hides every GPU"
    if len(chosen) < len(gpus) and any(word.isdigit() for word in words) and not numbered_by_bus:
        return [], (
            f"CUDA_VISIBLE_DEVICES={setting} is ambiguous among different GPU models; "
            "give UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return sorted(chosen), None
