"""Findings: one for each cause, with the results that it explains."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.results import Result
from pytest_fabric.spec.checks import NODES


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    nodes: list[str]
    rail: int | None = None
    gpu: int | None = None
    direction: str | None = None
    checks: list[str]
    message: str


def find_causes(results: Sequence[Result], evidence: Evidence) -> list[Finding]:
    return [
        Finding(
            kind="node",
            nodes=[node],
            checks=[result.check.id for result in results if _follows_from_fault(result, node)],
            message=f"{node} cannot be used: {fault.message}.",
        )
        for node, fault in evidence.node_faults.items()
    ]


def _follows_from_fault(result: Result, node: str) -> bool:
    return result.lost_node == node or (result.check.name == NODES and result.check.node == node)
