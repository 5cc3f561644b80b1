"""The figures in a benchmark's output, described as the measurements that they can stand for."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_fabric.checks.measurements import QUIET, WHOLE_GROUP, Measurement, Scope
from pytest_fabric.evidence import records
from pytest_fabric.importers.contents import StepLog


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
