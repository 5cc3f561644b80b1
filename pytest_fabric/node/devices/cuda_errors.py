"""Tells whether an error in opening a GPU comes from the installed torch or from the GPU.

This is the only place that reads the wording of torch's, CUDA's and NCCL's errors.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..protocol import Failure, FailureKind, describe_exception


class _KnownError(NamedTuple):
    code: int
    """The error's `cudaError_t`. Newer torch attaches it to some errors."""
    text: str
    """The error's wording, which is all that older torch, `torch.cuda.init` and NCCL report."""
    kind: FailureKind


_KNOWN_ERRORS = (
    _KnownError(35, "driver on your system is too old", "torch_newer_than_driver"),
    _KnownError(35, "driver version is insufficient for CUDA runtime version", "torch_newer_than_driver"),
    _KnownError(36, "API call is not supported in the installed CUDA driver", "torch_newer_than_driver"),
    _KnownError(222, "PTX was compiled with an unsupported toolchain", "torch_newer_than_driver"),
    _KnownError(804, "forward compatibility was attempted on non supported HW", "torch_newer_than_driver"),
    _KnownError(209, "no kernel image is available", "torch_without_kernels"),
    _KnownError(100, "No CUDA GPUs are available", "gpu"),
    _KnownError(214, "uncorrectable ECC error", "gpu"),
    _KnownError(220, "uncorrectable NVLink error", "gpu"),
    _KnownError(802, "system not yet initialized", "gpu"),
)


def require_cuda_build() -> None:
    if torch.version.cuda is None:
        other = f", but one for ROCm {torch.version.hip}" if torch.version.hip else ""
        raise Failure("torch_without_cuda", f"torch {torch.__version__} is not a CUDA build{other}")
    if not dist.is_nccl_available():
        raise Failure("torch_without_cuda", f"torch {torch.__version__} was built without NCCL")


@contextmanager
def classified_errors(gpu: int) -> Iterator[None]:
    """Raise an error whose cause is known as a Failure of that kind, and any other error unchanged.

    Versions are never compared beforehand: a forward-compatibility package or PTX can make an odd pair work.
    """
    try:
        yield
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        if kind := _kind_of(error, gpu):
            raise Failure(kind, f"{_explanation(kind, gpu)} ({describe_exception(error)})") from error
        raise


def _kind_of(error: Exception, gpu: int) -> FailureKind | None:
    for known in _KNOWN_ERRORS:
        if getattr(error, "error_code", None) == known.code or known.text in str(error):
            return known.kind
    # Missing kernels have other names too, such as "named symbol not found" and CUBLAS_STATUS_ARCH_MISMATCH.
    if torch.cuda.is_initialized() and _lacks_kernels(torch.cuda.get_device_capability(gpu)):
        return "torch_without_kernels"
    return None


def _lacks_kernels(capability: tuple[int, int]) -> bool:
    """Machine code (`sm_80`) runs on later GPUs of its major version, and PTX (`compute_80`) on all later GPUs."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return bool(builds) and not any(
        (int(major), int(minor)) <= capability and (form == "compute" or int(major) == capability[0])
        for form, major, minor in builds
    )


def _explanation(kind: FailureKind, gpu: int) -> str:
    build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
    if kind == "torch_newer_than_driver":
        return f"{build} needs a newer driver"
    if kind == "torch_without_kernels":
        return f"{build} has no kernels for this GPU"
    return f"CUDA cannot use GPU {gpu}"
