"""Where a run is and how long it has left, followed from the records that it writes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.cluster.estimate import Phase, Plan
from pytest_fabric.evidence import records

_TRUST_SECONDS = 5
"""The plan weighs as much as this many seconds of the run itself."""


@dataclass(frozen=True)
class Status:
    doing: str
    elapsed: float
    left: float


@dataclass
class _Taking:
    """The measurement under way."""

    measurement: Measurement
    phase: Phase
    began: float
    rounds: int
    flows: int
    """Of one trial."""
    wave: int = 0
    is_remeasuring: bool = False
    trials: int = 0
    verified: int = 0
    soaked: float = 0

    @property
    def share(self) -> float:
        return min(1, self.verified / (self.phase.trials * self.flows))

    def describe(self) -> str:
        phase, parts = self.phase, [self.phase.name]
        if self.measurement.scope_type.is_cut and self.trials > phase.trials and not self.measurement.soak:
            parts.append("a further cut")
        elif phase.waves > 1:
            # By trials, since a scan that lowers its concurrency splits its rounds. A soak goes round again.
            wave = max(0, self.trials - 1) % phase.trials * phase.waves // phase.trials + 1
            parts.append(f"{self.measurement.scope_type.wave_noun} {wave} of {phase.waves}")
        elif self.rounds > 1:
            done = self.verified * self.rounds // (phase.trials * self.flows)
            done = done % self.rounds if self.measurement.soak else min(done, self.rounds - 1)
            parts.append(f"round {done + 1} of {self.rounds}")
        if self.measurement.soak:
            parts.append(f"soaked {min(1, self.soaked / self.measurement.soak):.0%}")
        return ", ".join(parts + ["remeasuring"] * self.is_remeasuring)


class Progress:
    """The controller's thread only counts, and takes no lock. The sums are done by whoever asks for the status."""

    def __init__(self, plan: Plan, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = clock()
        self._taking: _Taking | None = None
        self._doing = "surveying the nodes"
        self._start_left, self._strain_left = plan.start, plan.gpu_stress
        self._ahead = dict(plan.phases)
        self._planned = self._spent = float(_TRUST_SECONDS)

    def hear(self, record: records.Record) -> None:
        taking = self._taking
        if isinstance(record, records.Samples):
            if taking:
                taking.soaked = record.at or taking.soaked
        elif isinstance(record, records.FlowEnd):
            if taking and not taking.is_remeasuring:
                taking.verified += 1
        elif isinstance(record, records.TrialStart):
            self._begin(record)
        elif isinstance(record, records.Survey) and self._start_left:
            self._doing = "starting the workers"
        elif isinstance(record, records.WorkersStart):
            self._doing, self._start_left = "preparing a measurement", 0
        elif isinstance(record, records.GpuStress):
            self._strain_left = 0

    def rest(self) -> None:
        """Whatever was being measured is over."""
        now = self._clock()
        if (taking := self._taking) and not taking.measurement.soak and taking.phase.seconds:
            self._planned += taking.phase.seconds
            self._spent += now - taking.began
        self._taking = None

    def _begin(self, record: records.TrialStart) -> None:
        taking, measurement = self._taking, record.measurement
        if taking is None or (taking.wave != record.wave and taking.measurement != measurement):
            if taking:
                self.rest()
            phase = self._ahead.pop(measurement, None) or Phase("a measurement for your own test", 1, 1, 0)
            rounds = measurement.rounds(record.ranks)
            taking = _Taking(measurement, phase, self._clock(), len(rounds), max(1, sum(map(len, rounds))))
        taking.wave, taking.is_remeasuring = record.wave, record.purpose != "first"
        taking.trials += not taking.is_remeasuring
        self._taking = taking

    def status(self) -> Status:
        now, taking, pace = self._clock(), self._taking, self._spent / self._planned
        ahead = self._ahead.copy().items()
        left = self._strain_left + sum(
            phase.seconds * (1 if measurement.soak else pace) for measurement, phase in ahead
        )
        if taking is None:
            doing = self._doing if ahead or self._start_left else "checking the nodes"
            return Status(doing, now - self._began, left + max(0, self._start_left - (now - self._began)))
        doing = taking.describe() if taking.phase.seconds else taking.phase.name
        return Status(doing, now - self._began, left + _left_of(taking, now - taking.began, pace))


def _left_of(taking: _Taking, spent: float, pace: float) -> float:
    if taking.measurement.soak:
        return max(0, taking.phase.seconds - spent)
    expected, share = taking.phase.seconds * pace, taking.share
    if not share:
        return max(0, expected - spent)
    # From the plan at first, and soon from the speed of this very measurement.
    weight = spent / (spent + _TRUST_SECONDS)
    return (1 - share) * (weight * spent / share + (1 - weight) * expected)
