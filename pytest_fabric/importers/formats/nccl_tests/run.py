"""One run of nccl-tests."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.checks.measurements import QUIET, WHOLE_GROUP, Measurement, bus_factor
from pytest_fabric.importers.model import CollectiveRun, Figures, Timing, Unreadable, caveat_of, scope_of
from pytest_fabric.importers.text import bounds, note
from pytest_fabric.node.settings import recorded_variables

CPU_TIME = "this run was made with -C 1, so its times are the CPU's and not the collective's; run it without"
_ONCE_COUNTED_PEERS_ONLY = (None, "all_gather", "reduce_scatter", "hypercube")


def operation(program: str) -> str | None:
    match = re.fullmatch(r"(?:.*[/\\])?([a-z][a-z0-9_]*?)_perf(?:_mpi)?(?:\.exe)?", program)
    return match and {"alltoall": "all_to_all"}.get(match[1], match[1])


def kept_variables(environment: dict[str, str]) -> dict[str, str]:
    return recorded_variables(environment)


def check_ranks(numbers: Sequence[int], groups: set[int], line: int) -> None:
    if len(groups) > 1:
        raise Unreadable(
            f"NCCL_TESTS_SPLIT divided these ranks into {len(groups)} groups, and the figures are of no one "
            "communicator; run it without",
            line,
        )
    for expected, number in enumerate(numbers):
        if number != expected:
            raise Unreadable(f"the list of ranks has rank {number} where rank {expected} belongs", line)


class Timings:
    """Makes a run's timings out of printed figures, and refuses those that contradict each other."""

    def __init__(self, run: CollectiveRun, unit: float = 1e-6) -> None:
        self._run = run
        self._unit = unit
        self._factor = (0.0, math.inf)

    def read(self, line: int, size: int, printed: Sequence[str], wrong: int | None) -> Timing:
        time, algbw, busbw = printed
        seconds = float(time) * self._unit
        if size and not seconds:
            raise Unreadable(f"{size} bytes are said to have taken no time", line)
        shortest, longest = (each * self._unit for each in bounds(time))
        least, most = size / longest / 1e9, size / shortest / 1e9 if shortest else math.inf
        low, high = bounds(algbw)
        rate = float(algbw) * 1e9
        if low > most or high < least:
            # Old all_gather and reduce_scatter, and hypercube still, leave a rank's own share out of algbw.
            share = 1 - 1 / max(len(self._run.ranks), 1)
            fits = algbw == busbw and low <= most * share and high >= least * share
            if not (fits and size and self._run.op in _ONCE_COUNTED_PEERS_ONLY):
                given = size / seconds / 1e9 if size else 0
                raise Unreadable(f"algbw is {algbw} GB/s, but the row's size and time give {given:.2f}", line)
            rate = size / seconds
        else:
            self._check_factor(line, (low, high), busbw)
        return Timing(seconds, rate, float(busbw) * 1e9, wrong)

    def _check_factor(self, line: int, algbw: tuple[float, float], busbw: str) -> None:
        """busbw is algbw times one factor throughout a run, and no collective's is above 2."""
        low, high = bounds(busbw)
        least = max(self._factor[0], low / algbw[1])
        most = min(self._factor[1], high / algbw[0] if algbw[0] else math.inf, 2)
        if least > most:
            raise Unreadable(f"busbw is {busbw} GB/s, which is out of step with algbw and the rest of the run", line)
        self._factor = least, most


def check_average(run: CollectiveRun, notes: list[str], line: int) -> None:
    rates = [each.busbw for row in run.rows for each in (row.out_of_place, row.in_place) if each]
    if not rates or run.average_busbw is None:
        return
    if not math.isclose(sum(rates) / len(rates), run.average_busbw, rel_tol=1e-3, abs_tol=1e7):
        run.doubt = "the rows do not give the printed average, so some were removed or changed"
        note(notes, line, run.doubt)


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
