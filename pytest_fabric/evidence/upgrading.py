"""Brings the records of an older format up to the present one as they are read. The file itself is never changed."""

from typing import TypeVar

from pytest_fabric.evidence.records import Record, Run, Verified

R = TypeVar("R", bound=Record)


def from_format_1(record: R) -> R:
    """Format 1 had no field for these facts, so they are taken from the wording that its one release used."""
    if isinstance(record, Run):
        record.profile_revision = 1
    elif isinstance(record, Verified) and set(record.faults) == {"no peer access"}:
        record.fault_kind = "no_peer_access"
    return record
