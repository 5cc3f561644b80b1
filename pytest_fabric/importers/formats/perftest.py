"""The text that ib_write_bw, ib_read_lat and the other perftest programs print."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.measurements import QUIET, Measurement
from pytest_fabric.checks.probes import MESSAGE
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import (
    Content,
    FileEvidence,
    LoggedTrial,
    Unreadable,
    scope_of,
)
from pytest_fabric.importers.text import (
    IS_NUMBER,
    add_note,
    quoted,
    rounding_range,
)

NAME = "perftest"

_CAVEAT = "perftest measures one port, and does not check the data"
_BANNER = r"\s*((?:RDMA_\w+|Send\w*|Atomic)(?: \w+){0,4}? (?:BW|Latency) Test)\s*$"
_HEADING = r"\s*#bytes\s+#"

_IS_BANNER = re.compile(_BANNER).match
_IS_HEADING = re.compile(_HEADING).match
_COLUMN = re.compile(r"#\w+|tps average|[^\s\[][^\[]{0,40}\[[^\]]{0,20}\]")
_ADDRESS = re.compile(r"(local|remote) address: LID (\w+)")
_FAILURE = re.compile(
    r"Completion with error|Failed status|Failed to |Couldn't |Unable to |Unexpected CM event|Did not get Message"
)
# Until 2024, perftest wrote MB for 2**20 bytes.
_BYTES_PER_SECOND = {"BW average[MB/sec]": 2**20, "BW average[MiB/sec]": 2**20, "BW average[Gb/sec]": 1e9 / 8}


@dataclass(frozen=True)
class PerftestRow:
    line: int
    size: int
    rate: float | None = None
    typical_seconds: float | None = None
    mean_seconds: float | None = None


@dataclass
class PerftestRun(Content):
    """One table of results."""

    test: str | None = None
    is_bidirectional: bool = False
    is_loopback: bool = False
    """Whether the addresses show that both ends are on one machine."""
    rows: list[PerftestRow] = field(default_factory=list)
    problem: str | None = None
    """Why the run did not finish."""
    headings: int = 1
    """How many headings the table has. It has two if client and server wrote to one file."""
    host: str | None = None

    def resolve_hosts(self, prefix_host: str | None) -> None:
        self.host = prefix_host

    def named_hosts(self) -> list[str]:
        return [self.host] if self.host else []

    def add_to(self, file: FileEvidence) -> None:
        file.add_run(NAME, self.line, self.problem, variables={})
        if self.is_loopback:
            client = server = self.host or file.node(self.line)
            file.add_note(self.line, "no check uses a run with both ends on one machine")
        elif ends := file.node_names.client_and_server(file.path):
            client, server = ends
        else:
            raise Unreadable("perftest does not name its two nodes. Add --node=CLIENT,SERVER", self.line)
        if _direction(self) != "one":
            file.add_note(self.line, "no check uses perftest's latency, or its sum of two directions")
        file.nodes |= {client, server}
        file.partial_trials += _trials(self, client, server)


class PerftestReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._runs: list[PerftestRun] = []
        self._run: PerftestRun | None = None
        self._columns: list[str] = []
        """The names in the run's heading, once that has been read."""
        self._is_table_closed = False
        """Whether a line of dashes has closed the table."""
        self._addresses: list[list[str]] = []

    def feed(self, number: int, line: str, is_whole: bool = True) -> None:
        if " Test" in line and (match := _IS_BANNER(line)):
            # Client and server may both have printed theirs before either's table.
            if self._run is None or self._columns or self._run.problem or self._run.test != match[1]:
                self._start(PerftestRun(number, match[1], "Bidirectional" in match[1]))
        elif "#bytes" in line and _IS_HEADING(line):
            self._heading(number, line, is_whole)
        elif (run := self._run) is None or not (text := line.strip()):
            return
        elif text.startswith(("-----", "*****")):
            self._is_table_closed = bool(run.rows)
        elif _FAILURE.match(text):
            if self._is_table_closed and not run.problem:
                add_note(self._notes, number, f"after a finished table of perftest: {quoted(text)}")
            else:
                run.problem = run.problem or quoted(text)
        elif self._columns:
            self._row(run, number, text, is_whole)
        elif match := _ADDRESS.match(text):
            self._addresses.append([match[1], match[2]])
        elif text.startswith("GID:") and self._addresses:
            self._addresses[-1].append(text)

    def finish(self) -> list[Content]:
        self._end()
        return list(self._runs)

    def _start(self, run: PerftestRun) -> PerftestRun:
        self._end()
        self._run, self._columns, self._addresses, self._is_table_closed = run, [], [], False
        self._runs.append(run)
        return run

    def _end(self) -> None:
        if (run := self._run) and not run.problem and not self._is_table_closed:
            where = f"after the row for {run.rows[-1].size} bytes" if run.rows else "before its first row"
            run.problem = f"the run is cut off {where}"

    def _heading(self, number: int, line: str, is_whole: bool) -> None:
        columns = [" ".join(name.split()) for name in _COLUMN.findall(line)]
        if is_whole and not {*_BYTES_PER_SECOND, "t_typical[usec]", "t_avg[usec]"} & set(columns):
            raise Unreadable("expected a column `BW average` in MB/sec or Gb/sec, or `t_avg` in usec", number)
        run = self._run
        if run and columns == self._columns and not run.rows and not run.problem:
            run.headings += 1
        elif run is None or (self._columns and columns != self._columns):
            run = self._start(PerftestRun(number))
        elif self._columns:
            # With --report-both one banner has several tables.
            addresses = self._addresses
            run = self._start(PerftestRun(number, run.test, run.is_bidirectional))
            self._addresses = addresses
        self._columns = columns
        run.is_loopback = _is_loopback(self._addresses)

    def _row(self, run: PerftestRun, number: int, text: str, is_whole: bool) -> None:
        words = text.split()
        numbers = sum(1 for word in words[:50] if IS_NUMBER(word))
        fits = numbers == len(words) == len(self._columns) and "." in words[-1] and "".join(words[:2]).isdecimal()
        if not is_whole and not (fits and len(words[-1].partition(".")[2]) >= (6 if self._unit() else 2)):
            return
        if not fits:
            if not self._is_table_closed and 2 * numbers > len(words):
                raise Unreadable(f"a damaged row of perftest: {quoted(text)}", number)
            return
        size, cells = int(words[0]), dict(zip(self._columns, words, strict=True))
        rate = None
        if unit := self._unit():
            rate = float(cells[unit]) * _BYTES_PER_SECOND[unit]
            if "MsgRate[Mpps]" in cells and not run.is_bidirectional:
                low, high = (each * _BYTES_PER_SECOND[unit] for each in rounding_range(cells[unit]))
                least, most = (each * 1e6 * size for each in rounding_range(cells["MsgRate[Mpps]"]))
                if low > most * 1.001 or high < least * 0.999:
                    raise Unreadable(f"{unit} is {cells[unit]}, which does not agree with the size and MsgRate", number)
        typical, mean = (
            float(cells[key]) / 1e6 if key in cells else None for key in ("t_typical[usec]", "t_avg[usec]")
        )
        if 0 in (typical, mean):
            raise Unreadable("a latency of zero: perftest could not find the CPU's clock rate", number)
        self._is_table_closed = False
        run.rows.append(PerftestRow(number, size, rate, typical, mean))

    def _unit(self) -> str | None:
        return next((name for name in self._columns if name in _BYTES_PER_SECOND), None)


def _is_loopback(addresses: list[list[str]]) -> bool:
    """Whether both ends have the same address. On Ethernet all LIDs are zero, and only the GID tells ports apart."""
    ports = {tuple(address[1:]) for address in addresses}
    has_both_ends = {address[0] for address in addresses} == {"local", "remote"}
    return has_both_ends and len(ports) == 1 and bool(re.search("[1-9a-f]", "".join(*ports)))


def _direction(run: PerftestRun) -> str:
    """Checks use only "one". A sum of both directions and a one-way latency are stored, but never judged."""
    test = (run.test or "").lower()
    if "latency" in test or any(row.rate is None for row in run.rows):
        return "latency"
    return "sum" if run.is_bidirectional else "one"


def _trials(run: PerftestRun, client: str, server: str) -> Iterator[LoggedTrial]:
    # Data goes from the client to the server, except in a read test.
    sender = server if "read" in (run.test or "").lower() else client
    nodes = tuple(sorted({client, server}))
    flow = str(Flow.between_nodes(nodes.index(sender), rail=0, together=False))
    between = "loopback" if run.is_loopback else "nodes"
    kind = Measurement(
        probe=MESSAGE.name, scope=scope_of(nodes), under=QUIET, between=between, direction=_direction(run), tool=NAME
    )
    for row in run.rows:
        measurement = kind.model_copy(update={"size": row.size})
        if seconds := row.size / row.rate if row.rate else row.mean_seconds:
            yield LoggedTrial(measurement, nodes, 1, row.line, {flow: [seconds]}, caveat=_CAVEAT)
        else:
            yield LoggedTrial(measurement, nodes, 1, row.line, problem="perftest measured a rate of zero")
    if run.problem:
        yield LoggedTrial(kind, nodes, 1, run.line, problem=run.problem)


FORMAT = Format("perftest", text=TextOutput(PerftestReader, opening=f"{_BANNER}|{_HEADING}"))
