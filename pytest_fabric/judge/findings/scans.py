"""The findings of one scan of pairs or cuts: slow nodes, slow pairs, and links that many pairs share."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_fabric.analysis.blame import MANY_PAIRS, PAIRS_THAT_SHOW_A_DIVIDE, Attempt, Blame, Streak
from pytest_fabric.analysis.connectivity import Pair, unreachable_pairs
from pytest_fabric.analysis.readings import Reading
from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.findings import advice
from pytest_fabric.judge.findings.commands import command_for
from pytest_fabric.judge.findings.finding import Finding
from pytest_fabric.judge.measured.scans import oversubscription, planned_pairs
from pytest_fabric.judge.measured.summaries import gap_of
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing


def misses_in(attempts: Iterable[Attempt]) -> list[Reading]:
    return worst_first(reading for attempt in attempts for reading in attempt.readings if reading.outcome == "fail")


def worst_first(missed: Iterable[Reading]) -> list[Reading]:
    """Wrong data first, then the slowest."""
    return sorted(missed, key=lambda reading: -reading.badness if reading.assessment else float("-inf"))


def ids_of(attempts: Sequence[Attempt]) -> list[int]:
    return sorted({attempt.trial.start.id for attempt in attempts})


def rail_of(reading: Reading) -> int | None:
    return Flow.parse(reading.flow).rail


def shown(reading: Reading, evidence: Evidence) -> str:
    return f"{reading.name(evidence.run.device)}{':' if reading.faults else ' at'} {reading.figure}"


def everywhere(slow: Sequence[Attempt], evidence: Evidence) -> Finding:
    best = misses_in(slow)[-1]
    involved = {node for attempt in slow for node in attempt.pair}
    return Finding(
        kind="environment",
        nodes=[node for node in evidence.run.nodes if node in involved],
        message=f"All {len(slow):,} pairs miss the limit, so no node stands out; the best is {shown(best, evidence)}.",
        evidence=ids_of(slow),
        hint="check that the limit suits this network, and that the traffic takes it: see `transport`.",
        command=command_for(best.trial.start, evidence, rail_of(best)),
    )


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

    is_scan = measurement.scope_type.is_pair_scan and evidence.is_scanned(measurement)
    pairs = planned_pairs(measurement, evidence) if is_scan else list(blame.attempts)
    standing = {pair: blame.standing(pair) for pair in pairs if not blame.has_faulty_node(pair)}
    slow = [attempt for attempt in standing.values() if attempt and attempt.outcome == "fail"]
    if divided := across_islands(slow, blame, is_cut=measurement.scope_type.is_cut):
        yield stranded(divided, blame.of_pairs or blame, evidence)
        slow = [attempt for attempt in slow if attempt not in divided]
    if measurement.scope_type.is_cut:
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
        if pair not in unreachable_pairs(evidence)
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
    if rails and worst.trial.start.ranks > 1:
        how += f" on rail{'s' * (len(rails) > 1)} {', '.join(map(str, rails))}"
        how += " with all rails busy" * lanes[0].together
    partners = counted(len({attempt.partner_of(node) for attempt in attempts}), "partner")
    hint = "check its cable, NIC and switch port, and the NIC's PCIe link."
    if lanes[0].together:
        hint = "each rail is fast enough alone: look for rails that share a NIC or a PCIe link."
    nics = _nics_used(worst.trial.start.measurement, [node], rails, evidence)
    return Finding(
        kind="node",
        nodes=[node],
        rail=rails[0] if len(rails) == 1 else None,
        direction=direction,
        message=f"{node} misses the limit{how}, with {partners}; the worst is {shown(worst, evidence)}.{nics}",
        evidence=ids_of(attempts),
        hint=advice.AFTER_WRONG_DATA if worst.faults else hint,
        command=command_for(worst.trial.start, evidence, rail_of(worst)),
    )


def _slow_pair(attempt: Attempt, blame: Blame, evidence: Evidence) -> Finding:
    pair: Pair = attempt.pair
    missed = misses_in([attempt])
    rails, direction = {rail_of(reading) for reading in missed}, None
    if attempt.trial.start.measurement.probe_type.has_rail_flows:
        senders = {attempt.trial.start.nodes[Flow.parse(reading.flow).sender] for reading in missed}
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
        message=message + _nics_used(attempt.trial.start.measurement, pair, rails, evidence),
        evidence=ids_of(blame.attempts[pair]),
        hint=advice.AFTER_WRONG_DATA if missed[0].faults else hint,
        command=command_for(attempt.trial.start, evidence, rail_of(missed[0])),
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
        command=command_for(lacking[0].trial.start, evidence, rail_of(lacking[0])) if lacking else None,
    )


_UPLINK_HINT = "ask for the uplinks' capacity and state, or for nodes under one switch. Run the commands at once."
_SLOW_UPLINK_HINT = "ask for the state and capacity of those uplinks."


def shared_link(blame: Blame, evidence: Evidence) -> Finding:
    slowed = sorted(blame.congested, key=lambda attempt: attempt.trial.start.id)
    worst = misses_in(slowed)[0]
    company = blame.waves[worst.trial.start.wave]
    # Of the cuts' misses only a few are measured alone, and the rest may be behind other uplinks.
    untried = [each for each in blame.unmet if not blame.tried_alone(each.pair) and _is_unexplained(each.pair, blame)]
    others = untried if worst.trial.start.measurement.scope_type.is_cut else []
    involved = {node for each in [*slowed, *company, *others] if each.outcome != "pass" for node in each.pair}
    nodes = [node for node in evidence.run.nodes if node in involved and not blame.is_at_fault(node)]
    ratio = oversubscription(blame) or 1
    message = (
        f"Pairs that are fine alone are slow together, twice over: {shown(worst, evidence)} with "
        f"{counted(len(company), 'pair')} at once, and {ratio:.1f} times as fast alone."
    )
    paths = [[evidence.switches.get(node, ())[-1:] for node in attempt.pair] for attempt in slowed]
    if all(a and b and a != b for a, b in paths):
        routes = [{a[0], b[0]} for a, b in paths]
        if len(common := set.intersection(*routes)) == 1:
            message += f" All of them use the uplinks of {common.pop()}."
        else:
            message += f" All of them cross between {listing(sorted(set.union(*routes)))}."
    commands = [command_for(attempt.trial.start, evidence, rail_of(worst)) for attempt in company[:MANY_PAIRS]]
    rails = {rail_of(reading) for reading in misses_in(slowed)}
    return Finding(
        kind="shared_link",
        nodes=nodes,
        rail=next(iter(rails)) if len(rails) == 1 else None,
        message=message,
        evidence=ids_of([attempt for each in slowed for attempt in blame.attempts[each.pair]]),
        hint=_UPLINK_HINT,
        command="\n".join(filter(None, commands)),
    )


def _is_unexplained(pair: Pair, blame: Blame) -> bool:
    return not (blame.has_faulty_node(pair) or blame.is_across_a_divide(pair))


def across_islands(slow: Sequence[Attempt], blame: Blame, *, is_cut: bool) -> dict[Attempt, None]:
    """The slow pairs between sets of nodes that are fast among themselves, if there are many."""
    islands = (blame.of_pairs or blame).islands
    across = [attempt for attempt in slow if islands.separate(attempt.pair) and not attempt.has_wrong_data]
    if blame.of_pairs:
        is_shown = bool(blame.of_pairs.divides())
    else:
        alone = sum(attempt.is_alone for attempt in across)
        # Cuts hold few pairs. If a shared link slowed them, their islands are only those who were spared.
        is_telling = not blame.congested if is_cut else len(across) > MANY_PAIRS
        is_shown = is_telling and alone >= PAIRS_THAT_SHOW_A_DIVIDE
    has_two_sides = any(min(map(islands.size, attempt.pair)) > 1 for attempt in across)
    return dict.fromkeys(across) if is_shown and has_two_sides else {}


def stranded(divided: Collection[Attempt], blame: Blame, evidence: Evidence) -> Finding:
    involved = {node for attempt in divided for node in attempt.pair}
    sound = sum(not blame.is_at_fault(node) for node in evidence.run.nodes)
    nodes = [node for node in evidence.run.nodes if node in involved and 2 * blame.islands.size(node) <= sound]
    if len(_leaves_of(involved.difference(nodes), evidence)) == 1:
        # Between two leaves, the fault could be at either.
        nodes = [node for node in evidence.run.nodes if node in involved]
    leaves = sorted(_leaves_of(nodes, evidence))
    where = f"through the uplinks of {listing(leaves)}" if leaves else f"that lead away from {listing(nodes)}"
    message = f"All {len(divided):,} pairs {where} miss the limit, though those nodes meet it with others nearby."
    finding = everywhere(list(divided), evidence)
    return replace(finding, kind="shared_link", nodes=nodes, message=message, hint=_SLOW_UPLINK_HINT)


def _leaves_of(nodes: Iterable[str], evidence: Evidence) -> frozenset[str]:
    return frozenset(leaf for node in nodes for leaf in evidence.switches.get(node, ())[-1:])


def leaves_apart(slow: Sequence[Attempt], standing: Mapping[Pair, Attempt | None], evidence: Evidence) -> list[str]:
    """The leaves concerned, if the slow pairs are just all those that were measured between them."""
    routes = {_leaves_of(attempt.pair, evidence) for attempt in slow}
    on_them = [pair for pair, attempt in standing.items() if attempt and _leaves_of(pair, evidence) in routes]
    if any(len(route) < 2 for route in routes) or len(on_them) > len(slow):
        return []
    return sorted(frozenset.intersection(*routes) or frozenset.union(*routes))


def slow_uplink(slow: Sequence[Attempt], leaves: list[str], evidence: Evidence) -> Finding:
    message = f"All {len(slow):,} pairs through the uplinks of {listing(leaves)} miss the limit, and no others do."
    return replace(everywhere(slow, evidence), kind="shared_link", message=message, hint=_SLOW_UPLINK_HINT)


def whole_cut_finding(result: Result, evidence: Evidence) -> Finding:
    """For a cut that missed although no pair could be singled out."""
    return Finding(
        kind="shared_link",
        nodes=list(evidence.run.nodes),
        message=f"A cut through the cluster is too slow with all its pairs busy: {result.measured}.",
        evidence=list(result.trials),
        hint=_UPLINK_HINT,
        command=command_for(evidence.trials[result.trials[0]].start, evidence) if result.trials else None,
    )
