"""The findings of one scan of pairs or cuts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge import advice
from pytest_fabric.judge.attempts import Attempt
from pytest_fabric.judge.blame import Blame, Streak
from pytest_fabric.judge.commands import command_for
from pytest_fabric.judge.connectivity import Pair, cut_pairs
from pytest_fabric.judge.findings import MANY_PAIRS, Finding
from pytest_fabric.judge.misses import everywhere, ids_of, misses_in, rail_of, shown, worst_first
from pytest_fabric.judge.readings import gap_of
from pytest_fabric.judge.results import counted, listing
from pytest_fabric.judge.scans import planned_pairs
from pytest_fabric.judge.uplink_findings import across_islands, leaves_apart, slow_uplink, stranded
from pytest_fabric.spec.measurements import Measurement, RailFlow


def scan_findings(measurement: Measurement, blame: Blame, evidence: Evidence) -> Iterator[Finding]:
    """For the misses that are not excused as only slow together."""
    missing = {node for attempt in blame.unmet if attempt.outcome == "fail" for node in attempt.pair}
    for node, streaks in (blame.slow_nodes | (blame.of_pairs.slow_nodes if blame.of_pairs else {})).items():
        if node in missing:
            yield _slow_node(node, streaks, evidence)
    for node, streak in blame.silent_nodes.items():
        partners = listing([attempt.partner_of(node) for attempt in streak.attempts])
        message = f"{node} gave no figure with {partners}, which work with others"
        yield _unmeasured([node], message, streak.attempts, evidence)

    is_scan = measurement.scope == "pairs" and evidence.is_scanned(measurement)
    pairs = planned_pairs(measurement, evidence) if is_scan else list(blame.attempts)
    standing = {pair: blame.standing(pair) for pair in pairs if not blame.is_explained(pair)}
    slow = [attempt for attempt in standing.values() if attempt and attempt.outcome == "fail"]
    if divided := across_islands(slow, blame, is_cut=measurement.scope == "halves"):
        yield stranded(divided, blame.of_pairs or blame, evidence)
        slow = [attempt for attempt in slow if attempt not in divided]
    if measurement.scope == "halves":
        # Only a few pairs of a cut are remeasured. Of the rest, nothing is known but that the cut was slow.
        shared = blame.shows_a_shared_link
        slow = [
            each
            for each in slow
            if each.is_alone or each.has_wrong_data or (not shared and blame.tried_alone(each.pair))
        ]
    if len(slow) == len(standing) > MANY_PAIRS:
        yield everywhere(slow, evidence)
    elif len(slow) > MANY_PAIRS and (leaves := leaves_apart(slow, standing, evidence)):
        yield slow_uplink(slow, leaves, evidence)
    else:
        yield from (_slow_pair(attempt, blame, evidence) for attempt in slow)
    lacking = [
        _unmeasured(list(pair), f"{' and '.join(pair)} gave no figure", [attempt] if attempt else [], evidence)
        for pair, attempt in standing.items()
        if pair not in cut_pairs(evidence)
        and ((attempt and attempt.trial.aborted) or (is_scan and (attempt is None or attempt.outcome == "error")))
        and not (attempt and attempt.outcome == "fail")
    ]
    if len(lacking) > MANY_PAIRS:
        example = max(lacking, key=lambda finding: bool(finding.evidence))
        nodes = list(dict.fromkeys(node for finding in lacking for node in finding.nodes))
        message = f"{len(lacking):,} pairs gave no figure, and no node explains it. For example, {example.message}"
        lacking = [replace(example, nodes=nodes, message=message)]
    yield from lacking


def _slow_node(node: str, streaks: Sequence[Streak], evidence: Evidence) -> Finding:
    attempts = list(dict.fromkeys(attempt for streak in streaks for attempt in streak.attempts))
    worst = worst_first(
        reading
        for streak in streaks
        for attempt in streak.attempts
        if (attempt.is_alone or attempt.has_wrong_data) and attempt.partner_of(node) in streak.convincing
        for reading in attempt.readings_on(node, streak.lane, "fail")
    )[0]
    # A slow rail can hold the others back when all are busy, so the rails alone say where the fault is.
    lanes = [streak.lane for streak in streaks if not streak.lane.together] or [streak.lane for streak in streaks]
    rails = sorted({lane.rail for lane in lanes if lane.rail is not None})
    directions = {lane.direction for lane in lanes if lane.direction}
    direction = "both" if len(directions) > 1 else next(iter(directions), None)
    how = {"out": " when it sends", "in": " when it receives", "both": " in both directions", None: ""}[direction]
    if rails and worst.trial.begun.ranks > 1:
        how += f" on rail{'s' * (len(rails) > 1)} {', '.join(map(str, rails))}"
        how += " with all rails busy" * lanes[0].together
    partners = counted(len({attempt.partner_of(node) for attempt in attempts}), "partner")
    hint = "check its cable, NIC and switch port, and the NIC's PCIe link."
    if lanes[0].together:
        hint = "each rail is fast enough alone: look for rails that share a NIC or a PCIe link."
    nics = _nics_used(worst.trial.begun.measurement, [node], rails, evidence)
    return Finding(
        kind="node",
        nodes=[node],
        rail=rails[0] if len(rails) == 1 else None,
        direction=direction,
        message=f"{node} misses the limit{how}, with {partners}; the worst is {shown(worst, evidence)}.{nics}",
        evidence=ids_of(attempts),
        hint=advice.AFTER_WRONG_DATA if worst.faults else hint,
        command=command_for(worst.trial.begun, evidence, rail_of(worst)),
    )


def _slow_pair(attempt: Attempt, blame: Blame, evidence: Evidence) -> Finding:
    pair: Pair = attempt.pair
    missed = misses_in([attempt])
    rails, direction = {rail_of(reading) for reading in missed}, None
    if attempt.trial.begun.measurement.probe == "message":
        senders = {attempt.trial.begun.nodes[RailFlow.parse(reading.flow).source] for reading in missed}
        direction = "both" if len(senders) > 1 else "out" if pair[0] in senders else "in"
    message = (
        f"{' and '.join(pair)} miss the limit together, and neither node explains it: {shown(missed[0], evidence)}."
    )
    hint = "check the switches and cables on the route between them."
    if blame.met_alone(pair):
        message += " They met it when measured again, so the fault comes and goes."
    elif not blame.tried_alone(pair):
        hint = "run these thresholds on the hardware: the pair was only measured while others ran."
    elif len(evidence.run.nodes) == 2:
        hint = "check both nodes and the route between them; a third node would tell them apart."
    return Finding(
        kind="pair",
        nodes=list(pair),
        rail=next(iter(rails)) if len(rails) == 1 else None,
        direction=direction,
        message=message + _nics_used(attempt.trial.begun.measurement, pair, rails, evidence),
        evidence=ids_of(blame.attempts[pair]),
        hint=advice.AFTER_WRONG_DATA if missed[0].faults else hint,
        command=command_for(attempt.trial.begun, evidence, rail_of(missed[0])),
    )


def _nics_used(measurement: Measurement, nodes: Sequence[str], rails: Iterable[int | None], evidence: Evidence) -> str:
    """A sentence to append for each node, where NCCL's log names NICs. A rail's number alone does not identify one."""
    numbers = sorted(rail for rail in rails if rail is not None)
    sentences = ""
    for node in nodes:
        by_rail = evidence.channels.get((measurement, node), {})
        used = [
            f"{' and '.join(nics)} for rail {rail}"
            for rail in numbers
            if (nics := sorted({channel.nic for channel in by_rail.get(rail, ()) if channel.nic}))
        ]
        if used:
            sentences += f" On {node}, NCCL used {', '.join(used)}."
    return sentences


def _unmeasured(nodes: list[str], message: str, attempts: Sequence[Attempt], evidence: Evidence) -> Finding:
    lacking = [reading for attempt in attempts for reading in attempt.readings if reading.outcome == "error"]
    gap = gap_of(lacking[0], evidence) if lacking else None
    return Finding(
        kind="unmeasured",
        nodes=nodes,
        message=f"{message}: {gap.reason}." if gap else f"{message}.",
        evidence=ids_of(attempts),
        hint=gap.advice if gap else "measure the pair.",
        command=command_for(lacking[0].trial.begun, evidence, rail_of(lacking[0])) if lacking else None,
    )
