"""What takes opening an RDMA device to learn: whether this process may, and the active MTU of its ports."""

import ctypes
import os
from pathlib import Path

from . import sysfs

_MTUS = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096}
_ACTIVE_MTU = 2
"""`struct ibv_port_attr` begins with three enums: the state, the largest MTU and the active one."""
_Attributes = ctypes.c_int * 64


def openable_devices() -> dict[str | None, bool | None]:
    """By device. One for which sysfs names no uverbs file is left out."""
    folders = (sysfs.root() / "class/infiniband_verbs").glob("uverbs*")
    return {sysfs.read(folder / "ibdev"): _can_open(folder) for folder in folders}


def _can_open(uverbs: Path) -> bool | None:
    """libibverbs looks for the file by its name, and then by its device number."""
    devices = sysfs.root().parent / "dev"
    for file in (devices / "infiniband" / uverbs.name, devices / f"char/{sysfs.read(uverbs / 'dev')}"):
        try:
            # A device cgroup lets the file be seen, and refuses only to open it.
            os.close(os.open(file, os.O_RDWR))
        except (FileNotFoundError, PermissionError):
            continue
        except OSError:
            return None  # This may be the device's own fault.
        return True
    return False


def active_mtus(ports: dict[str, list[int]]) -> dict[tuple[str, int], int | None]:
    """By device and port. sysfs lacks it, but libibverbs tells any user. What cannot be opened is left out."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return {}
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    verbs.ibv_open_device.restype = ctypes.c_void_p
    count = ctypes.c_int()
    if not (devices := verbs.ibv_get_device_list(ctypes.byref(count))):
        return {}
    mtus = {}
    for device in map(ctypes.c_void_p, devices[: count.value]):
        name = (verbs.ibv_get_device_name(device) or b"").decode(errors="replace")
        if name in ports and (context := ctypes.c_void_p(verbs.ibv_open_device(device))):
            for port in ports[name]:
                attributes = _Attributes()
                if verbs.ibv_query_port(context, port, attributes) == 0:
                    mtus[name, port] = _MTUS.get(attributes[_ACTIVE_MTU])
            verbs.ibv_close_device(context)
    verbs.ibv_free_device_list(devices)
    return mtus
