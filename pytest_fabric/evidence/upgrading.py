"""Brings the records of an older format up to the present one as they are read. The file itself is never changed."""

import re
from typing import TypeVar

from pytest_fabric.evidence.records import FaultKind, FlowEnd, NodeFault, Record, RunStart

R = TypeVar("R", bound=Record)

_WORKER_FAULTS: dict[str, FaultKind] = {
    "torch cannot be imported": "torch_import",
    "is not a CUDA build": "torch_without_cuda",
    "driver on your system is too old": "torch_newer_than_driver",
    "no kernel image is available": "torch_without_kernels",
    "CUDA can use|CUDA opened|adds up 1,024 ones wrongly|Error 802|system not yet initialized|uncorrectable": "device",
}
_IN_THE_DRIVER = "the hardware survey (was killed|exited)|no answer from the hardware survey"


def from_format_1(record: R) -> R:
    """Fills in the fields that format 1 lacked. They are derived from the wording that its one release used."""
    if isinstance(record, RunStart):
        record.profile_revision = 1
    elif isinstance(record, FlowEnd) and set(record.faults) == {"no peer access"}:
        record.fault_kind = "no_peer_access"
    elif isinstance(record, NodeFault) and record.kind in ("workers", "software"):
        kinds = (kind for words, kind in _WORKER_FAULTS.items() if re.search(words, record.message))
        record.kind = next(kinds, "workers")
    elif isinstance(record, NodeFault) and record.kind == "survey" and re.search(_IN_THE_DRIVER, record.message):
        record.kind = "device"
    return record
