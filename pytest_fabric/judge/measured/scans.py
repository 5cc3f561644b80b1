"""Judges a pair scan, which has one test for each node and one for the fabric."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

from pytest_fabric.analysis.blame import Attempt, Blame, blame_for
from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.outcomes import Outcome
from pytest_fabric.analysis.readings import Reading, nodes_of
from pytest_fabric.checks.checks import Limit, TimedCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.measured.old_nccl import with_old_nccl_advice
from pytest_fabric.judge.measured.paths import unless_over_nvlink
from pytest_fabric.judge.measured.summaries import Gap, sum_up
from pytest_fabric.judge.measured.timed import gap_on
from pytest_fabric.judge.nodes import why_absent
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted

_SEE_FINDINGS = "read the findings."


def planned_pairs(measurement: Measurement, evidence: Evidence, node: str | None = None) -> list[Pair]:
    """Returns the pairs that the scan scheduled or retested, or only those that include `node`."""

    def index() -> dict[str | None, list[Pair]]:
        scan, nodes = evidence.scans.get(measurement), measurement.nodes_among(evidence.run.nodes)
        pairs = scan.pairs if scan and scan.pairs is not None else combinations(nodes, 2)
        tried = (trial.start.nodes for trial in evidence.trials_of(measurement))
        by_node: dict[str | None, list[Pair]] = defaultdict(list)
        for pair in dict.fromkeys(ordered(a, b, evidence) for a, b in (*pairs, *tried)):
            for key in (None, *pair):
                by_node[key].append(pair)
        return by_node

    return evidence.derive(("pairs", measurement), index)[node]


def deciding_attempts(
    measurement: Measurement, limit: Limit, evidence: Evidence, node: str | None = None
) -> dict[Pair, Attempt | None]:
    """Returns the attempt that each planned pair is judged by, or None for a pair that was not measured."""
    blame = blame_for(measurement, limit, evidence)
    return {pair: blame.deciding_attempt(pair) for pair in planned_pairs(measurement, evidence, node)}


def obstacle_of(measurement: Measurement, evidence: Evidence) -> list[Gap]:
    """Returns a gap if the measurement cannot run on the number of ranks that the nodes turned out to have."""
    trials = evidence.trials_of(measurement)
    obstacle = measurement.obstacle(trials[0].start.group_size) if trials else None
    return [Gap("", obstacle, "change or remove the entry.")] if obstacle else []


def judge_pairs(check: TimedCheck, evidence: Evidence) -> Result:
    """Judges the test of `check.node`, or the fabric's test if that is None."""
    if gaps := obstacle_of(check.measurement, evidence):
        return sum_up(check, [], gaps, evidence)
    blame, node = blame_for(check.measurement, check.limit, evidence), check.node
    finished = evidence.is_scanned(check.measurement)
    if_unmeasured: Outcome | None = "error" if finished else None
    readings: list[Reading] = []
    with_figures = left_out = 0
    attempts = deciding_attempts(check.measurement, check.limit, evidence, node)
    for pair, attempt in attempts.items():
        with_figures += attempt is not None and attempt.outcome != "error"
        if not _counts_in_test(node, pair, attempt.outcome if attempt else if_unmeasured, blame):
            left_out += 1
        elif attempt:
            readings += attempt.readings
        else:
            gaps.append(_pair_gap(pair, blame, evidence))
    if not finished and not gaps:
        gaps.append(Gap("", *why_absent(evidence)))
    if not readings and not gaps:
        lost = gap_on("", [node] if node else nodes_of(check, evidence), evidence)
        gaps.append(lost if lost.lost_node else Gap("", _why_no_pair_counts(node, attempts, blame), _SEE_FINDINGS))

    result = sum_up(check, readings, gaps, evidence)
    count = len(nodes_of(check, evidence))
    possible = count - 1 if node else count * (count - 1) // 2
    notes = []
    if with_figures < possible:
        notes.append(f"{with_figures:,} of {counted(possible, 'pair')} measured")
    if left_out:
        notes.append(f"{counted(left_out, 'pair')} counted in other tests")
    statement = result.statement + (f". {', '.join(notes)}" if notes else "")
    return with_nccl_caveats(replace(result, statement=statement, coverage=with_figures / possible), evidence)


def with_nccl_caveats(result: Result, evidence: Evidence) -> Result:
    """Allows for NCCL's choice of path and of the number of channels, either of which can explain a figure."""
    return with_old_nccl_advice(unless_over_nvlink(result, evidence), evidence)


def _counts_in_test(node: str | None, pair: Pair, outcome: Outcome | None, blame: Blame) -> bool:
    """Whether the pair counts in this node's test, or in the fabric's if `node` is None.

    Every miss counts somewhere. A pair with a faulty node counts only in that node's test. Any other pair counts in the
    fabric's test, and in its nodes' tests too unless it missed or gave no figure.
    """
    if node is None:
        return not blame.has_faulty_node(pair)
    if blame.is_at_fault(node):
        return True
    return not blame.has_faulty_node(pair) and outcome not in ("fail", "error")


def _why_no_pair_counts(node: str | None, attempts: Mapping[Pair, Attempt | None], blame: Blame) -> str:
    """Explains a test that has no figure because all of its pairs count in other tests."""
    if node is None:
        return "every pair includes a faulty node"
    if len(attempts) == 1:
        [(pair, attempt)] = attempts.items()
        if attempt and attempt.outcome == "fail" and not blame.has_faulty_node(pair):
            trouble = "delivers wrong data"
            if not attempt.has_wrong_data:
                misses = (reading for reading in attempt.readings if reading.outcome == "fail")
                trouble = f"is slow ({max(misses, key=lambda reading: reading.badness).figure})"
            return (
                f"{node} was only paired with {attempt.partner_of(node)}, and that pair {trouble}. "
                "With two nodes the fault could be in either"
            )
    return f"each of {node}'s pairs is slow, has no figure or includes a faulty node, so none shows how {node} performs"


def _pair_gap(pair: Pair, blame: Blame, evidence: Evidence) -> Gap:
    name = " and ".join(pair)
    for node in pair:
        if node in blame.unresponsive_nodes and node not in evidence.node_faults:
            return Gap(name, f"{node} could not be measured with its other partners", _SEE_FINDINGS)
    return gap_on(name, list(pair), evidence)


def oversubscription(blame: Blame) -> float | None:
    """Returns the largest factor by which other pairs slowed a pair that passes alone."""
    ratios = []
    for pair in filter(blame.passed_alone, filter(blame.tried_alone, list(blame.attempts))):
        for both_ways in (False, True):
            alike = [attempt for attempt in blame.attempts[pair] if attempt.trial.start.both_ways == both_ways]
            alone = [attempt.seconds for attempt in alike if attempt.is_alone]
            if alone and (concurrent := [attempt.seconds for attempt in alike if not attempt.is_alone]):
                ratios.append(max(1.0, max(concurrent) / max(alone)))
    return max(ratios, default=None)
