"""Selects the PyTorch wheel that suits a node's driver and GPUs."""

import re
import shlex
from typing import NamedTuple

from pytest_fabric.evidence.inventory import Inventory

Version = tuple[int, int]


class _Index(NamedTuple):
    """One of PyTorch's package indexes."""

    cuda: Version
    architectures: tuple[Version, ...]
    """The compute capabilities that its newest torch is compiled for."""

    def runs_on(self, driver: Version | None, capabilities: set[Version]) -> bool:
        """Whether the index's wheel works there.

        CUDA needs only a driver of its major version, and compiled kernels run on later GPUs of their major version.
        """
        return (driver is None or self.cuda[0] <= driver[0]) and all(
            any(built[0] == capability[0] and built <= capability for built in self.architectures)
            for capability in capabilities
        )


# From PyTorch's build scripts and the support matrix in its RELEASE.md. The first index that fits is advised.
_INDEXES = (
    _Index((13, 0), ((7, 5), (8, 0), (9, 0), (10, 0), (11, 0), (12, 0))),  # 11.0 is built only for Arm.
    _Index((12, 6), ((5, 0), (6, 0), (7, 0), (8, 0), (9, 0))),  # Up to torch 2.14.
    _Index((12, 8), ((7, 5), (8, 0), (9, 0), (10, 0), (12, 0))),  # Up to torch 2.11.
    _Index((11, 8), ((3, 7), (5, 0), (6, 0), (7, 0), (8, 0), (9, 0))),  # Up to torch 2.7.
)
_USUAL_DRIVER = (12, 0)
"""Assumed where the driver's version is unknown, because a wheel for CUDA 12 also runs on later drivers."""

_OTHER_INTERPRETER = "or name an interpreter that has one with --fabric-python"


def wheel_advice(kind: str, inventory: Inventory | None) -> tuple[str, str | None]:
    """Returns a hint for a `torch_*` fault, and the command that installs a suitable wheel if there is one."""
    if kind == "torch_import" and inventory and not (inventory.gpus or inventory.pci_gpus or inventory.cuda):
        return f"install torch on the nodes, {_OTHER_INTERPRETER}.", _install_command("cpu", inventory)
    driver = _version(inventory.cuda) if inventory else None
    gpus = inventory.gpus if inventory else []
    capabilities = {capability for gpu in gpus if (capability := _version(gpu.compute_capability))}
    index = _first_fit(driver or _USUAL_DRIVER, capabilities) or _first_fit(driver, capabilities)
    if index is None:
        return _without_a_wheel(driver, capabilities), None
    hint = f"install a torch built for CUDA {_text(index.cuda)} on the nodes, {_OTHER_INTERPRETER}."
    if driver is None:
        hint += f" The driver's version is unknown: `nvidia-smi` must show CUDA {index.cuda[0]}.0 or later."
    elif kind == "torch_newer_than_driver":
        hint += f" The driver supports CUDA {_text(driver)}; a newer driver would also do."
    if not capabilities:
        oldest, newest = index.architectures[0], index.architectures[-1]
        hint += f" The GPUs' compute capability is unknown: that wheel covers {_text(oldest)} to {newest[0]}.x."
    return hint, _install_command(f"cu{index.cuda[0]}{index.cuda[1]}", inventory)


def _first_fit(driver: Version | None, capabilities: set[Version]) -> _Index | None:
    return next((index for index in _INDEXES if index.runs_on(driver, capabilities)), None)


def _without_a_wheel(driver: Version | None, capabilities: set[Version]) -> str:
    needed = [index.cuda[0] for index in _INDEXES if index.runs_on(None, capabilities)]
    if driver and needed:
        return (
            f"no PyTorch wheel runs on these GPUs with a driver for CUDA {_text(driver)}. "
            f"Have the driver upgraded to one for CUDA {min(needed)}.0 or later."
        )
    listed = " and ".join(map(_text, sorted(capabilities)))
    return (
        f"no PyTorch wheel that pytest-fabric knows of has kernels for compute capability {listed}. "
        "Look for a newer one at pytorch.org, or build torch from source."
    )


def _install_command(index: str, inventory: Inventory | None) -> str:
    pip = f"{shlex.quote(inventory.python_path)} -m pip" if inventory and inventory.python_path else "pip"
    # Without --force-reinstall, pip would keep the torch that is there.
    return f"{pip} install --force-reinstall torch --index-url https://download.pytorch.org/whl/{index}"


def _version(text: str | None) -> Version | None:
    found = re.match(r"(\d+)\.(\d+)", text or "")
    return (int(found[1]), int(found[2])) if found else None


def _text(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
