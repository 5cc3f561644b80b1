"""The figures of a run of perftest."""

from collections.abc import Iterator

from pytest_fabric.checks.measurements import QUIET, Measurement, RailFlow
from pytest_fabric.importers.contents import PerftestRun
from pytest_fabric.importers.logged import Figures, scope_of

PERFTEST = "perftest"
_CAVEAT = "perftest reads one port, and checks no data"


def direction_of(run: PerftestRun) -> str:
    """No check asks for a sum of two directions, or a one-way latency. They are kept for the record."""
    test = (run.test or "").lower()
    if "latency" in test or any(row.rate is None for row in run.rows):
        return "latency"
    return "sum" if run.is_bidirectional else "one"


def perftest_figures(run: PerftestRun, client: str, server: str) -> Iterator[Figures]:
    # Data goes from the client to the server, but for a read.
    sender = server if "read" in (run.test or "").lower() else client
    nodes = tuple(sorted({client, server}))
    flow = str(RailFlow(nodes.index(sender), 0, False))
    between = "loopback" if run.is_loopback else "nodes"
    kind = Measurement(
        probe="message", scope=scope_of(nodes), under=QUIET, between=between, direction=direction_of(run), tool=PERFTEST
    )
    for row in run.rows:
        measurement = kind.model_copy(update={"size": row.size})
        if seconds := row.size / row.rate if row.rate else row.mean_seconds:
            yield Figures(measurement, nodes, 1, row.line, {flow: [seconds]}, caveat=_CAVEAT)
        else:
            yield Figures(measurement, nodes, 1, row.line, problem="perftest read zero")
    if run.problem:
        yield Figures(kind, nodes, 1, run.line, problem=run.problem)
