"""Adds a hint when a rail misses its floor with an NCCL that may be too old to saturate it.

Before 2.29, send and receive give a peer behind one NIC two channels. From 2.29 they give it one for each 14 GB/s of
the NIC, so four at 400 Gb/s (`ncclTopoGetNchannels` in NCCL's graph/paths.cc).
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from pytest_fabric.checks.checks import TimedCheck
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.findings.finding import Finding
from pytest_fabric.judge.results import Result

_VARIABLE = "NCCL_NCHANNELS_PER_NET_PEER"
_FILLS_FAST_RAILS_FROM = (2, 29)
_TWO_CHANNELS = 2 * 14e9
"""The bandwidth that NCCL assumes for two channels, in bytes per second."""


def with_old_nccl_advice(result: Result, evidence: Evidence) -> Result:
    hint = _hint(result, evidence)
    return replace(result, advice=f"{result.advice} {hint}") if hint else result


def with_old_nccl_hint(finding: Finding, unmet: Sequence[Result], evidence: Evidence) -> Finding:
    explained = set(finding.checks)
    hints = (_hint(result, evidence) for result in unmet if result.check.id in explained)
    hint = next(filter(None, hints), None)
    return replace(finding, hint=f"{finding.hint} {hint}") if hint else finding


def _hint(result: Result, evidence: Evidence) -> str | None:
    check = result.check
    if not isinstance(check, TimedCheck) or result.outcome not in ("fail", "inconclusive") or result.has_wrong_data:
        return None
    if not check.measurement.probe_type.has_rail_flows or check.limit.quantity.value <= _TWO_CHANNELS:
        return None
    # An old NCCL at either end of a pair can slow it, so a node's partners count too.
    version = evidence.derive(_VARIABLE, lambda: _old_version(evidence))
    if version is None:
        return None
    return (
        f"Rule out NCCL {version} first: before 2.29 it gives a rail two channels, which may not fill one this fast. "
        f"Run again with `env: {{{_VARIABLE}: 4}}`, or with a newer NCCL."
    )


def _old_version(evidence: Evidence) -> str | None:
    """Returns the NCCL version of a node that has an old one and does not set the number of channels, if any."""
    for node, ranks in evidence.ranks.items():
        inventory, version = evidence.inventories.get(node), ranks[0].nccl or ""
        settings = (inventory.nccl_settings if inventory else {}) | evidence.run.env
        numbers = tuple(map(int, re.findall(r"\d{1,9}", version)))
        if numbers and numbers < _FILLS_FAST_RAILS_FROM and _VARIABLE not in settings:
            return version
    return None
