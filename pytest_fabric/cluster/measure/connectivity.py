"""Tests TCP between all nodes, so that one that is cut off costs seconds instead of a timeout for each pair."""

from typing import Any

from pytest_fabric.analysis.connectivity import isolated_nodes
from pytest_fabric.cluster.fleet import Fleet, WorkerCalls, call_of
from pytest_fabric.cluster.groups import address_of
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import Failure, Message

_CONNECT_SECONDS = 4
"""This is long enough for TCP's first two retries."""
_CALL_SECONDS = 30


def try_connections(fleet: Fleet, recorder: Recorder) -> None:
    """Records which nodes each node reaches on each interface, and marks as unusable any that reach none."""
    evidence = recorder.evidence

    def call_each(rail: int, calls: dict[str, Message]) -> dict[str, Any]:
        answers = fleet.call({node: WorkerCalls({(node, rail): call}, _CALL_SECONDS) for node, call in calls.items()})
        for node, (value, _) in answers.items():
            if isinstance(value, Failure):
                fleet.record_fault(node, "workers", value)
        return {node: answers[node].value[node, rail] for node in fleet.usable(answers)}

    nodes = fleet.usable(evidence.run.nodes)
    rails = len({rank.interface for rank in evidence.ranks[nodes[0]]}) if len(nodes) > 1 else 0
    for rail in range(rails):
        addresses = {node: address_of((node, rail), evidence) for node in fleet.usable(nodes)}
        ports = call_each(rail, {node: call_of("host_store", address=addresses[node]) for node in addresses})
        stores = {node: (addresses[node], port) for node, port in ports.items()}
        others = {node: {other: store for other, store in stores.items() if other != node} for node in stores}
        calls = {node: call_of("reach", stores=others[node], seconds=_CONNECT_SECONDS) for node in stores}
        reached = call_each(rail, calls)
        call_each(rail, dict.fromkeys(reached, call_of("leave")))
        for node, problems in reached.items():
            recorder.add(records.ConnectionTest(node=node, rail=rail, address=addresses[node], problems=problems))
    for node, (rail, problem) in isolated_nodes(evidence).items():
        message = f"it cannot connect with any other node ({problem})"
        recorder.add(records.NodeFault(node=node, kind="isolated", rail=rail if rails > 1 else None, message=message))
