"""One run of nccl-tests: what it holds, the checks that its figures agree, and its conversion to trials."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.checks.probes import COLLECTIVE
from pytest_fabric.evidence.imported import ALONE_CAUSE
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.records import NcclChannel
from pytest_fabric.importers.formats.nccl_tests.operations import (
    fitting_operations,
    has_bus_factor_of,
    operation,
    operation_in_file_name,
)
from pytest_fabric.importers.formats.nccl_tests.placement import (
    NO_RANK_LINES,
    hosts_in_command,
    invocation_of,
    unlisted_ranks,
)
from pytest_fabric.importers.formats.nccl_tests.rows import CollectiveRow, Timing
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
from pytest_fabric.text import counted

NAME = "nccl-tests"
RAN_ALONE = f"each process ran alone as rank 0, so the ranks never met. {ALONE_CAUSE}"
CPU_TIME = "this run was made with -C 1, so its times are the CPU's and not the collective's; run it without -C"

# Old versions of these leave a rank's own share out of algbw, and hypercube still does. None is an unnamed operation.
_MAY_OMIT_OWN_SHARE = (None, "all_gather", "reduce_scatter", "hypercube")
_OVER_SOCKETS = "NCCL used TCP sockets between the nodes, and not RDMA"


@dataclass
class CollectiveRun(Content):
    op: str | None = None
    """The collective as threshold files spell it, if the log names it."""
    ranks: list[LoggedDevice] = field(default_factory=list)
    """The list may be incomplete if the run is cut off before its table."""
    has_heading: bool = False
    """Whether the table began, which shows that the list of ranks is complete."""
    may_lack_ranks: bool = False
    """Whether a line such as `...` follows a `Rank` line."""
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
    channels: dict[int, list[NcclChannel]] = field(default_factory=dict)
    """By rank, its paths to other nodes. A rank is left out if NCCL's debug lines show none of its connections."""

    def resolve_hosts(self, prefix_host: str | None) -> None:
        # The prefix names the host that printed the log, which need not be the host of any given rank.
        self.ranks = [rank.with_resolved_host() for rank in self.ranks]

    def named_hosts(self) -> list[str]:
        in_command = None if self.ranks else hosts_in_command(self)
        return in_command[0] if in_command else [rank.host for rank in self.ranks if rank.host]

    def add_to(self, file: FileEvidence) -> None:
        file.add_run(NAME, self.line, self.problem, self.variables)
        if not (self.rows or (self.has_heading and self.ranks)):
            file.add_run_without_nodes(self.line, self.problem)
            return
        run = self if self.ranks else self._with_unlisted_ranks(file)
        _refuse_repeated_gpus([rank for rank in run.ranks if rank.host is None], self.line)
        run = replace(run, ranks=file.placed(self, run.ranks))
        op = self.op or run._unnamed_operation(file)
        # For most collectives, the ratio of busbw to algbw shows whether ranks are missing.
        if self.may_lack_ranks and op in OPERATIONS and has_bus_factor_of(op, self.rows, 2 * len(run.ranks)):
            raise Unreadable(
                "the list of ranks was shortened, so some nodes may be missing. Ask for all of it", self.line
            )
        file.operations.add(op)
        file.waves.append(list(collective_trials(run, op, default_node="")))
        for node, gpus in gpus_by_node(run.ranks).items():
            inventory = Inventory(gpus=gpus, gpus_observed=False, ports_observed=False, nccl=self.nccl)
            file.add_hardware(node, Hardware(self.line, NAME, inventory))
        if op not in OPERATIONS:
            file.add_note(self.line, f"threshold files have no check for {op}")
        if len(run.ranks) == 1:
            file.add_note(self.line, f"the run has one rank, so it moved no data. {ALONE_CAUSE}")
        if len(judged := _judged_rows(run.rows)) < len(run.rows):
            file.add_note(self.line, f"the run has several data types or reductions. Checks use `{_label(judged[0])}`")
        if _used_sockets(run):
            file.add_note(self.line, _OVER_SOCKETS)

    def _with_unlisted_ranks(self, file: FileEvidence) -> "CollectiveRun":
        def fits(ranks: int) -> bool:
            if self.op:
                return ranks > 1 and has_bus_factor_of(self.op, self.rows, ranks)
            return ranks > 1 and bool(fitting_operations(self.rows, ranks))

        ranks, source = unlisted_ranks(self, file, fits)
        remark = f"the log has no `Rank` lines, so its {counted(len(ranks), 'rank')} and their nodes come from {source}"
        file.add_note(self.line, remark)
        return replace(self, ranks=ranks, caveat=caveat_of(self.caveat, remark))

    def _unnamed_operation(self, file: FileEvidence) -> str:
        """Returns the collective that fits the rows. If several do, the command line, file name or --op chooses."""
        fitting, given = fitting_operations(self.rows, len(self.ranks)), file.options.op
        invocation = invocation_of(self)
        in_command = operation(invocation.program) if invocation else None
        if in_command and in_command not in OPERATIONS:
            return in_command
        clues = {
            "its columns": fitting[0] if len(fitting) == 1 else None,
            "its command line": in_command,
            "its file's name": operation_in_file_name(file.path.name),
            "--op": given,
        }
        clue, op = next(((clue, op) for clue, op in clues.items() if op in fitting), (None, None))
        ranks = counted(len(self.ranks), "rank")
        instead = f"They fit {', '.join(fitting)}" if fitting else "Are some `Rank` lines missing?"
        not_given = Unreadable(
            f"its rows are not those of {given or 'any collective'} on {ranks}. {instead}", self.line
        )
        if op is None:
            if len(self.ranks) == 1 and fitting:
                return fitting[0]  # One rank's figures meet no limit, so a wrong guess cannot give a pass.
            if given or not fitting:
                raise not_given
            options = " or ".join(f"--op={each}" for each in fitting if each in OPERATIONS)
            raise Unreadable(
                f"the log does not name its collective. Add {options}, or put that in the file's name", self.line
            )
        if given and op != given:
            by_clue = Unreadable(f"it is {op}, by {clue}, and no log is the {given} of --op", self.line)
            file.against_op.append(by_clue if given in fitting else not_given)
        if clue != "--op" and op != given:
            file.add_note(self.line, f"it is read as {op}, by {clue}")
        return op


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
    if list(numbers).count(0) > 1:
        raise Unreadable(RAN_ALONE, line)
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


def collective_trials(run: CollectiveRun, op: str, default_node: str) -> Iterator[LoggedTrial]:
    """Yields a trial for each half of each row, and one without a size for each half if the run did not finish.

    `default_node` is the node of the ranks whose host the log does not give.
    """
    nodes, ranks = _nodes_and_ranks(run, default_node)
    if op in OPERATIONS and not has_bus_factor_of(op, run.rows, len(run.ranks)):
        fitting = fitting_operations(run.rows, len(run.ranks))
        instead = f"They fit {', '.join(fitting)}" if fitting else "Are some `Rank` lines missing?"
        raise Unreadable(f"its rows are not those of {op} on {len(run.ranks)} ranks. {instead}", run.line)
    kind = Measurement(probe=COLLECTIVE.name, scope=scope_of(nodes), under=QUIET, op=op, tool=NAME)
    fault, channels = _wrong_data(run), _channels_by_local_rank(run, default_node)
    sockets, rows = _OVER_SOCKETS if _used_sockets(run) else None, _judged_rows(run.rows)
    for in_place in (False, True):
        for row in rows:
            if row.size and (timing := row.in_place if in_place else row.out_of_place):
                measurement = kind.model_copy(update={"size": row.size, "in_place": in_place})
                unchecked = "the data was not checked" if timing.wrong is None else None
                variant = None if row.is_sum and row.data_type in ("float", "") else f"the run used `{_label(row)}`"
                caveat = caveat_of(unchecked, variant, sockets, run.caveat, run.problem)
                flows, repeats = {WHOLE_GROUP: [timing.seconds]}, run.iterations or 1
                yield LoggedTrial(measurement, nodes, ranks, row.line, flows, repeats, fault, caveat, channels=channels)
                channels = {}
        if run.problem:
            sizeless = kind.model_copy(update={"in_place": in_place})
            flows = {WHOLE_GROUP: []} if fault else {}
            yield LoggedTrial(sizeless, nodes, ranks, run.line, flows, fault=fault, problem=run.problem)


def _judged_rows(rows: list[CollectiveRow]) -> list[CollectiveRow]:
    """Keeps the rows of float and sum if the run has others too. Limits are set for those, and `prod` is slower."""
    rows = [row for row in rows if row.is_sum] or rows
    return [row for row in rows if row.data_type == "float"] or rows


def _label(row: CollectiveRow) -> str:
    return row.data_type if row.redop in (None, "none") else f"{row.data_type} {row.redop}"


def _used_sockets(run: CollectiveRun) -> bool:
    return any(channel.transport == "Socket" for channels in run.channels.values() for channel in channels)


def _channels_by_local_rank(run: CollectiveRun, default_node: str) -> dict[tuple[str, int], list[NcclChannel]]:
    found = {}
    local_ranks: Counter[str] = Counter()
    for number, rank in enumerate(run.ranks):
        node = rank.host or default_node
        if number in run.channels:
            found[node, local_ranks[node]] = run.channels[number]
        local_ranks[node] += 1
    return found if len(local_ranks) > 1 else {}


def _nodes_and_ranks(run: CollectiveRun, default_node: str) -> tuple[tuple[str, ...], int]:
    if not run.ranks:
        raise Unreadable(NO_RANK_LINES, run.line)
    hosts = Counter(rank.host or default_node for rank in run.ranks)
    if len(set(hosts.values())) != 1:
        shares = ", ".join(f"{count} on {host}" for host, count in list(hosts.items())[:8])
        raise Unreadable(f"the run must have the same number of ranks on each node, but it lists {shares}", run.line)
    # An old log gives only the bus, which the GPUs of a virtual machine can share.
    _refuse_repeated_gpus([rank for rank in run.ranks if rank.host is None or ":" in (rank.bus_id or "")], run.line)
    return tuple(hosts), hosts.total() // len(hosts)


def _refuse_repeated_gpus(ranks: Sequence[LoggedDevice], line: int) -> None:
    if twice := next((rank for rank, times in Counter(ranks).items() if times > 1), None):
        where = f"{twice.host or 'localhost'} has device {twice.index} twice"
        raise Unreadable(f"two ranks are on one GPU, or on two nodes of one name: {where}", line)


def _wrong_data(run: CollectiveRun) -> str | None:
    """Wrong data at any size, in place or out of place, fails every figure of the run."""
    for row in run.rows:
        for timing in (row.out_of_place, row.in_place):
            if timing and timing.wrong:
                return f"wrong data: #wrong is {timing.wrong:,} at {row.size:,} B (line {row.line})"
    return f"wrong data: {run.wrong_data}" if run.wrong_data else None
