"""One run of nccl-tests: what it holds, the checks that its figures agree, and its conversion to trials."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.checks.probes import COLLECTIVE, bus_factor
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.importers.model import (
    Content,
    FileEvidence,
    Hardware,
    LoggedDevice,
    LoggedTrial,
    Unreadable,
    caveat_of,
    gpus_by_node,
    scope_of,
)
from pytest_fabric.importers.text import (
    add_note,
    rounding_range,
)

NAME = "nccl-tests"
CPU_TIME = "this run was made with -C 1, so its times are the CPU's and not the collective's; run it without -C"

# Old versions of these leave a rank's own share out of algbw, and hypercube still does. None is an unnamed operation.
_MAY_OMIT_OWN_SHARE = (None, "all_gather", "reduce_scatter", "hypercube")
_PRINTED_PRECISION = 0.0051e9
_REDUCING = {"all_reduce", "reduce_scatter", "reduce"}


@dataclass(frozen=True)
class Timing:
    """The out-of-place or the in-place half of a row."""

    seconds: float
    algbw: float
    busbw: float
    wrong: int | None
    """How many elements were wrong, or None if the log does not say."""


@dataclass(frozen=True)
class CollectiveRow:
    line: int
    size: int
    out_of_place: Timing | None
    in_place: Timing | None
    variant: str = ""
    """The data type, reduction and root. A run may hold a size once for each, and again for each cycle."""


@dataclass
class CollectiveRun(Content):
    op: str | None = None
    """The collective as threshold files spell it, if the log names it."""
    ranks: list[LoggedDevice] = field(default_factory=list)
    """The list may be incomplete if the run is cut off before its table."""
    has_heading: bool = False
    """Whether the table began, which shows that the list of ranks is complete."""
    iterations: int | None = None
    rows: list[CollectiveRow] = field(default_factory=list)
    average_busbw: float | None = None
    wrong_data: str | None = None
    """What shows that the data was wrong, apart from the counts in complete rows."""
    problem: str | None = None
    """Why the run did not finish."""
    caveat: str | None = None
    """Set if the rows seem to have been edited."""
    variables: dict[str, str] = field(default_factory=dict)
    nccl: str | None = None

    def resolve_hosts(self, prefix_host: str | None) -> None:
        # The prefix names the host that printed the log, which need not be the host of any given rank.
        self.ranks = [rank.with_resolved_host() for rank in self.ranks]

    def named_hosts(self) -> list[str]:
        return [rank.host for rank in self.ranks if rank.host]

    def add_to(self, file: FileEvidence) -> None:
        file.add_run(NAME, self.line, self.problem, self.variables)
        if not (self.rows or self.has_heading):
            file.add_run_without_nodes(self.line, self.problem)
            return
        op = self.op or file.op
        if op is None:
            fitting = _fitting_operations(self) if self.ranks and self.rows else []
            options = " or ".join(f"--op={each}" for each in fitting or ["OP"])
            raise Unreadable(f"the log does not name its collective. Add {options}", self.line)
        if op not in OPERATIONS:
            file.add_note(self.line, f"threshold files have no check for {op}")
        default_node = file.default_node(self.ranks, self.line)
        file.waves.append(list(collective_trials(self, op, default_node)))
        for node, gpus in gpus_by_node(self.ranks, default_node).items():
            inventory = Inventory(gpus=gpus, gpus_observed=False, ports_observed=False, nccl=self.nccl)
            file.add_hardware(node, Hardware(self.line, NAME, inventory))


def operation(program: str) -> str | None:
    """The collective that a program such as all_reduce_perf runs."""
    match = re.fullmatch(r"(?:.*[/\\])?([a-z][a-z0-9_]*?)_perf(?:_mpi)?(?:\.exe)?", program)
    return match and {"alltoall": "all_to_all"}.get(match[1], match[1])


def nccl_version(code: int) -> str:
    """Spells out NCCL's version code: 2804 is 2.8.4, and 20906 is 2.9.6."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def check_ranks(numbers: Sequence[int], groups: set[int], line: int) -> None:
    if len(groups) > 1:
        raise Unreadable(
            f"NCCL_TESTS_SPLIT divided these ranks into {len(groups)} groups, so the figures are not those of one "
            "communicator; run it without NCCL_TESTS_SPLIT",
            line,
        )
    for expected, number in enumerate(numbers):
        if number != expected:
            raise Unreadable(f"the list of ranks has rank {number} where rank {expected} belongs", line)


class TimingChecker:
    """Turns a row's printed time, algbw and busbw into a `Timing`, and refuses figures that contradict each other."""

    def __init__(self, run: CollectiveRun, unit: float = 1e-6) -> None:
        self._run = run
        self._unit = unit
        self._factor = (0.0, math.inf)
        """The range of busbw / algbw that all rows so far allow."""

    def read(self, line: int, size: int, printed: Sequence[str], wrong: int | None) -> Timing:
        time, algbw, busbw = printed
        seconds = float(time) * self._unit
        if size and not seconds:
            raise Unreadable(f"the row says that {size} bytes took no time", line)
        shortest, longest = (each * self._unit for each in rounding_range(time))
        least, most = size / longest / 1e9, size / shortest / 1e9 if shortest else math.inf
        low, high = rounding_range(algbw)
        rate = float(algbw) * 1e9
        if low > most or high < least:
            share = 1 - 1 / max(len(self._run.ranks), 1)
            fits = algbw == busbw and low <= most * share and high >= least * share
            if not (fits and size and self._run.op in _MAY_OMIT_OWN_SHARE):
                given = size / seconds / 1e9 if size else 0
                raise Unreadable(f"algbw is {algbw} GB/s, but the row's size and time give {given:.2f}", line)
            rate = size / seconds
        else:
            self._check_factor(line, (low, high), busbw)
        return Timing(seconds, rate, float(busbw) * 1e9, wrong)

    def _check_factor(self, line: int, algbw: tuple[float, float], busbw: str) -> None:
        """Within a run, busbw is algbw times one fixed factor. No collective has a factor above 2."""
        low, high = rounding_range(busbw)
        least = max(self._factor[0], low / algbw[1])
        most = min(self._factor[1], high / algbw[0] if algbw[0] else math.inf, 2)
        if least > most:
            raise Unreadable(f"busbw is {busbw} GB/s, which does not agree with algbw and the other rows", line)
        self._factor = least, most


def check_average(run: CollectiveRun, notes: list[str], line: int) -> None:
    """Gives the run a caveat if its rows do not give the average that it printed."""
    rates = [each.busbw for row in run.rows for each in (row.out_of_place, row.in_place) if each]
    if not rates or run.average_busbw is None:
        return
    if not math.isclose(sum(rates) / len(rates), run.average_busbw, rel_tol=1e-3, abs_tol=1e7):
        run.caveat = "the rows do not give the printed average, so some were removed or changed"
        add_note(notes, line, run.caveat)


def _fitting_operations(run: CollectiveRun) -> list[str]:
    """The collectives that could have printed these rows, judged by busbw / algbw and by the redop column."""
    timings = [timing for row in run.rows for timing in (row.out_of_place, row.in_place) if timing]

    def fits(factor: float) -> bool:
        return all(abs(each.busbw - each.algbw * factor) <= _PRINTED_PRECISION * (1 + factor) for each in timings)

    fitting = [op for op in OPERATIONS if fits(bus_factor(op, len(run.ranks)))]
    return fitting if run.op else [op for op in fitting if all(_has_columns(op, row.variant) for row in run.rows)]


def _has_columns(op: str, variant: str) -> bool:
    """Only redop is compared, as some versions print a root for all_gather. Some print a redop for sendrecv too."""
    has_reduction = any(label.isalpha() and label != "none" for label in variant.split()[1:])
    return op == "sendrecv" or has_reduction == (op in _REDUCING)


def collective_trials(run: CollectiveRun, op: str, default_node: str) -> Iterator[LoggedTrial]:
    """Yields a trial for each half of each row, and one without a size for each half if the run did not finish.

    `default_node` is the node of the ranks whose host the log does not give.
    """
    nodes, ranks = _nodes_and_ranks(run, default_node)
    if op in OPERATIONS and op not in (fitting := _fitting_operations(run)):
        instead = f"They fit {', '.join(fitting)}" if fitting else "Are some `Rank` lines missing?"
        raise Unreadable(f"its rows are not those of {op} on {len(run.ranks)} ranks. {instead}", run.line)
    kind = Measurement(probe=COLLECTIVE.name, scope=scope_of(nodes), under=QUIET, op=op, tool=NAME)
    fault = _wrong_data(run)
    for in_place in (False, True):
        for row in run.rows:
            if row.size and (timing := row.in_place if in_place else row.out_of_place):
                measurement = kind.model_copy(update={"size": row.size, "in_place": in_place})
                unchecked = "the data was not checked" if timing.wrong is None else None
                caveat = caveat_of(unchecked, run.caveat, run.problem)
                flows = {WHOLE_GROUP: [timing.seconds]}
                yield LoggedTrial(measurement, nodes, ranks, row.line, flows, run.iterations or 1, fault, caveat)
        if run.problem:
            sizeless = kind.model_copy(update={"in_place": in_place})
            flows = {WHOLE_GROUP: []} if fault else {}
            yield LoggedTrial(sizeless, nodes, ranks, run.line, flows, fault=fault, problem=run.problem)


def _nodes_and_ranks(run: CollectiveRun, default_node: str) -> tuple[tuple[str, ...], int]:
    hosts = Counter(rank.host or default_node for rank in run.ranks)
    if len(set(hosts.values())) != 1:
        shares = ", ".join(f"{count} on {host}" for host, count in list(hosts.items())[:8]) or "none"
        raise Unreadable(f"the run must have the same number of ranks on each node, but it lists {shares}", run.line)
    # An old log gives only the bus, which the GPUs of a virtual machine can share.
    placed = [rank for rank in run.ranks if rank.host is None or ":" in (rank.bus_id or "")]
    if len(set(placed)) < len(placed):
        raise Unreadable("two ranks are on one GPU, or on two nodes of one name", run.line)
    return tuple(hosts), hosts.total() // len(hosts)


def _wrong_data(run: CollectiveRun) -> str | None:
    """Wrong data at any size, in place or out of place, fails every figure of the run."""
    for row in run.rows:
        for timing in (row.out_of_place, row.in_place):
            if timing and timing.wrong:
                return f"wrong data: #wrong is {timing.wrong:,} at {row.size:,} B (line {row.line})"
    return f"wrong data: {run.wrong_data}" if run.wrong_data else None
