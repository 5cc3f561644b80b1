"""Counts the hosts, ranks and imported files behind a result, apart from the function that judged it.

The judges of jobs, soaks and flows count their own steps, seconds and flows.
"""

from collections.abc import Container, Iterator, Sequence

from pytest_fabric.analysis.readings import nodes_of
from pytest_fabric.checks.checks import (
    Check,
    ConnectivityCheck,
    ExpectationCheck,
    MeasuredCheck,
    NodeCountCheck,
    NodeWorksCheck,
)
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.coverage import Coverage
from pytest_fabric.judge.nodes import why_absent
from pytest_fabric.text import listing


def attendance(check: Check, evidence: Evidence) -> Iterator[Coverage]:
    run = evidence.run
    nodes = [check.node] if check.node else run.nodes
    if isinstance(check, MeasuredCheck):
        yield from _of_measurement(check, evidence)
    elif isinstance(check, ConnectivityCheck):
        tested = {node for node, _ in evidence.reached}
        yield _hosts(nodes, tested, evidence, have_own_check=evidence.node_faults)
    elif isinstance(check, NodeCountCheck) and run.source == "import":
        yield _hosts(nodes, nodes, evidence)  # An import knows a node only by seeing it in a log.
    elif isinstance(check, ExpectationCheck | NodeWorksCheck | NodeCountCheck):
        have_own_check = () if check.node else evidence.node_faults
        yield _hosts(nodes, evidence.inventories, evidence, have_own_check=have_own_check)
    if run.files is not None:
        reason = "the evidence lacks the record of a file that was imported"
        yield Coverage("files", run.files, len(evidence.sources), reason, "import the files again.")


def _of_measurement(check: MeasuredCheck, evidence: Evidence) -> Iterator[Coverage]:
    measurement = check.measurement
    nodes = [check.node] if check.node else nodes_of(check, evidence)
    measured = evidence.derive(("measured ranks", measurement), lambda: _measured_ranks(measurement, evidence))
    # In a pair scan, each node has a check of its own beside that of the whole fabric.
    have_own_check = evidence.places if measurement.scope_type.is_pair_scan and not check.node else ()
    yield _hosts(nodes, measured, evidence, have_own_check=have_own_check)
    asked = {node: ranks for node in nodes if node in measured and (ranks := _ranks_asked(measurement, node, evidence))}
    if asked:
        seen = sum(min(measured[node], ranks) for node, ranks in asked.items())
        short = [node for node, ranks in asked.items() if measured[node] < ranks]
        reason = f"not every rank of {listing(short)} took part" if short else ""
        yield Coverage("ranks", sum(asked.values()), seen, reason, why_absent(evidence)[1])


def _ranks_asked(measurement: Measurement, node: str, evidence: Evidence) -> int | None:
    """Returns None where nothing says how many ranks the node should have, as for a training log."""
    if node in evidence.ranks:
        return len(evidence.ranks[node]) - measurement.spare_gpus
    return None if measurement.probe_type.is_program else measurement.ranks


def _measured_ranks(measurement: Measurement, evidence: Evidence) -> dict[str, int]:
    """Returns, for each node that gave a verified figure, the most ranks that it had in such a trial."""
    ranks: dict[str, int] = {}
    for trial in evidence.trials_of(measurement):
        if any(series.verified and not series.faults for series in trial.flows.values()):
            for node in trial.start.nodes:
                ranks[node] = max(trial.start.ranks, ranks.get(node, 0))
    return ranks


def _hosts(
    asked: Sequence[str], seen: Container[str], evidence: Evidence, have_own_check: Container[str] = ()
) -> Coverage:
    absent = [node for node in asked if node not in seen]
    if not absent:
        return Coverage("hosts", len(asked), len(asked))
    unreported = [node for node in absent if node not in have_own_check]
    why, advice = why_absent(evidence)
    reason = f"there is no record of {listing(unreported or absent)}, because {why}"
    return Coverage("hosts", len(asked), len(asked) - len(absent), reason, advice, len(absent) - len(unreported))
