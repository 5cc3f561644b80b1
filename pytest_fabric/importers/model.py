"""What the readers find in a file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from pytest_fabric.checks.measurements import QUIET, WHOLE_GROUP, Measurement, Scope
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Inventory

WAIVED = "waived"
"""Why a copy test has no figure, where nvbandwidth finds that the hardware is not made for it."""


class Unreadable(Exception):
    """The text is not what it seems, or is damaged at that line."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class LoggedDevice:
    """A GPU that a benchmark used."""

    host: str | None
    index: int
    """On its host."""
    name: str | None
    bus_id: str | None


@dataclass(frozen=True)
class Timing:
    seconds: float
    algbw: float
    busbw: float
    wrong: int | None
    """How many elements were. None where the log does not say."""


@dataclass(frozen=True)
class CollectiveRow:
    line: int
    size: int
    out_of_place: Timing | None
    in_place: Timing | None
    variant: str = ""
    """The data type, reduction and root. A run may hold a size once for each, and again for each cycle."""


@dataclass
class CollectiveRun:
    """One run of nccl-tests."""

    line: int
    op: str | None = None
    """Where the log names it. As threshold files spell it, if they know it."""
    ranks: list[LoggedDevice] = field(default_factory=list)
    """May lack its end where the run is cut off before its first row."""
    has_heading: bool = False
    """Whether its table began, which shows that the list of ranks is whole."""
    iterations: int | None = None
    rows: list[CollectiveRow] = field(default_factory=list)
    average_busbw: float | None = None
    wrong_data: str | None = None
    """What shows that the run as a whole moved wrong data."""
    problem: str | None = None
    """Why it did not come to its end."""
    doubt: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    nccl: str | None = None


@dataclass(frozen=True)
class Matrix:
    line: int
    test: str
    description: str
    cells: list[list[float | None]]
    """By row, then column, in the unit that the description names."""
    part: Literal["one_way", "total"] | None = None
    """Newer bidirectional tests print three matrices: one for each way, and their sum."""


@dataclass
class CopyRun:
    """One run of nvbandwidth."""

    line: int
    version: str | None = None
    devices: list[LoggedDevice] = field(default_factory=list)
    driver: str | None = None
    matrices: list[Matrix] = field(default_factory=list)
    without_figures: dict[str, str] = field(default_factory=dict)
    """By test, why it has no matrix: waived, failed or cut off."""
    wrong_data: str | None = None
    problem: str | None = None
    """Why it did not come to its end."""


@dataclass(frozen=True)
class PerftestRow:
    line: int
    size: int
    rate: float | None = None
    typical_seconds: float | None = None
    mean_seconds: float | None = None


@dataclass
class PerftestRun:
    """One table of ib_write_bw and its kin."""

    line: int
    test: str | None = None
    is_bidirectional: bool = False
    is_loopback: bool = False
    """Whether both ends are shown to be on one machine."""
    rows: list[PerftestRow] = field(default_factory=list)
    problem: str | None = None
    headings: int = 1
    """Two where client and server wrote into one table."""
    host: str | None = None
    """Where pdsh or the like names it."""


@dataclass
class StepLog:
    line: int
    format: str
    steps: list[tuple[int, float]] = field(default_factory=list)
    """Each step's number and seconds, in the order printed."""
    problem: str | None = None
    wrong_data: str | None = None


@dataclass
class Hardware:
    """What one tool shows of one node."""

    line: int
    format: str
    inventory: Inventory
    notes: list[str] = field(default_factory=list)
    host: str | None = None
    """Where pdsh or the like names it."""


Content = CollectiveRun | CopyRun | PerftestRun | StepLog | Hardware


@dataclass
class Figures:
    """What one trial would have recorded."""

    measurement: Measurement
    nodes: tuple[str, ...]
    ranks: int
    line: int
    flows: dict[str, list[float]] = field(default_factory=dict)
    """Seconds."""
    repeats: int = 1
    fault: str | None = None
    caveat: str | None = None
    problem: str | None = None
    """Why there is no figure."""
    is_waived: bool = False
    steps: list[int] | None = None

    def start(self, number: int, wave: int, origin: str) -> records.TrialStart:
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

    def take_in(self, other: "Figures") -> None:
        """Copies of one node may be spread over several tests and runs."""
        for flow, seconds in other.flows.items():
            self.flows.setdefault(flow, []).extend(seconds)
        self.fault, self.problem = self.fault or other.fault, self.problem or other.problem


def scope_of(nodes: tuple[str, ...]) -> Scope:
    return "node" if len(nodes) == 1 else "pairs" if len(nodes) == 2 else "cluster"


def caveat_of(*parts: str | None) -> str | None:
    return "; ".join(filter(None, parts)) or None


def step_figures(log: StepLog, nodes: tuple[str, ...]) -> Figures:
    scope: Scope = "node" if len(nodes) == 1 else "cluster"
    measurement = Measurement(probe="command", scope=scope, under=QUIET, timing="each", format=log.format)
    if log.problem and not log.wrong_data:
        return Figures(measurement, nodes, 1, log.line, problem=f"the job did not end well: {log.problem}")
    flows, steps = {WHOLE_GROUP: [seconds for _, seconds in log.steps]}, [step for step, _ in log.steps]
    caveat = "the log does not show which nodes the job ran on"
    return Figures(measurement, nodes, 1, log.line, flows, fault=log.wrong_data, caveat=caveat, steps=steps)
