"""The output of perftest."""

import re
from collections.abc import Iterator

from pytest_fabric.checks.measurements import QUIET, Measurement, RailFlow
from pytest_fabric.importers.model import Content, Figures, PerftestRow, PerftestRun, Unreadable, scope_of
from pytest_fabric.importers.text import IS_NUMBER, Reader, bounds, note, quoted

_BANNER = r"\s*((?:RDMA_\w+|Send\w*|Atomic)(?: \w+){0,4}? (?:BW|Latency) Test)\s*$"
_HEADING = r"\s*#bytes\s+#"
OPENING = f"{_BANNER}|{_HEADING}"

_IS_BANNER = re.compile(_BANNER).match
_IS_HEADING = re.compile(_HEADING).match
_COLUMN = re.compile(r"#\w+|tps average|[^\s\[][^\[]{0,40}\[[^\]]{0,20}\]")
_ADDRESS = re.compile(r"(local|remote) address: LID (\w+)")
_FAILURE = re.compile(
    r"Completion with error|Failed status|Failed to |Couldn't |Unable to |Unexpected CM event|Did not get Message"
)
# Until 2024 it wrote MB for 2**20 bytes.
_BYTES_PER_SECOND = {"BW average[MB/sec]": 2**20, "BW average[MiB/sec]": 2**20, "BW average[Gb/sec]": 1e9 / 8}


class PerftestReader(Reader):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(notes)
        self._runs: list[PerftestRun] = []
        self._run: PerftestRun | None = None
        self._columns: list[str] = []
        """Empty until the run's heading."""
        self._is_ruled_off = False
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
            self._is_ruled_off = bool(run.rows)
        elif _FAILURE.match(text):
            if self._is_ruled_off and not run.problem:
                note(self._notes, number, f"after a finished table of perftest: {quoted(text)}")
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
        self._run, self._columns, self._addresses, self._is_ruled_off = run, [], [], False
        self._runs.append(run)
        return run

    def _end(self) -> None:
        if (run := self._run) and not run.problem and not self._is_ruled_off:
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
            if not self._is_ruled_off and 2 * numbers > len(words):
                raise Unreadable(f"a damaged row of perftest: {quoted(text)}", number)
            return
        size, cells = int(words[0]), dict(zip(self._columns, words, strict=True))
        rate = None
        if unit := self._unit():
            rate = float(cells[unit]) * _BYTES_PER_SECOND[unit]
            if "MsgRate[Mpps]" in cells and not run.is_bidirectional:
                low, high = (each * _BYTES_PER_SECOND[unit] for each in bounds(cells[unit]))
                least, most = (each * 1e6 * size for each in bounds(cells["MsgRate[Mpps]"]))
                if low > most * 1.001 or high < least * 0.999:
                    raise Unreadable(f"{unit} is {cells[unit]}, which the row's size and MsgRate do not give", number)
        typical, mean = (
            float(cells[key]) / 1e6 if key in cells else None for key in ("t_typical[usec]", "t_avg[usec]")
        )
        if 0 in (typical, mean):
            raise Unreadable("a latency of zero: perftest could not tell the CPU's clock rate", number)
        self._is_ruled_off = False
        run.rows.append(PerftestRow(number, size, rate, typical, mean))

    def _unit(self) -> str | None:
        return next((name for name in self._columns if name in _BYTES_PER_SECOND), None)


def _is_loopback(addresses: list[list[str]]) -> bool:
    """Every address is of one port. On Ethernet all LIDs are zero, and only the GID tells ports apart."""
    ports = {tuple(address[1:]) for address in addresses}
    has_both_ends = {address[0] for address in addresses} == {"local", "remote"}
    return has_both_ends and len(ports) == 1 and bool(re.search("[1-9a-f]", "".join(*ports)))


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
