"""Estimates from its checks how long a healthy run takes. The estimate is only displayed, and never judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.checks.checks import Check, Limit, MeasuredCheck, needed_measurements
from pytest_fabric.checks.devices import Pace
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.schema import Thresholds
from pytest_fabric.checks.topology import UNDER_LOAD, key_of
from pytest_fabric.cluster.measure.health import STRESS_SECONDS
from pytest_fabric.cluster.measure.rounds import COUPLED_LIMITS, PROFILED_STEPS
from pytest_fabric.cluster.scan.schedules import cuts, scan_rounds

_USUAL_GPUS = 8
_UNTIMED_OPERATIONS = 5
"""The operations in each round that warm up and verify the data."""
_PROGRAM_SECONDS = 20
"""The time that a user's job or a stock tool takes to start."""


@dataclass(frozen=True)
class Phase:
    """The estimate for one measurement."""

    name: str
    waves: int
    """How many run one after another: the rounds of a scan, the cuts, or the rails."""
    trials: int
    seconds: float


@dataclass(frozen=True)
class Plan:
    start: float = 0
    """Seconds to survey the nodes and start their workers."""
    phases: dict[Measurement, Phase] = field(default_factory=dict)
    gpu_stress: float = 0
    """Seconds of load on the GPUs, after the measurements."""

    @property
    def seconds(self) -> float:
        return self.start + self.gpu_stress + sum(phase.seconds for phase in self.phases.values())


def plan_for(
    checks: Sequence[Check], thresholds: Thresholds, nodes: Sequence[str], interfaces: int, *, quick: bool = False
) -> Plan:
    gpus = thresholds.topology.gpus if thresholds.topology else None
    ranks = thresholds.ranks_on(gpus.count if gpus and gpus.count else _USUAL_GPUS, len(nodes), interfaces)
    pace = thresholds.device_type.pace
    phases = {
        measurement: _phase(
            measurement, each, measurement.nodes_among(nodes), ranks - measurement.spare_gpus, pace, quick
        )
        for measurement, each in needed_measurements(checks).items()
        if ranks > measurement.spare_gpus
    }
    has_gpu_stress = thresholds.device_type.is_gpu and not UNDER_LOAD.isdisjoint(map(key_of, checks))
    return Plan(pace.start if checks else 0, phases, STRESS_SECONDS if has_gpu_stress else 0)


def _phase(
    measurement: Measurement,
    needs: Sequence[tuple[MeasuredCheck, Limit]],
    nodes: list[str],
    ranks: int,
    pace: Pace,
    quick: bool,
) -> Phase:
    waves, trials, group = 1, 1, len(nodes)
    if measurement.scope_type.is_local:
        trials, group = len({check.node for check, _ in needs}) if needs[0][0].node else len(nodes), 1
    elif measurement.scope_type.is_per_rail:
        waves = trials = ranks
    elif measurement.scope_type.is_scan:
        schedule = scan_rounds(nodes, quick=quick) if measurement.scope_type.is_pair_scan else cuts(nodes, {})
        waves, trials, group = len(schedule), sum(map(len, schedule)), 2
    size = measurement.group_size(group, ranks)
    criteria = [Criterion.of(limit, measurement, size) for limit in {limit for _, limit in needs}]
    rounds = 1 if measurement.tool else len(measurement.rounds(ranks))
    sampling = min(rounds * _round_seconds(measurement, criteria, pace), max(check.timeout for check, _ in needs))
    seconds = max(waves * (pace.join + sampling), measurement.soak or 0)
    if (load := measurement.load) and not load.external:
        seconds += load.warmup if load.warmup is not None else pace.start
    check = needs[0][0]
    return Phase(f"{check.family} {replace(check, node=None, under=measurement.under).label}", waves, trials, seconds)


def _round_seconds(measurement: Measurement, criteria: Sequence[Criterion], pace: Pace) -> float:
    operation = sample = _operation_seconds(measurement, criteria, pace)
    if measurement.timing == "batch" and (batch := measurement.probe_type.batch):
        most, longest = COUPLED_LIMITS if measurement.scope_type.is_cut else batch
        sample *= max(1, min(most, int(longest / operation)))
    samples = measurement.steps or max(criterion.planned_samples for criterion in criteria)
    timed = max(samples * sample, *(criterion.min_duration for criterion in criteria))
    untimed = (measurement.warmup or 0) + (PROFILED_STEPS if measurement.workload else _UNTIMED_OPERATIONS)
    is_program = measurement.tool or measurement.command
    return timed + untimed * operation + (_PROGRAM_SECONDS if is_program else pace.round)


def _operation_seconds(measurement: Measurement, criteria: Sequence[Criterion], pace: Pace) -> float:
    """Returns the time of one operation: the device's usual time, or less if the tightest limit demands it."""
    allowed = [
        criterion.work / value if criterion.limit.is_rate else value
        for criterion in criteria
        if 0 < (value := criterion.limit.quantity.value) < float("inf")
    ]
    if measurement.command:
        return min(allowed, default=pace.step)
    rate = pace.rate_in_node if measurement.scope_type.is_local else pace.rate_between_nodes
    slowest = pace.step if measurement.workload else pace.latency + (measurement.size or 0) / rate
    return min([slowest, *filter(None, allowed)])
