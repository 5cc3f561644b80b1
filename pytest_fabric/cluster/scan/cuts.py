"""Searches for worse cuts in a cluster that has no switch map, by following flows that slowed down together.

A link that is only just full slows its flows without making them miss. The search keeps those flows, and pairs the
other nodes anew until the ones behind the same link have joined them.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from pytest_fabric.analysis.blame import NOTICEABLY_SLOWER, Attempt, Blame, matching_pair_scan
from pytest_fabric.analysis.connectivity import Pair
from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.cluster.scan.scan import Scan
from pytest_fabric.cluster.scan.schedules import cuts, scan_rounds
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Evidence, Trial

_MAX_CUTS = 7
_MAX_RETESTS_AFTER_CUTS = 8


class CutScan(Scan):
    """Runs whole cuts, and never lowers the concurrency, since loading the uplinks is its purpose.

    It retests only the slowest few pairs, after the last cut.
    """

    def scan_cuts(self) -> None:
        planned = cuts(self._nodes, self._evidence.switches) if len(self._nodes) > 1 else []
        planned += self._congested_round()
        planned += self._cuts_of_quiet_run(besides=planned)
        # The first pass exhausts this generator. A soak's later passes find its cuts in `planned`.
        harder = self._harder_cuts()
        for _ in self._waves.passes(self._task):
            for cut in planned:
                self._run_cut(cut)
            for cut in harder:
                planned.append(cut)
                self._run_cut(cut)
        self._add_spreads()
        self._retest_slowest_of_cuts()
        self._pair_up_suspects()
        self._retest_suspects(lambda suspicion: suspicion.role.is_completion)
        self._exclude_unresponsive_nodes()
        pairs = [pair for cut in planned for pair in cut]
        self._recorder.add(records.ScanEnd(measurement=self._task.measurement, pairs=pairs))

    def _retest_slowest_of_cuts(self) -> None:
        """Retests pairs alone, slowest first, until one passes. Those that were less slow then need no retest."""
        for _ in range(_MAX_RETESTS_AFTER_CUTS):
            if not (slowest := self._slowest_unresolved()):
                break
            blame, attempt = slowest
            self._retest_alone(attempt)
            self._retest_suspects(lambda suspicion: any(each.is_alone for each in suspicion.attempts))
            slowed = [each for each in blame.unmet if each.outcome == "fail" and blame.passed_retest(each)]
            self._repeat_slowed_waves(blame, slowed[:1])
            if slowed or (attempt.outcome != "fail" and blame.passed_alone(attempt.pair)):
                break

    def _congested_round(self) -> list[list[Pair]]:
        """Returns the first wave that the pair scan had to repeat, as a cut. It may be worse than the planned cuts."""
        scan = matching_pair_scan(self._task.measurement, self._evidence)
        trials = [trial.start for trial in self._evidence.trials_of(scan)] if scan else []
        wave = next((each.wave for each in trials if each.repeats_wave), None)
        pairs = [(each.nodes[0], each.nodes[1]) for each in trials if each.wave == wave]
        usable = list(filter(self._partners.is_measurable, pairs))
        return [usable] if len(usable) > 1 else []

    def _cuts_of_quiet_run(self, besides: Sequence[Sequence[Pair]]) -> list[list[Pair]]:
        """Under load, returns the extra cuts that the quiet run tried, so that `slowdown` compares the same cuts."""
        measurement, waves = self._task.measurement, defaultdict(list)
        for trial in self._evidence.trials_of(measurement.when_quiet()) if measurement.load else ():
            if trial.start.purpose == "first":
                waves[trial.start.wave].append((trial.start.nodes[0], trial.start.nodes[1]))
        return [cut for cut in waves.values() if not any(set(cut) <= set(each) for each in besides)]

    def _harder_cuts(self) -> Iterator[list[Pair]]:
        """Yields harder cuts until one fails.

        It yields none when a switch map is known, since the map shows the worst cut, nor under contention, where the
        load itself slows flows.
        """
        if self._evidence.switches or self._task.measurement.load or self._has_unexplained_miss():
            return
        healthy = [node for node in self._nodes if not self._blames[0].is_at_fault(node)]
        for cut in harder_cuts(self._task.measurement, healthy, self._evidence):
            if usable := list(filter(self._partners.is_measurable, cut)):
                yield usable
            if self._has_unexplained_miss():
                return

    def _has_unexplained_miss(self) -> bool:
        misses = ((blame, each) for blame in self._blames for each in blame.unmet if each.outcome != "inconclusive")
        return any(not blame.has_faulty_node(each.pair) for blame, each in misses)

    def _run_cut(self, cut: Sequence[Pair]) -> None:
        self._run([pair for pair in cut if self._partners.is_measurable(pair)], coupled=True)

    def _slowest_unresolved(self) -> tuple[Blame, Attempt] | None:
        """Returns the slowest attempt that needs a retest, misses first.

        One that passed is retested too, because its two figures give the estimate of oversubscription.
        """
        unresolved = [
            ((attempt.outcome == "fail", reading.badness), blame, attempt)
            for blame in self._blames
            for attempts in blame.attempts.values()
            for attempt in attempts
            if self._needs_retest(blame, attempt)
            for reading in attempt.readings
            if reading.assessment
        ]
        if not unresolved:
            return None
        _, blame, attempt = max(unresolved, key=lambda each: each[0])
        return blame, attempt


class _End(NamedTuple):
    node: str
    sends: bool
    rail: int
    together: bool


class _Flow(NamedTuple):
    batch: tuple[int, str]
    """The wave and the flow's name, which are equal for flows that ran at once on one rail."""
    ends: tuple[_End, _End]
    """The sending end, then the receiving end."""
    seconds: float
    is_forward: bool
    """Whether it went from the first node of its trial to the second."""

    @property
    def pair(self) -> Pair:
        return self.ends[0].node, self.ends[1].node


def harder_cuts(measurement: Measurement, nodes: Sequence[str], evidence: Evidence) -> Iterator[list[Pair]]:
    """Yields cuts, each chosen from the figures of the one before. It yields none if no flows slowed together."""
    scan = matching_pair_scan(measurement, evidence)
    flows = _flows_of([*(evidence.trials_of(scan) if scan else ()), *evidence.trials_of(measurement)], nodes)
    usual, shuffled = _usual_seconds(flows), random.Random(0).sample(nodes, len(nodes))
    if len(slowed := _slowed_together(flows, usual)) < 2:
        return
    # Start with that whole round, now sampled in step. In a pair scan, some flows finish before the link fills.
    cut = [flow.pair for flow in flows if flow.batch == slowed[0].batch]
    for number in range(_MAX_CUTS):
        before = len(evidence.trials_of(measurement))
        yield cut
        flows = _flows_of(evidence.trials_of(measurement)[before:], nodes)
        # Keep to the direction that was slow. Following the reverse flows would cancel the swap of senders below.
        slowed = _slowed_together((flow for flow in flows if flow.is_forward), usual)
        # If every flow was slowed, drop the fastest, so that some nodes are left to pair anew.
        cut = [flow.pair for flow in slowed[: len(nodes) // 2 - 1]]
        if len(cut) < 2:
            return
        taken = {node for pair in cut for node in pair}
        free = [node for node in shuffled if node not in taken]
        # Try each pairing in both directions, so that every node gets to send while the slowed flows run.
        pairings = scan_rounds(free)
        cut += [(b, a) if number % 2 else (a, b) for a, b in pairings[number // 2 % len(pairings)]]


def _flows_of(trials: Iterable[Trial], nodes: Sequence[str]) -> list[_Flow]:
    """Returns the flows of the scheduled trials between these nodes. Retests are left out."""
    flows, among = [], set(nodes)
    for trial in trials:
        start = trial.start
        if start.purpose != "first" or not among.issuperset(start.nodes):
            continue
        for name, series in trial.flows.items():
            flow = Flow.parse(name)
            sender, rail, together = flow.sender, flow.rail or 0, flow.together
            ends = _End(start.nodes[sender], True, rail, together), _End(start.nodes[1 - sender], False, rail, together)
            if series.seconds:
                flows.append(_Flow((start.wave, name), ends, median(series.seconds), is_forward=sender == 0))
    return flows


def _usual_seconds(flows: Iterable[_Flow]) -> dict[_End, float]:
    """Returns each end's own usual time, since healthy links differ. The lower quartile ignores congested rounds."""
    times = defaultdict(list)
    for flow in flows:
        for end in flow.ends:
            times[end].append(flow.seconds)
    return {end: sorted(seconds)[len(seconds) // 4] for end, seconds in times.items()}


def _slowed_together(flows: Iterable[_Flow], usual: Mapping[_End, float]) -> list[_Flow]:
    """Returns the largest set of flows that ran at once and took longer than usual, slowest first."""
    by_batch = defaultdict(list)
    for flow in flows:
        if flow.seconds > NOTICEABLY_SLOWER * max(usual.get(end, flow.seconds) for end in flow.ends):
            by_batch[flow.batch].append(flow)
    slowed = max(by_batch.values(), key=len, default=[])
    slowed.sort(key=lambda flow: -flow.seconds)
    # Flows on one link get similar shares. Drop faster ones, which were only waiting for their acknowledgements.
    share = median(flow.seconds for flow in slowed) if slowed else 0
    return [flow for flow in slowed if NOTICEABLY_SLOWER * flow.seconds > share]
