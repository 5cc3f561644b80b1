"""Judges `between: halves`, the test across cuts."""

from dataclasses import replace

from pytest_fabric.analysis.blame import Attempt, Blame, blame_for
from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.readings import SLOWEST, Reading, nodes_of, unmet_by_last_flows
from pytest_fabric.checks.checks import MeasuredCheck, TimedCheck
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.measured.scans import deciding_attempts, oversubscription, with_nccl_caveats
from pytest_fabric.judge.measured.summaries import Gap, sum_up
from pytest_fabric.judge.measured.timed import gap_on
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted


def _cuts_of(blame: Blame) -> list[list[Attempt]]:
    """Returns the attempts of each cut, without the retests."""
    return [wave for wave in blame.waves.values() if wave[0].trial.start.purpose == "first"]


def _attempts_across_cuts(blame: Blame) -> list[Attempt]:
    """Returns the cuts' attempts, and the retests that missed or broke. A retest that passes erases no miss."""
    planned = (attempt for cut in _cuts_of(blame) for attempt in cut)
    return list(dict.fromkeys([*planned, *(each for each in blame.unmet if each.outcome in ("fail", "error"))]))


def readings_by_pair(check: TimedCheck, evidence: Evidence) -> dict[Pair, list[Reading]]:
    """Returns the readings that a scan's results rest on. A pair that was planned but not measured has none."""
    measurement = check.measurement
    if measurement.scope_type.is_pair_scan:
        deciding = deciding_attempts(measurement, check.limit, evidence)
        return {pair: attempt.readings if attempt else [] for pair, attempt in deciding.items()}
    scan = evidence.scans.get(measurement)
    found: dict[Pair, list[Reading]] = {ordered(a, b, evidence): [] for a, b in (scan.pairs if scan else None) or ()}
    for attempt in _attempts_across_cuts(blame_for(measurement, check.limit, evidence)):
        found.setdefault(attempt.pair, []).extend(attempt.readings)
    return found


def cut_gaps(check: MeasuredCheck, evidence: Evidence) -> list[Gap]:
    """Returns a gap for each node or pair that the cuts lacked. Without it, they carried less than the full load."""
    scan = evidence.scans.get(check.measurement)
    if scan is None:
        return [gap_on("", nodes_of(check, evidence), evidence)]
    tried = [trial.start.nodes for trial in evidence.trials_of(check.measurement) if trial.start.purpose == "first"]
    absent = set(scan.pairs or ()) - set(tried)
    took_part = {node for nodes in tried for node in nodes}
    gaps = [gap_on(node, [node], evidence) for node in nodes_of(check, evidence) if node not in took_part]
    return gaps + [gap_on(" and ".join(pair), list(pair), evidence) for pair in sorted(absent)]


def judge_halves(check: TimedCheck, evidence: Evidence) -> Result:
    """Judges the cuts. Every flow must meet the limit, and so must the last flow to finish each sample."""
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
    return with_nccl_caveats(replace(result, statement=statement, oversubscription=ratio), evidence)


def caveat_on_cuts(check: MeasuredCheck, evidence: Evidence) -> str:
    """Returns a sentence to append if there is no switch map. Two nodes need none, as they have only one cut."""
    lacks_a_map = check.measurement.scope_type.is_cut and not evidence.switches and len(nodes_of(check, evidence)) > 2
    why = f" ({evidence.switches_problem})" if evidence.switches_problem else ""
    return f". Without a switch map{why}, the worst cut may have been missed" if lacks_a_map else ""
