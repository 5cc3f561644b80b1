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
from pytest_fabric.importers.nodes import is_same_host
from pytest_fabric.importers.text import (
    IS_NUMBER,
    add_note,
    quoted,
    rounding_range,
)

NAME = "perftest"

_CAVEAT = "perftest measures one port, and does not check the data"
_BANNER = r"\s*((?:RDMA_\w+|Send\w*|Atomic)(?: \w+){0,4}? (?:BW|Latency) Test)\s*$"
_HEADING = r"\s*(?:\\?#bytes\s+\\?#|bytes\s+#?iterations\s)"
_PROGRAM = r"ib_(?:write|read|send|atomic)_(?:bw|lat)"
_ASSUMED_NODES = (
    "perftest does not name its nodes, so `client` and `server` are assumed to be two machines. "
    "Name them with --node=CLIENT,SERVER"
)
_WHY_UNUSED = {
    "latency": "no check uses perftest's latency",
    "sum": "no check uses a run with -b, whose figure is the sum of both directions",
    "unknown": "no check uses this table. Without its banner or command line, it could be the sum of both directions",
}
_LARGEST_SWEPT_SIZE = 2**23
_SHORT_WITH_VALUE = "wypdimsntuSxcqIoMrQAlDfBTLEJjKkXW"
_LONG_WITH_VALUE = re.compile(
    r"--(?:port|ib-dev|ib-port|mtu|size|iters|[rt]x-depth|qp|qp-timeout|sl|gid-index|connection|inline_size|outs|tos"
    r"|cq-mod|post_list|duration|margin|output|tclass|pkey_index|use_cuda|use_cuda_bus_id|use_rocm|bind_source_ip)"
).fullmatch
_IS_OWN_ADDRESS = re.compile(
    r"localhost(?:\.localdomain)?|127(?:\.\d+){3}|0\.0\.0\.0|::1|\$\(hostname\)|`hostname`|\$\{?HOSTNAME\}?"
).fullmatch
_IS_NAME = re.compile(r"[A-Za-z][\w.-]*").fullmatch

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
    is_cut_off: bool = False
    """Whether the table has no closing rule, as with --run_infinitely. Its whole rows still count."""
    is_reversed: bool = False
    """Whether --reversed made the server the sender."""
    peer: str | None = None
    """The server, as the command line names it."""
    last_banner_line: int = 0
    """For a table without a banner, where the last banner above it is. A command above that is another run's."""

    def resolve_hosts(self, prefix_host: str | None) -> None:
        self.host = prefix_host
        uses = self.command.invocations(_PROGRAM) if self.command and self.command.line > self.last_banner_line else []
        if len({each.program for each in uses}) != 1:
            return
        _, verb, kind = uses[0].program.split("_")
        named = f"{verb} {'BW' if kind == 'bw' else 'Latency'}".lower()
        if self.test and not all(word in self.test.lower() for word in named.split()):
            return  # The command belongs to an earlier output.
        options = [_read_arguments(each.arguments) for each in uses]
        flags = {flag for each, _ in options for flag in each}
        if self.test is None:
            self.test, self.is_bidirectional = named, bool(flags & {"-b", "--bidirectional"})
        self.is_reversed = "--reversed" in flags
        peers = {peer for _, peer in options if peer}
        self.peer = peers.pop() if len(peers) == 1 else None
        client = self.host or (self.command.host if self.command else None)
        if self.peer and (_IS_OWN_ADDRESS(self.peer) or (client and is_same_host(client, self.peer))):
            self.is_loopback = True

    def named_hosts(self) -> list[str]:
        return [self.host] if self.host else []

    def prompt_hosts(self) -> list[str]:
        return super().prompt_hosts() if self.is_loopback else list(self._ends_in_command() or ())

    def add_to(self, file: FileEvidence) -> None:
        file.add_run(NAME, self.line, self.problem, variables={})
        if self.is_loopback:
            client = server = file.node_of(self, self.host)
            file.add_note(self.line, "no check uses a run with both ends on one machine")
        else:
            client, server = self._client_and_server(file)
        if (direction := _direction(self)) != "one":
            file.add_note(self.line, _WHY_UNUSED[direction])
        if self.is_cut_off and not self.problem:
            file.add_note(self.line, "the table has no closing rule, so only the rows that it has count")
        file.nodes |= {client, server}
        file.partial_trials += _trials(self, client, server)

    def _ends_in_command(self) -> tuple[str, str] | None:
        """An address does not name the server: it cannot be matched with that node's name in other output."""
        client = self.host or (self.command.host if self.command else None)
        return (client, self.peer) if client and self.peer and _IS_NAME(self.peer) else None

    def _client_and_server(self, file: FileEvidence) -> tuple[str, str]:
        names = file.node_names
        ends = names.from_option(file.path)
        if not ends and (in_command := self._ends_in_command()) and all(map(names.is_named, in_command)):
            ends = [names.canonical(end) for end in in_command]
        if not ends and not names.has_names:
            file.add_note(self.line, _ASSUMED_NODES)
            return "client", "server"
        if not len(ends) == len(set(ends)) == 2:
            raise Unreadable("perftest does not name its two nodes. Add --node=CLIENT,SERVER", self.line)
        return ends[0], ends[1]


def _read_arguments(words: list[str]) -> tuple[set[str], str | None]:
    """Returns the options of a perftest command, and the server that it names."""
    flags, peer, is_value = set(), None, False
    for word in words:
        if is_value:
            is_value = False
        elif word.startswith("--"):
            flags.add("--bidirectional" if len(word) > 4 and "--bidirectional".startswith(word) else word)
            is_value = bool(_LONG_WITH_VALUE(word))
        elif word.startswith("-"):
            # Short options can be joined, as in -Fb. The first that takes a value ends them.
            letters = re.match(rf"-([^{_SHORT_WITH_VALUE}]*)(.?)(.*)", word)
            assert letters
            flags |= {f"-{letter}" for letter in letters[1]}
            is_value = bool(letters[2]) and not letters[3]
        else:
            peer = word
    return flags, peer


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
        self._banners = 0
        """How many banners no table has followed yet."""
        self._last_banner_line = 0

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if " Test" in line and (match := _IS_BANNER(line)):
            # Client and server may both have printed theirs before either's table.
            if self._run is None or self._columns or self._run.problem or self._run.test != match[1]:
                self._start(PerftestRun(number, match[1], "Bidirectional" in match[1]))
            self._banners, self._last_banner_line = self._banners + 1, number
        elif "bytes" in line and _IS_HEADING(line):
            self._heading(number, line, is_whole)
        elif (run := self._run) is None or not (text := line.strip().removeprefix("^C").strip()):
            return False
        elif text.startswith(("-----", "*****")):
            self._is_table_closed = bool(run.rows)
        elif _FAILURE.match(text):
            if self._is_table_closed and not run.problem:
                add_note(self._notes, number, f"after a finished table of perftest: {quoted(text)}")
            else:
                run.problem = run.problem or quoted(text)
        elif self._columns:
            return self._row(run, number, text, is_whole)
        elif match := _ADDRESS.match(text):
            self._addresses.append([match[1], match[2]])
        elif text.startswith("GID:") and self._addresses:
            self._addresses[-1].append(text)
        else:
            return ":" in text  # The settings between the banner and the table.
        return True

    def finish(self) -> list[Content]:
        self._end()
        return list(self._runs)

    def _start(self, run: PerftestRun) -> PerftestRun:
        self._end()
        self._run, self._columns, self._addresses, self._is_table_closed = run, [], [], False
        self._runs.append(run)
        self._banners = 0
        return run

    def _end(self) -> None:
        if (run := self._run) and not run.problem and not self._is_table_closed:
            run.is_cut_off = True
            run.problem = None if run.rows else "the run is cut off before its first row"

    def _heading(self, number: int, line: str, is_whole: bool) -> None:
        line = re.sub(r"(?:\\?#|\b)(bytes|iterations)\b", r"#\1", line)
        columns = [" ".join(name.split()) for name in _COLUMN.findall(line)]
        if is_whole and not {*_BYTES_PER_SECOND, "t_typical[usec]", "t_avg[usec]"} & set(columns):
            raise Unreadable("expected a column `BW average` in MB/sec or Gb/sec, or `t_avg` in usec", number)
        run = self._run
        if run and columns == self._columns and not run.rows and not run.problem:
            run.headings += 1
        elif run is None or (
            self._columns and (columns != self._columns or not (self._banners or run.is_bidirectional))
        ):
            run = self._start(PerftestRun(number, last_banner_line=self._last_banner_line))
        elif self._columns:
            # With --report-both one banner has several tables. So has a file with the client's and the server's output.
            addresses, banners = self._addresses, self._banners
            run = self._start(PerftestRun(number, run.test, run.is_bidirectional))
            self._addresses, self._banners = addresses, banners
        self._columns, self._banners = columns, max(self._banners - 1, 0)
        run.is_loopback = _is_loopback(self._addresses)

    def _row(self, run: PerftestRun, number: int, text: str, is_whole: bool) -> bool:
        words = text.split()
        numbers = sum(1 for word in words[:50] if IS_NUMBER(word))
        fits = numbers == len(words) == len(self._columns) and "." in words[-1] and "".join(words[:2]).isdecimal()
        if not is_whole and not (fits and len(words[-1].partition(".")[2]) >= (6 if self._unit() else 2)):
            return False
        if not fits:
            if not self._is_table_closed and 2 * numbers > len(words):
                raise Unreadable(f"a damaged row of perftest: {quoted(text)}", number)
            return False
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
        return True

    def _unit(self) -> str | None:
        return next((name for name in self._columns if name in _BYTES_PER_SECOND), None)


def _is_loopback(addresses: list[list[str]]) -> bool:
    """Whether both ends have the same address. On Ethernet all LIDs are zero, and only the GID tells ports apart."""
    ports = {tuple(address[1:]) for address in addresses}
    has_both_ends = {address[0] for address in addresses} == {"local", "remote"}
    return has_both_ends and len(ports) == 1 and bool(re.search("[1-9a-f]", "".join(*ports)))


def _direction(run: PerftestRun) -> str:
    """Checks use only "one". The other kinds of figure are stored, but never judged."""
    test = (run.test or "").lower()
    if "latency" in test or any(row.rate is None for row in run.rows):
        return "latency"
    return "sum" if run.is_bidirectional else "one" if run.test else "unknown"


def _trials(run: PerftestRun, client: str, server: str) -> Iterator[LoggedTrial]:
    # Data goes from the client to the server, except in a read test.
    sender = server if ("read" in (run.test or "").lower()) != run.is_reversed else client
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
    elif run.is_cut_off and len(sizes := {row.size for row in run.rows}) > 1:
        # With -a, perftest doubles the size up to 8 MiB. Another run must not hide that this one stopped.
        problem, size = f"the run is cut off after the row for {max(sizes)} bytes", 2 * max(sizes)
        while size <= _LARGEST_SWEPT_SIZE:
            yield LoggedTrial(kind.model_copy(update={"size": size}), nodes, 1, run.line, problem=problem)
            size *= 2


FORMAT = Format("perftest", text=TextOutput(PerftestReader, opening=f"{_BANNER}|{_HEADING}"))
