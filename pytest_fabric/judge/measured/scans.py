"""The tests of a pair scan: one for each node, one for the fabric; and the test across cuts."""

from collections import defaultdict
from dataclasses import replace
from itertools import combinations

from pytest_fabric.analysis.blame import Attempt, Blame, blame_for
from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.outcomes import Outcome
from pytest_fabric.analysis.readings import SLOWEST, Reading, nodes_of, unmet_by_last_flows
from pytest_fabric.checks.checks import Limit, MeasuredCheck, TimedCheck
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


def standing_attempts(
    measurement: Measurement, limit: Limit, evidence: Evidence, node: str | None = None
) -> dict[Pair, Attempt | None]:
    """The attempt that counts for each planned pair of a scan, or for each pair with that node in it."""
    blame = blame_for(measurement, limit, evidence)
    return {pair: blame.standing(pair) for pair in planned_pairs(measurement, evidence, node)}


def _cuts_of(blame: Blame) -> list[list[Attempt]]:
    return [wave for wave in blame.waves.values() if wave[0].trial.start.purpose == "first"]


def _attempts_across_cuts(blame: Blame) -> list[Attempt]:
    """Measuring a pair again erases no miss, and a miss that it finds counts too."""
    planned = (attempt for cut in _cuts_of(blame) for attempt in cut)
    return list(dict.fromkeys([*planned, *(each for each in blame.unmet if each.outcome in ("fail", "error"))]))


def readings_by_pair(check: TimedCheck, evidence: Evidence) -> dict[Pair, list[Reading]]:
    """The readings that a scan's results rest on. A pair that was planned and not measured has none."""
    measurement = check.measurement
    if measurement.scope_type.is_pair_scan:
        standing = standing_attempts(measurement, check.limit, evidence)
        return {pair: attempt.readings if attempt else [] for pair, attempt in standing.items()}
    scan = evidence.scans.get(measurement)
    found: dict[Pair, list[Reading]] = {ordered(a, b, evidence): [] for a, b in (scan.pairs if scan else None) or ()}
    for attempt in _attempts_across_cuts(blame_for(measurement, check.limit, evidence)):
        found.setdefault(attempt.pair, []).extend(attempt.readings)
    return found


def obstacle_of(measurement: Measurement, evidence: Evidence) -> list[Gap]:
    trials = evidence.trials_of(measurement)
    obstacle = measurement.obstacle(trials[0].start.group_size) if trials else None
    return [Gap("", obstacle, "change or remove the entry.")] if obstacle else []


def judge_pairs(check: TimedCheck, evidence: Evidence) -> Result:
    if gaps := obstacle_of(check.measurement, evidence):
        return sum_up(check, [], gaps, evidence)
    blame, node = blame_for(check.measurement, check.limit, evidence), check.node
    finished = evidence.is_scanned(check.measurement)
    readings: list[Reading] = []
    with_figures = left_out = 0
    for pair, attempt in standing_attempts(check.measurement, check.limit, evidence, node).items():
        with_figures += attempt is not None and attempt.outcome != "error"
        if not _is_carried_by(node, pair, attempt.outcome if attempt else "error" if finished else None, blame):
            left_out += 1
        elif attempt:
            readings += attempt.readings
        else:
            gaps.append(_pair_gap(pair, blame, evidence))
    if not finished and not gaps:
        gaps.append(Gap("", *why_absent(evidence)))
    if not readings and not gaps:
        lost = gap_on("", [node] if node else nodes_of(check, evidence), evidence)
        gaps.append(lost if lost.lost_node else Gap("", "every pair's fault is laid elsewhere", _SEE_FINDINGS))

    result = sum_up(check, readings, gaps, evidence)
    count = len(nodes_of(check, evidence))
    possible = count - 1 if node else count * (count - 1) // 2
    notes = [f"{with_figures:,} of {counted(possible, 'pair')} measured"] * (with_figures < possible)
    notes += [f"{counted(left_out, 'pair')} left to the findings"] * bool(left_out)
    statement = result.statement + (f". {', '.join(notes)}" if notes else "")
    return _minding_nccl(replace(result, statement=statement, coverage=with_figures / possible), evidence)


def _minding_nccl(result: Result, evidence: Evidence) -> Result:
    """NCCL chooses the path and the number of channels, and either can explain a figure."""
    return with_old_nccl_advice(unless_over_nvlink(result, evidence), evidence)


def _is_carried_by(node: str | None, pair: Pair, outcome: Outcome | None, blame: Blame) -> bool:
    """Whether the pair counts in that node's test, or with None in the fabric's. Every miss counts in one of them."""
    if node is None:
        return not blame.has_faulty_node(pair)
    if blame.is_at_fault(node):
        return True
    return not blame.has_faulty_node(pair) and outcome not in ("fail", "error")


def _pair_gap(pair: Pair, blame: Blame, evidence: Evidence) -> Gap:
    name = " and ".join(pair)
    for node in pair:
        if node in blame.silent_nodes and node not in evidence.node_faults:
            return Gap(name, f"{node} gave no figure with other partners", _SEE_FINDINGS)
    return gap_on(name, list(pair), evidence)


def cut_gaps(check: MeasuredCheck, evidence: Evidence) -> list[Gap]:
    """A cut that lacks a node carried less than the cluster's load, so it proves nothing."""
    scan = evidence.scans.get(check.measurement)
    if scan is None:
        return [gap_on("", nodes_of(check, evidence), evidence)]
    tried = [trial.start.nodes for trial in evidence.trials_of(check.measurement) if trial.start.purpose == "first"]
    absent = set(scan.pairs or ()) - set(tried)
    took_part = {node for nodes in tried for node in nodes}
    gaps = [gap_on(node, [node], evidence) for node in nodes_of(check, evidence) if node not in took_part]
    return gaps + [gap_on(" and ".join(pair), list(pair), evidence) for pair in sorted(absent)]


def judge_halves(check: TimedCheck, evidence: Evidence) -> Result:
    blame = blame_for(check.measurement, check.limit, evidence)
    cuts = _cuts_of(blame)
    readings = [reading for attempt in _attempts_across_cuts(blame) for reading in attempt.readings]
    if all(reading.outcome in ("pass", "inconclusive") for reading in readings):
        for cut in cuts:
            readings += unmet_by_last_flows([reading for attempt in cut for reading in attempt.readings], SLOWEST)
    result = sum_up(check, readings, cut_gaps(check, evidence), evidence)
    if result.outcome == "error":
        return result
    ratio = oversubscription(blame)
    estimate = f"; oversubscription about {ratio:.1f}:1" if ratio else ""
    statement = f"{result.statement}. {counted(len(cuts), 'cut')}{estimate}{caveat_on_cuts(check, evidence)}"
    return _minding_nccl(replace(result, statement=statement, oversubscription=ratio), evidence)


def caveat_on_cuts(check: MeasuredCheck, evidence: Evidence) -> str:
    """Two nodes have only one cut."""
    is_blind = check.measurement.scope_type.is_cut and not evidence.switches and len(nodes_of(check, evidence)) > 2
    why = f" ({evidence.switches_problem})" if evidence.switches_problem else ""
    return f". Without a switch map{why}, the worst cut may have been missed" if is_blind else ""


def oversubscription(blame: Blame) -> float | None:
    """How many times faster a sound pair is alone than in its worst company."""
    ratios = []
    for pair in filter(blame.met_alone, filter(blame.tried_alone, list(blame.attempts))):
        alone = [attempt.seconds for attempt in blame.attempts[pair] if attempt.is_alone]
        if in_company := [attempt.seconds for attempt in blame.attempts[pair] if not attempt.is_alone]:
            ratios.append(max(1.0, max(in_company) / max(alone)))
    return max(ratios, default=None)
