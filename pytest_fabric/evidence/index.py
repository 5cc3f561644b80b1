"""A run's records, arranged for look-up."""

from dataclasses import dataclass, field

from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.spec.measurements import Measurement


@dataclass
class Series:
    """One flow's samples, in the order they were taken."""

    seconds: list[float] = field(default_factory=list)
    window: float = 0.0
    """The time that they add up to."""
    look: int = 1
    verified: records.Verified | None = None

    def extend(self, seconds: list[float], repeats: int, look: int) -> None:
        self.seconds += seconds
        self.window += sum(seconds) * repeats
        self.look = max(self.look, look)


@dataclass
class Measured:
    ranks: int
    flows: dict[str, Series] = field(default_factory=dict)
    aborted: records.Aborted | None = None

    def series(self, flow: str) -> Series:
        return self.flows.setdefault(flow, Series())


class Evidence:
    def __init__(self, run: records.Run) -> None:
        self.run = run
        self.not_selected: set[str] = set()
        self.inventories: dict[str, Inventory] = {}
        self.ranks: dict[str, list[records.Rank]] = {}
        self.node_faults: dict[str, records.NodeFault] = {}
        self.measured: dict[Measurement, Measured] = {}
        self.tests: dict[str, records.PytestOutcome] = {}
        self.interrupted: str | None = None
        self.ended = False
        self._by_id: dict[int, Measured] = {}

    def add(self, record: records.Record) -> None:
        """Raises ValueError for a record that cannot follow those before it."""
        if self.ended:
            raise ValueError("a record after the end marker")
        match record:
            case records.Run():
                raise ValueError("a second run; each run needs a file of its own")
            case records.Selection():
                self.not_selected = set(record.not_selected)
            case records.Surveyed():
                self.inventories[record.node] = record.inventory
            case records.Started():
                self.ranks[record.node] = record.ranks
            case records.NodeFault():
                self.node_faults.setdefault(record.node, record)
            case records.Begun():
                if record.id in self._by_id or record.measurement in self.measured:
                    raise ValueError(f"measurement {record.id} is there twice")
                self._by_id[record.id] = self.measured[record.measurement] = Measured(record.ranks)
            case records.Samples():
                self._open_series(record.id, record.flow).extend(record.seconds, record.repeats, record.look)
            case records.Verified():
                self._open_series(record.id, record.flow).verified = record
            case records.Aborted():
                self._begun(record.id).aborted = record
            case records.PytestOutcome():
                self.tests[record.id] = record
            case records.Interrupted():
                self.interrupted = record.reason
            case records.End():
                self.ended = True

    def _begun(self, measurement: int) -> Measured:
        if measurement not in self._by_id:
            raise ValueError(f"measurement {measurement} has not begun")
        return self._by_id[measurement]

    def _open_series(self, measurement: int, flow: str) -> Series:
        series = self._begun(measurement).series(flow)
        if series.verified:
            raise ValueError(f"flow {flow} of measurement {measurement} had already ended")
        return series
