"""Judges `between: halves`, the test across cuts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_fabric.analysis.bisection import largest_size
from pytest_fabric.analysis.blame import Blame, blame_for
from pytest_fabric.analysis.connectivity import Pair, ordered
from pytest_fabric.analysis.cuts import (
    Wave,
    WeakLink,
    has_full_map,
    is_limited_both_ways,
    pair_of,
    proven_rate,
    waves_of,
    weak_link,
)
from pytest_fabric.analysis.readings import SLOWEST, Reading, nodes_of, unmet_by_last_flows
from pytest_fabric.checks.checks import Limit, MeasuredCheck, TimedCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.measured.scans import deciding_attempts, oversubscription, with_nccl_caveats
from pytest_fabric.judge.measured.summaries import Gap, sum_up
from pytest_fabric.judge.measured.timed import gap_on
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted

_AFTER_UNPROVEN = "give a switch map, state `largest_group`, or lower the floor to what is proven."
_AFTER_ONE_MISS = "run it again with a switch map, and ask whether other tenants share the uplinks."


class _Readings(NamedTuple):
    counted: list[Reading]
    unconfirmed: list[Reading]
    """The flows that did not pass with both directions running at once, which is more than the limit asks for."""


def _readings_of(wave: Wave, blame: Blame, limit: Limit) -> list[Reading]:
    attempts = blame.waves.get(wave.start.wave, ())
    if len(attempts) == len(wave.trials):
        return [reading for attempt in attempts for reading in attempt.readings]
    return wave.readings(limit)


def _last_flows(readings: Sequence[Reading]) -> list[Reading]:
    return list(unmet_by_last_flows(readings, SLOWEST))


def _has_miss(readings: Sequence[Reading]) -> bool:
    return any(reading.outcome == "fail" for reading in readings)


def confirmed_misses(measurement: Measurement, limit: Limit, evidence: Evidence) -> list[Wave]:
    """Returns the waves in which the slow pairs of a draw ran again, and missed again."""
    repeats = (wave for wave in waves_of(measurement, evidence) if wave.is_cut and wave.start.repeats_wave)
    return [wave for wave in repeats if _has_miss(wave.unmet(limit))]


def _read_cuts(check: TimedCheck, evidence: Evidence) -> _Readings:
    """Returns the flows of the cuts, and of the retests that missed or broke. A retest that passes erases no miss."""
    measurement, limit = check.measurement, check.limit
    blame, waves = blame_for(measurement, limit, evidence), waves_of(measurement, evidence)
    planned = [_readings_of(wave, blame, limit) for wave in waves if wave.start.purpose == "first"]
    retests = (
        each for each in blame.unmet if each.outcome in ("fail", "error") and each.trial.start.purpose != "first"
    )
    readings = [reading for cut in (*planned, *(each.readings for each in retests)) for reading in cut]
    if all(reading.outcome in ("pass", "inconclusive") for reading in readings):
        readings += [reading for cut in planned for reading in _last_flows(cut)]
    has_missed, unconfirmed = _has_miss(readings), []
    confirmed = confirmed_misses(measurement, limit, evidence)
    for wave in waves:
        if not wave.is_cut or wave.start.purpose == "first" or (has_missed and wave.start.both_ways):
            continue
        # The pairs that lack a figure or delivered wrong data are among the retests above.
        flows = [each for each in _readings_of(wave, blame, limit) if pair_of(each.trial) in wave.rates]
        if wave.is_complete and not _has_miss(flows):
            flows += _last_flows(flows)
        if not wave.start.both_ways or wave in confirmed:
            readings += flows
        else:
            readings += [each for each in flows if each.outcome == "pass"]
            unconfirmed += [each for each in flows if each.outcome != "pass"]
    return _Readings(readings, [] if is_limited_both_ways(waves, limit) else unconfirmed)


def readings_by_pair(check: TimedCheck, evidence: Evidence) -> dict[Pair, list[Reading]]:
    """Returns the readings that a scan's results rest on. A pair that was planned but not measured has none."""
    measurement = check.measurement
    if measurement.scope_type.is_pair_scan:
        deciding = deciding_attempts(measurement, check.limit, evidence)
        return {pair: attempt.readings if attempt else [] for pair, attempt in deciding.items()}
    found: dict[Pair, list[Reading]] = {ordered(a, b, evidence): [] for a, b in _absent_pairs(measurement, evidence)}
    for reading in _read_cuts(check, evidence).counted:
        if reading.flow != SLOWEST:
            found.setdefault(ordered(*pair_of(reading.trial), evidence), []).append(reading)
    return found


def _absent_pairs(measurement: Measurement, evidence: Evidence) -> list[Pair]:
    """Returns the pairs that ran in fewer cuts than were planned for them."""
    scan = evidence.scans.get(measurement)
    tried = Counter(pair for wave in waves_of(measurement, evidence) if wave.is_cut for pair in wave.pairs)
    return sorted(Counter(scan.pairs if scan else ()) - tried)


def cut_gaps(check: MeasuredCheck, evidence: Evidence) -> list[Gap]:
    """Returns a gap for each node or pair that the cuts lacked. Without it, they carried less than the full load."""
    if not evidence.is_scanned(check.measurement):
        return [gap_on("", nodes_of(check, evidence), evidence)]
    planned = (trial.start for trial in evidence.trials_of(check.measurement) if trial.start.purpose == "first")
    took_part = {node for start in planned for node in start.nodes}
    gaps = [gap_on(node, [node], evidence) for node in nodes_of(check, evidence) if node not in took_part]
    absent = _absent_pairs(check.measurement, evidence)
    return gaps + [gap_on(" and ".join(pair), list(pair), evidence) for pair in absent]


def weak_links(measurement: Measurement, limit: Limit, evidence: Evidence) -> list[WeakLink]:
    """Returns those of the links that the scan located which the figures bear out, against this floor."""
    scan = evidence.scans.get(measurement)
    if not (scan and scan.groups):
        return []
    waves, blame = waves_of(measurement, evidence), blame_for(measurement, limit, evidence)
    links = (weak_link(group, waves, limit.quantity.value, blame.has_faulty_node) for group in scan.groups)
    return list(filter(None, links))


def judge_halves(check: TimedCheck, evidence: Evidence) -> Result:
    """Judges the cuts. Every flow must meet the limit, and so must the last flow to finish each sample."""
    measurement = check.measurement
    readings, unconfirmed = _read_cuts(check, evidence)
    result = sum_up(check, readings, cut_gaps(check, evidence), evidence)
    if result.outcome == "error":
        return result
    links = weak_links(measurement, check.limit, evidence)
    ratios = [oversubscription(blame_for(measurement, check.limit, evidence)), *(link.slowdown for link in links)]
    ratio = max(filter(None, ratios), default=None)
    statement = f"{result.statement}{_taking_turns(readings)}. {_cuts_run(check, evidence)}"
    statement += f"; oversubscription about {ratio:.1f}:1" if ratio else ""
    result = replace(result, statement=statement, oversubscription=ratio)
    if result.met and unconfirmed:
        worst = max(unconfirmed, key=lambda reading: reading.badness)
        statement += (
            f". Undecided: with both directions at once, {worst.name(evidence.run.device).replace('->', 'to')} ran at "
            f"{worst.figure}, and no retest confirmed a miss"
        )
        result = replace(result, outcome="inconclusive", statement=statement, advice=_AFTER_ONE_MISS)
    elif result.met:
        result = _with_proven_rate(result, check, evidence)
    return with_nccl_caveats(result, evidence)


def _taking_turns(readings: Sequence[Reading]) -> str:
    waves = {each.trial.start.wave for each in readings if each.flow == SLOWEST and each.outcome == "fail"}
    return f". In {counted(len(waves), 'cut')} the flows took turns at being slow" if waves else ""


def _cuts_run(check: TimedCheck, evidence: Evidence) -> str:
    waves = waves_of(check.measurement, evidence)
    cuts = [wave for wave in waves if wave.is_cut]
    text = counted(len(cuts), "cut")
    if both_ways := sum(cut.start.both_ways for cut in cuts):
        text += f", {both_ways} of them both ways at once"
    if is_limited_both_ways(waves, check.limit):
        text += " (where a miss does not count, since even a single pair misses that way)"
    return text


def _with_proven_rate(result: Result, check: TimedCheck, evidence: Evidence) -> Result:
    """Adds the rate that any cut is shown to give. With `cuts: any`, that rate must meet the floor too."""
    nodes, floor = nodes_of(check, evidence), check.limit.quantity.value
    proven = proven_rate(waves_of(check.measurement, evidence), nodes, check.largest_group, evidence)
    scope = "any cut"
    if not has_full_map(nodes, evidence) and largest_size(len(nodes), check.largest_group) < len(nodes) // 2:
        scope = f"any group of up to {check.largest_group} nodes"
    sentence = f". The cuts prove no rate for {scope}"
    if proven:
        sentence = f". The cuts prove at least {check.limit.dimension.format(proven)} for {scope}"
    result = replace(result, proven=proven, statement=result.statement + sentence)
    if (proven or 0) >= floor:
        return result
    if check.must_prove_any_cut:
        statement = f"{result.statement}, and `cuts: any` needs the floor to be proven"
        return replace(result, outcome="inconclusive", statement=statement, advice=_AFTER_UNPROVEN)
    return replace(result, statement=result.statement + caveat_on_cuts(check, evidence))


def caveat_on_cuts(check: MeasuredCheck, evidence: Evidence) -> str:
    """Returns a sentence to append if there is no switch map. Two nodes need none, as they have only one cut."""
    nodes = nodes_of(check, evidence)
    lacks_a_map = check.measurement.scope_type.is_cut and len(nodes) > 2 and not has_full_map(nodes, evidence)
    why = f" ({evidence.switches_problem})" if evidence.switches_problem else ""
    return f". Without a switch map{why}, the worst cut may have been missed" if lacks_a_map else ""
