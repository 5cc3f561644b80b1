"""The types that all formats share: what a reader returns, and the evidence that it is converted to.

Values are in bytes, seconds and bytes per second. A `line` counts from 1.
"""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.scopes import Scope
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Gpu, Inventory

_DEFAULT_NODE = "node"
_PLACEHOLDER = re.compile(r"\{(file|folder)\}")


class Unreadable(Exception):
    """The text is in no known format, or is damaged at `line`."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Content(ABC):
    """One run of a benchmark, one job's log or one hardware dump, as a reader found it."""

    line: int
    """Where it starts in its file."""

    @abstractmethod
    def add_to(self, file: "FileEvidence") -> None:
        """Converts it to evidence. Raises Unreadable if it cannot be used."""

    def resolve_hosts(self, prefix_host: str | None) -> None:  # noqa: B027 - not every tool's output is about a host
        """Called once after reading, with the host that pdsh or clush wrote before each line, if there is one."""

    def named_hosts(self) -> list[str]:
        """The hosts that the output or its prefix names."""
        return []


@dataclass
class Hardware(Content):
    """What one tool shows of one node's hardware."""

    format: str
    inventory: Inventory
    notes: list[str] = field(default_factory=list)
    host: str | None = None

    def resolve_hosts(self, prefix_host: str | None) -> None:
        self.host = prefix_host

    def named_hosts(self) -> list[str]:
        return [self.host] if self.host else []

    def add_to(self, file: "FileEvidence") -> None:
        file.add_hardware(self.host or file.node(self.line), self)
        file.source.notes += self.notes


@dataclass(frozen=True)
class LoggedDevice:
    """A GPU that a benchmark lists."""

    host: str | None
    index: int
    """Its number on its host."""
    name: str | None
    bus_id: str | None

    def with_resolved_host(self, prefix_host: str | None = None) -> "LoggedDevice":
        """Drops the name `localhost`, which does not tell one node from another."""
        host = self.host or prefix_host
        return replace(self, host=None if host == "localhost" else host)


def gpus_by_node(devices: Sequence[LoggedDevice], default_node: str) -> dict[str, list[Gpu]]:
    by_node = defaultdict(list)
    for device in devices:
        by_node[device.host or default_node].append(Gpu(name=device.name, bus_id=device.bus_id))
    return by_node


@dataclass
class LoggedTrial:
    """Figures from a tool's output, in the form of one trial of a live run."""

    measurement: Measurement
    nodes: tuple[str, ...]
    ranks: int
    """How many ranks ran on each node."""
    line: int
    flows: dict[str, list[float]] = field(default_factory=dict)
    """Each flow's samples, in seconds."""
    repeats: int = 1
    """How many operations each sample is the mean of."""
    fault: str | None = None
    """What shows that the data was wrong."""
    caveat: str | None = None
    """What a result should say about the limits of these figures."""
    problem: str | None = None
    """Why the trial has no figure."""
    is_waived: bool = False
    """Whether the tool itself chose not to run this test."""
    steps: list[int] | None = None
    """For a training job, the step number of each sample."""

    def start_record(self, number: int, wave: int, origin: str) -> records.TrialStart:
        return records.TrialStart(
            id=number, measurement=self.measurement, nodes=self.nodes, ranks=self.ranks, wave=wave, origin=origin
        )

    def outcome_records(self, number: int) -> Iterator[records.Record]:
        faults = [self.fault] if self.fault else []
        for flow, seconds in self.flows.items():
            if seconds:
                yield records.Samples(
                    id=number, flow=flow, look=1, repeats=self.repeats, seconds=seconds, steps=self.steps
                )
            yield records.FlowEnd(id=number, flow=flow, samples=len(seconds), faults=faults, caveat=self.caveat)
        if self.problem:
            yield records.TrialAbort(id=number, kind="waived" if self.is_waived else "log", message=self.problem)

    def extend(self, other: "LoggedTrial") -> None:
        """Adds the other's flows. The flows of one measurement may be spread over several tests, runs and files."""
        for flow, seconds in other.flows.items():
            self.flows.setdefault(flow, []).extend(seconds)
        self.fault, self.problem = self.fault or other.fault, self.problem or other.problem


def scope_of(nodes: tuple[str, ...]) -> Scope:
    return "node" if len(nodes) == 1 else "pairs" if len(nodes) == 2 else "cluster"


def caveat_of(*parts: str | None) -> str | None:
    return "; ".join(filter(None, parts)) or None


class NodeNames:
    """Decides which node a file is about, when the file does not say."""

    def __init__(self, option: str | None, named_in_files: Iterable[str]) -> None:
        """`option` is the value of --node."""
        self._option, self._named = option, sorted(set(named_in_files))

    def from_option(self, path: Path) -> list[str]:
        """The names that --node gives this file, with `{file}` and `{folder}` filled in."""
        parts = {"file": path.name.removesuffix(".gz").rsplit(".", 1)[0], "folder": path.absolute().parent.name}
        text = _PLACEHOLDER.sub(lambda found: parts[found[1]], self._option or "")
        return [name.strip() for name in text.split(",") if name.strip()]

    def one_node(self, path: Path, line: int) -> str:
        """The name from --node, or else the only host that any file names."""
        given = self.from_option(path)
        if len(given) > 1:
            raise Unreadable(f"it is about one node, and --node names {len(given)}. Import it separately", line)
        if given:
            return given[0]
        if len(self._named) > 1:
            raise Unreadable(
                f"it does not name its node, and the other files name {len(self._named)}. "
                "Add --node=NAME. In NAME, `{file}` and `{folder}` stand for each file's name and folder",
                line,
            )
        return self._named[0] if self._named else _DEFAULT_NODE

    def client_and_server(self, path: Path) -> tuple[str, str] | None:
        """None if the two cannot be told. Made-up names are used only if no file names a real host."""
        given = self.from_option(path)
        if not given and not self._named:
            return "client", "server"
        return (given[0], given[1]) if len(given) == len(set(given)) == 2 else None

    def default_nodes(self, path: Path) -> list[str]:
        """The nodes of an import in which no figure and no hardware belongs to a particular node."""
        return self.from_option(path) or self._named or [_DEFAULT_NODE]


@dataclass
class FileEvidence:
    """All that one file adds to an import. Each `Content` of the file fills it in, and `assemble` reads it."""

    path: Path
    source: records.Source
    node_names: NodeNames
    op: str | None
    """The value of --op."""
    nodes: set[str] = field(default_factory=set)
    waves: list[list[LoggedTrial]] = field(default_factory=list)
    """Complete trials, with one list for each run of the tool."""
    partial_trials: list[LoggedTrial] = field(default_factory=list)
    """Trials with only some of their flows. Those of one measurement on the same nodes are joined, across files."""
    jobs: list[Callable[[tuple[str, ...]], LoggedTrial]] = field(default_factory=list)
    """A job's log does not name its nodes. Each of these makes the job's trial from all the nodes of the import."""
    hardware: list[tuple[str, Hardware]] = field(default_factory=list)
    variables: list[dict[str, str]] = field(default_factory=list)
    """The environment variables that each run is shown to have had."""

    def add_run(self, format_name: str, line: int, problem: str | None, variables: dict[str, str]) -> None:
        """Every run of a benchmark or job calls this first. `problem` says why the run did not finish."""
        self._add_format(format_name)
        self.variables.append(variables)
        if problem:
            self.add_note(line, problem)

    def add_hardware(self, node: str, hardware: Hardware) -> None:
        self._add_format(hardware.format)
        self.hardware.append((node, hardware))
        self.nodes.add(node)

    def add_note(self, line: int, text: str) -> None:
        self.source.notes.append(f"line {line}: {text}")

    def add_run_without_nodes(self, line: int, problem: str | None) -> None:
        """Records a run that failed before its list of devices was complete. It prevents a pass and blames no node."""
        self.source.unplaced.append(f"line {line}: {problem or 'the run has no figure'}")

    def node(self, line: int) -> str:
        """The node of output that names none."""
        return self.node_names.one_node(self.path, line)

    def default_node(self, devices: Sequence[LoggedDevice], line: int) -> str:
        """The node of the devices that have no host. It is empty if they all have one."""
        return "" if all(device.host for device in devices) else self.node(line)

    def _add_format(self, name: str) -> None:
        if name not in self.source.formats:
            self.source.formats.append(name)
