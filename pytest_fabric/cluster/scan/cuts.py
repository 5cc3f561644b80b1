"""Searches for worse cuts in a cluster that has no switch map, by following flows that slowed down together.

A link that is only just full slows its flows without making them miss. The search keeps those flows, and pairs the
other nodes anew until the ones behind the same link have joined them.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from pytest_fabric.analysis.blame import NOTICEABLY_SLOWER, matching_pair_scan
from pytest_fabric.analysis.connectivity import Pair
from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.cluster.scan.schedules import scan_rounds
from pytest_fabric.evidence.index import Evidence, Trial

_MAX_CUTS = 7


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
