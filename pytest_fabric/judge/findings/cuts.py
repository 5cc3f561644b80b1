"""Turns the cuts of `between: halves` into findings, above all the weak links and the nodes behind them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_fabric.analysis.blame import MANY_PAIRS, Blame, blame_for
from pytest_fabric.analysis.connectivity import Pair
from pytest_fabric.analysis.cuts import Wave, WeakLink, pair_of, switch_groups
from pytest_fabric.analysis.readings import Reading
from pytest_fabric.checks.checks import Limit, SpreadCheck, TimedCheck
from pytest_fabric.checks.flows import Flow
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.findings.commands import command_for
from pytest_fabric.judge.findings.finding import Finding
from pytest_fabric.judge.findings.scans import UPLINK_HINT, against, scan_findings, shared_link
from pytest_fabric.judge.measured.cuts import confirmed_misses, weak_links
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing


def cut_findings(
    measurement: Measurement, limit: Limit, results: Sequence[Result], evidence: Evidence
) -> list[Finding]:
    """Returns the findings of one measurement of cuts, given its results against this limit."""
    blame, links = blame_for(measurement, limit, evidence), weak_links(measurement, limit, evidence)
    findings = [_weak_link(link, measurement, limit, blame, evidence) for link in links]
    if any(each.outcome == "fail" and not _crosses(each.pair, links) for each in blame.congested):
        findings.append(shared_link(blame, evidence))
    findings += [_missed_twice(wave, limit, evidence) for wave in confirmed_misses(measurement, limit, evidence)]
    findings += [
        finding
        for finding in scan_findings(measurement, blame, evidence)
        if not (finding.kind == "pair" and _is_due_to(links, (finding.nodes[0], finding.nodes[1]), limit, blame))
    ]
    failed = [result for result in results if result.outcome == "fail"]
    return findings or [_whole_cut(result, evidence) for result in failed[:1]]


def with_links_located(findings: Iterable[Finding]) -> list[Finding]:
    """Merges each `shared_link` finding without `behind` into one with it, if they have a node in common."""
    findings = list(findings)
    located = [each for each in findings if each.behind]
    others: list[Finding] = []
    for finding in reversed([each for each in findings if not each.behind]):
        places = (place for place, each in enumerate(located) if not set(finding.nodes).isdisjoint(each.behind or ()))
        if finding.kind == "shared_link" and (place := next(places, None)) is not None:
            joined = finding.joined_with(located[place])
            located[place] = replace(located[place], nodes=joined.nodes, checks=joined.checks, evidence=joined.evidence)
        else:
            others.insert(0, finding)
    return located + others


def _crosses(pair: Pair, links: Iterable[WeakLink]) -> bool:
    return any(link.is_crossed_by(pair) for link in links)


def _is_due_to(links: Iterable[WeakLink], pair: Pair, limit: Limit, blame: Blame) -> bool:
    """Whether a link explains the pair's miss. One that missed alone needs a link that is too slow for any pair."""
    if any(attempt.has_wrong_data for attempt in blame.attempts[pair]):
        return False
    too_slow = (link for link in links if link.best_rate < limit.quantity.value)
    return _crosses(pair, links if blame.passed_alone(pair) else too_slow)


def _weak_link(link: WeakLink, measurement: Measurement, limit: Limit, blame: Blame, evidence: Evidence) -> Finding:
    sharing = set(link.pairs)
    readings = [each for each in link.cut.readings(limit) if pair_of(each.trial) in sharing]
    figure, nodes = limit.dimension.format, measurement.nodes_among(evidence.run.nodes)
    subject = f"The link from {listing(link.behind)} to the other nodes is"
    if switches := _switches_at(link.behind, nodes, evidence):
        subject = f"The uplinks of {listing(switches)} are"
    on_each_rail = " on its slowest rail" if link.cut.start.ranks > 1 else ""
    message = (
        f"{subject} a bottleneck with {counted(len(link.pairs), 'pair')} running at once: "
        f"{against(figure(link.share), limit)}. The link carries {figure(link.capacity)}{on_each_rail}, and needs "
        f"{figure(len(link.pairs) * limit.quantity.value)}. With fewer beside it, a pair gets {figure(link.best_rate)}."
    )
    finding = _shared_by(readings, message, evidence)
    healthy = [node for node in link.behind if not blame.is_at_fault(node)]
    return replace(finding, nodes=healthy, behind=link.behind, capacity=link.capacity)


def _switches_at(behind: Sequence[str], nodes: Sequence[str], evidence: Evidence) -> list[str]:
    """Returns the map's switch with just those nodes. If one has all the others, the fault could be at either."""
    sides = (behind, [node for node in nodes if node not in behind])
    groups = ((switch_groups([*side, *other], evidence), set(side)) for side, other in (sides, sides[::-1]))
    return sorted({switch for found, side in groups for switch, group in found.items() if set(group) == side})


def _missed_twice(wave: Wave, limit: Limit, evidence: Evidence) -> Finding:
    worst = min(
        (each for each in wave.unmet(limit) if each.assessment and each.outcome == "fail"),
        key=lambda each: each.value,
        default=None,
    )
    involved = {node for pair in wave.pairs for node in pair}
    nodes = [node for node in evidence.run.nodes if node in involved]
    message = (
        f"A link shared by {listing(nodes)} is a bottleneck with {counted(len(wave.trials), 'pair')} running both ways "
        f"at once: {against(worst.figure if worst else 'wrong data', limit)}. The slowest pair meets the limit alone. "
        "The miss came back on new connections."
    )
    return replace(_shared_by(wave.readings(limit), message, evidence), nodes=nodes)


def _shared_by(readings: Sequence[Reading], message: str, evidence: Evidence) -> Finding:
    """Returns a `shared_link` finding with the rail, the trials and the commands of flows that ran at once."""
    rails = {Flow.parse(each.flow).rail for each in readings if each.outcome == "fail"}
    starts = list({each.trial.start.id: each.trial.start for each in readings}.values())
    rail = min(rails, key=lambda each: each or 0, default=None)
    return Finding(
        kind="shared_link",
        nodes=[],
        rail=rail if len(rails) == 1 else None,
        message=message,
        evidence=[start.id for start in starts],
        hint=UPLINK_HINT,
        command="\n".join(filter(None, (command_for(start, evidence, rail) for start in starts[: 4 * MANY_PAIRS]))),
    )


def _whole_cut(result: Result, evidence: Evidence) -> Finding:
    """Returns the finding for a cut that missed although no node, pair or link could be singled out."""
    if isinstance(result.check, TimedCheck):
        figure = against(result.measured, result.check.limit)
    else:
        assert isinstance(result.check, SpreadCheck)
        figure = f"the worst flow is {result.measured} below the median, against a limit of {result.check.spread.text}"
    return Finding(
        kind="shared_link",
        nodes=list(evidence.run.nodes),
        message=f"The network is slow when half of the nodes send to the other half: {figure}.",
        evidence=list(result.trials),
        hint=UPLINK_HINT,
        command=command_for(evidence.trials[result.trials[0]].start, evidence) if result.trials else None,
    )
