"""The figures of a run of nccl-tests."""

from collections import Counter
from collections.abc import Iterator

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.checks.measurements import QUIET, WHOLE_GROUP, Measurement, bus_factor
from pytest_fabric.importers.contents import CollectiveRun, Unreadable
from pytest_fabric.importers.logged import Figures, caveat_of, scope_of

NCCL_TESTS = "nccl-tests"
_PRINTED_PRECISION = 0.0051e9
_REDUCING = {"all_reduce", "reduce_scatter", "reduce"}


def fitting_operations(run: CollectiveRun) -> list[str]:
    """Those whose ratio of busbw to algbw the log shows on the ranks that it lists, and whose columns it has."""
    timings = [timing for row in run.rows for timing in (row.out_of_place, row.in_place) if timing]

    def fits(factor: float) -> bool:
        return all(abs(each.busbw - each.algbw * factor) <= _PRINTED_PRECISION * (1 + factor) for each in timings)

    fitting = [op for op in OPERATIONS if fits(bus_factor(op, len(run.ranks)))]
    return fitting if run.op else [op for op in fitting if all(_has_columns(op, row.variant) for row in run.rows)]


def _has_columns(op: str, variant: str) -> bool:
    """The root tells nothing: some versions print one for all_gather. sendrecv prints a reduction in some."""
    has_reduction = any(label.isalpha() and label != "none" for label in variant.split()[1:])
    return op == "sendrecv" or has_reduction == (op in _REDUCING)


def collective_figures(run: CollectiveRun, op: str, unnamed: str) -> Iterator[Figures]:
    """`unnamed` is the node of ranks whose host the log does not give."""
    nodes, ranks = _group(run, unnamed)
    if op in OPERATIONS and op not in (fitting := fitting_operations(run)):
        instead = f"They fit {', '.join(fitting)}" if fitting else "Are some `Rank` lines missing?"
        raise Unreadable(f"its rows are not those of {op} on {len(run.ranks)} ranks. {instead}", run.line)
    kind = Measurement(probe="collective", scope=scope_of(nodes), under=QUIET, op=op, tool=NCCL_TESTS)
    fault = _wrong_data(run)
    for in_place in (False, True):
        for row in run.rows:
            if row.size and (timing := row.in_place if in_place else row.out_of_place):
                measurement = kind.model_copy(update={"size": row.size, "in_place": in_place})
                caveat = caveat_of("the data was not checked" * (timing.wrong is None), run.doubt, run.problem)
                flows = {WHOLE_GROUP: [timing.seconds]}
                yield Figures(measurement, nodes, ranks, row.line, flows, run.iterations or 1, fault, caveat)
        if run.problem:
            sizeless = kind.model_copy(update={"in_place": in_place})
            flows = {WHOLE_GROUP: []} if fault else {}
            yield Figures(sizeless, nodes, ranks, run.line, flows, fault=fault, problem=run.problem)


def _group(run: CollectiveRun, unnamed: str) -> tuple[tuple[str, ...], int]:
    hosts = Counter(rank.host or unnamed for rank in run.ranks)
    if len(set(hosts.values())) != 1:
        shares = ", ".join(f"{count} on {host}" for host, count in list(hosts.items())[:8]) or "none"
        raise Unreadable(f"the run must list as many ranks on each node, and lists {shares}", run.line)
    # An old log gives only the bus, which the GPUs of a virtual machine can share.
    placed = [rank for rank in run.ranks if rank.host is None or ":" in (rank.bus_id or "")]
    if len(set(placed)) < len(placed):
        raise Unreadable("two ranks are on one GPU, or on two nodes of one name", run.line)
    return tuple(hosts), hosts.total() // len(hosts)


def _wrong_data(run: CollectiveRun) -> str | None:
    """At any size and in either column, it spoils the whole run."""
    for row in run.rows:
        for timing in (row.out_of_place, row.in_place):
            if timing and timing.wrong:
                return f"wrong data: #wrong is {timing.wrong:,} at {row.size:,} B (line {row.line})"
    return f"wrong data: {run.wrong_data}" if run.wrong_data else None
