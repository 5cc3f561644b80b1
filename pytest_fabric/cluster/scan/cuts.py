"""Harder cuts for a cluster with no switch map, found by following flows that slowed down together.

A link that is just full slows its flows without making them miss. They are kept as they are, and the other nodes are
paired anew until those behind the same link have joined them.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from pytest_fabric.analysis.blame import NOTICEABLY_SLOWER, scan_beside
from pytest_fabric.analysis.connectivity import Pair
from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.cluster.scan.schedules import scan_rounds
from pytest_fabric.evidence.index import Evidence, Trial

_MOST_CUTS = 7


class _End(NamedTuple):
    node: str
    sends: bool
    rail: int
    together: bool


class _Flow(NamedTuple):
    company: tuple[int, str]
    """The same for flows that ran at once, on one rail."""
    ends: tuple[_End, _End]
    """The sender's, and the receiver's."""
    seconds: float
    is_forward: bool
    """Whether it went from the first node of its trial to the second."""

    @property
    def pair(self) -> Pair:
        return self.ends[0].node, self.ends[1].node


def harder_cuts(measurement: Measurement, nodes: Sequence[str], evidence: Evidence) -> Iterator[list[Pair]]:
    """Each is chosen once the one before it has been measured. It gives none where nothing was slowed."""
    scan = scan_beside(measurement, evidence)
    flows = _flows_of([*(evidence.trials_of(scan) if scan else ()), *evidence.trials_of(measurement)], nodes)
    usual, shuffled = _usual_seconds(flows), random.Random(0).sample(nodes, len(nodes))
    if len(crowd := _largest_crowd(flows, usual)) < 2:
        return
    # First that whole round again, in step. In a scan, some of those on the link were done before it filled.
    cut = [flow.pair for flow in flows if flow.company == crowd[0].company]
    for number in range(_MOST_CUTS):
        before = len(evidence.trials_of(measurement))
        yield cut
        flows = _flows_of(evidence.trials_of(measurement)[before:], nodes)
        # Only the way that the crowd was found to go. Turning it round would undo turning the others.
        crowd = _largest_crowd((flow for flow in flows if flow.is_forward), usual)
        # Where all were slowed, the one that suffered least gives up its nodes.
        cut = [flow.pair for flow in crowd[: len(nodes) // 2 - 1]]
        if len(cut) < 2:
            return
        taken = {node for pair in cut for node in pair}
        free = [node for node in shuffled if node not in taken]
        # Each pairing both ways round, so that every node has sent beside the crowd.
        pairings = scan_rounds(free)
        cut += [(b, a) if number % 2 else (a, b) for a, b in pairings[number // 2 % len(pairings)]]


def _flows_of(trials: Iterable[Trial], nodes: Sequence[str]) -> list[_Flow]:
    flows, among = [], set(nodes)
    for trial in trials:
        trial_start = trial.start
        for name, series in (
            trial.flows.items() if trial_start.purpose == "first" and among >= set(trial_start.nodes) else ()
        ):
            flow = Flow.parse(name)
            source, rail, together = flow.sender, flow.rail or 0, flow.together
            ends = (
                _End(trial_start.nodes[source], True, rail, together),
                _End(trial_start.nodes[1 - source], False, rail, together),
            )
            if series.seconds:
                flows.append(_Flow((trial_start.wave, name), ends, median(series.seconds), is_forward=not source))
    return flows


def _usual_seconds(flows: Iterable[_Flow]) -> dict[_End, float]:
    """Each node is held against itself, since sound links differ. The lower quartile passes over crowded rounds."""
    times = defaultdict(list)
    for flow in flows:
        for end in flow.ends:
            times[end].append(flow.seconds)
    return {end: sorted(seconds)[len(seconds) // 4] for end, seconds in times.items()}


def _largest_crowd(flows: Iterable[_Flow], usual: Mapping[_End, float]) -> list[_Flow]:
    """The most flows that were slowed at once, slowest first."""
    crowds = defaultdict(list)
    for flow in flows:
        if flow.seconds > NOTICEABLY_SLOWER * max(usual.get(end, flow.seconds) for end in flow.ends):
            crowds[flow.company].append(flow)
    crowd = max(crowds.values(), key=len, default=[])
    crowd.sort(key=lambda flow: -flow.seconds)
    # Those on one link get like shares. A flow that goes the other way only waits for its acknowledgements.
    share = median(flow.seconds for flow in crowd) if crowd else 0
    return [flow for flow in crowd if NOTICEABLY_SLOWER * flow.seconds > share]
