"""Gathers the findings of a run, one for each cause, and says which results each explains."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_fabric.analysis.blame import MANY_PAIRS, blame_for
from pytest_fabric.analysis.connectivity import unreachable_pairs
from pytest_fabric.analysis.outcomes import Outcome
from pytest_fabric.analysis.readings import nodes_of
from pytest_fabric.analysis.spread import floor_of
from pytest_fabric.checks.checks import (
    Check,
    ConnectivityCheck,
    IdenticalNodesCheck,
    MeasuredCheck,
    NodeWorksCheck,
    PathCheck,
    SpreadCheck,
    TimedCheck,
)
from pytest_fabric.checks.measurements import QUIET
from pytest_fabric.checks.topology import CLIQUE, key_of
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.findings import advice
from pytest_fabric.judge.findings.commands import command_for, connection_command
from pytest_fabric.judge.findings.environment import environment_findings
from pytest_fabric.judge.findings.finding import Finding
from pytest_fabric.judge.findings.scans import scan_findings, shared_link, whole_cut_finding
from pytest_fabric.judge.findings.unusable_nodes import has_withheld_gpus, unusable_node_findings
from pytest_fabric.judge.hardware.identical import GPU_COUNT, differences
from pytest_fabric.judge.hardware.nvlink import clique_difference
from pytest_fabric.judge.measured import spread
from pytest_fabric.judge.measured.jobs import is_held_back
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.shortage_effects import affected_nodes
from pytest_fabric.judge.shortages import Shortage
from pytest_fabric.text import counted

_ORDER = ("environment", "node", "unmeasured", "shared_link", "pair")


def find_causes(results: Sequence[Result], evidence: Evidence) -> list[Finding]:
    # A check that is not required changes nothing, so it blames nobody. Nor does one under load, which slows
    # whichever nodes it happens to land on.
    required = [result for result in results if result.check.required and result.check.under in (None, QUIET)]
    unmet = [result for result in required if not result.met]
    findings = [
        *unusable_node_findings(results, evidence),
        *_of_cut_pairs(unmet, evidence),
        *_of_scans(required, evidence),
        *_of_single_nodes(required, evidence),
    ]
    merged = [_with_what_follows(finding, unmet, evidence) for finding in _one_per_cause(findings)]
    told = {finding.hint for finding in merged if finding.kind == "environment"}
    of_the_set_up = [each for each in environment_findings(evidence, required) if each.checks or each.hint not in told]
    merged += (finding for finding in of_the_set_up if finding.checks)
    merged.sort(key=lambda finding: _ORDER.index(finding.kind))
    # Those that explain no result come after those that do.
    return merged + [finding for finding in of_the_set_up if not finding.checks]


def _one_per_cause(findings: Iterable[Finding]) -> list[Finding]:
    causes: dict[tuple[str, ...], Finding] = {}
    # Nodes first, so that a pair with a bad node in it is put down to that node.
    for finding in sorted(findings, key=lambda finding: not finding.is_bad_node):
        key = ("node", *finding.nodes) if finding.is_bad_node else (finding.kind, *finding.nodes)
        if finding.kind in ("shared_link", "environment"):
            key = (finding.kind, finding.hint)
        elif bad := [("node", node) for node in finding.nodes if ("node", node) in causes and len(finding.nodes) == 2]:
            key, finding = bad[0], replace(causes[bad[0]], checks=finding.checks, evidence=finding.evidence)
        causes[key] = causes[key].joined_with(finding) if key in causes else finding
    return list(causes.values())


def _of_cut_pairs(unmet: Sequence[Result], evidence: Evidence) -> Iterator[Finding]:
    cut = unreachable_pairs(evidence)
    checks = [each.check.id for each in unmet if isinstance(each.check, ConnectivityCheck)]
    for (a, b), (rail, problem) in cut.items():
        finding = Finding(
            kind="unmeasured",
            nodes=[a, b],
            rail=rail,
            checks=checks,
            message=f"{a} and {b} cannot connect ({problem}).",
            hint=advice.AFTER_NO_CONNECTION,
            command=connection_command(a, b, evidence, rail),
        )
        if len(cut) > MANY_PAIRS:
            involved = {node for pair in cut for node in pair}
            nodes = [node for node in evidence.run.nodes if node in involved]
            message = f"{counted(len(cut), 'pair')} of nodes cannot connect, for example {problem}."
            yield replace(finding, kind="environment", nodes=nodes, message=message)
            return
        yield finding


def _of_scans(required: Sequence[Result], evidence: Evidence) -> Iterator[Finding]:
    scans = defaultdict(list)
    for result in required:
        check = result.check
        if isinstance(check, TimedCheck | SpreadCheck) and check.measurement.scope_type.is_scan:
            limit = check.limit if isinstance(check, TimedCheck) else floor_of(check, evidence)
            trials = evidence.trials_of(check.measurement)
            if limit and trials and not check.measurement.obstacle(trials[0].start.group_size):
                scans[check.measurement, limit].append(result)
    # Scans of pairs first: they tell a rail and a direction, and their findings' words are the ones kept.
    for measurement, limit in sorted(
        scans, key=lambda scan: (scan[0].scope_type.is_cut, not scan[0].probe_type.has_rail_flows)
    ):
        unmet = [result for result in scans[measurement, limit] if not result.met]
        blame = blame_for(measurement, limit, evidence)
        findings = list(scan_findings(measurement, blame, evidence))
        if blame.shows_a_shared_link and measurement.scope_type.is_pair_scan:
            yield shared_link(blame, evidence)  # Pairs that are only slow together fail none of the scan's tests.
        elif blame.shows_a_shared_link:
            findings.insert(0, shared_link(blame, evidence))
        failed = [result for result in scans[measurement, limit] if result.outcome == "fail"]
        if failed and not findings and measurement.scope_type.is_cut:
            findings = [whole_cut_finding(failed[0], evidence)]
        for finding in findings:
            # A node at fault has its own test, and the fabric's test leaves it out.
            has_own_test = finding.is_bad_node and any(each.check.node in finding.nodes for each in unmet)
            explained = [
                each for each in unmet if each.check.node in finding.nodes or not (each.check.node or has_own_test)
            ]
            if not _follows_from_a_shortage(finding, explained, affected_nodes(measurement, evidence, limit)):
                yield replace(finding, checks=[result.check.id for result in explained])


def _follows_from_a_shortage(finding: Finding, explained: Sequence[Result], short: Mapping[str, Shortage]) -> bool:
    """`short` has the nodes on which the job lacks CPUs or RDMA devices. Their slow pairs blame neither end."""
    if not short or any(result.has_wrong_data for result in explained):
        return False
    kinds = {short[node].kind for node in finding.nodes if node in short}
    # Too few CPUs slow a node down, but only closed RDMA devices can keep it from giving a figure.
    if (finding.kind in ("node", "pair") and kinds) or (finding.kind == "unmeasured" and "rdma" in kinds):
        return True
    return bool(explained) and all(result.is_own_setup for result in explained)


def _of_single_nodes(required: Sequence[Result], evidence: Evidence) -> Iterator[Finding]:
    """Misses that need no comparing of pairs, since they happened inside one node or show in its own log."""
    outcomes: dict[str, Counter[Outcome]] = defaultdict(Counter)
    for result in (result for result in required if result.check.node):
        outcomes[result.check.limit_id][result.outcome] += 1
    for result in (result for result in required if result.outcome == "fail"):
        check = result.check
        is_everywhere = _lacks_a_contrast(check, outcomes[check.limit_id])
        tenants_own: set[str] = set()
        is_local = not isinstance(check, MeasuredCheck) or check.measurement.scope_type.is_local
        statements = {}
        if isinstance(check, IdenticalNodesCheck):
            found = differences(evidence.inventories, evidence.ranks)
            statements = {node: difference.message for difference in found for node in difference.odd_nodes}
            tenants_own = {node for node in statements if has_withheld_gpus(evidence.inventories[node])}
            tenants_own -= {node for each in found if each.subject != GPU_COUNT for node in each.odd_nodes}
        elif key_of(check) == CLIQUE:
            odd = clique_difference(evidence)
            statements = dict.fromkeys(odd.odd_nodes, odd.message) if odd else {}
        elif result.job and is_held_back(result):
            statements = {result.job.slowest.node: f"{check.family}.{check.name}: {result.statement}"}
        elif isinstance(check, SpreadCheck):
            slow = spread.slow_nodes(check, evidence) if is_local else []
            statements = dict.fromkeys(slow, f"{check.family}.{check.name} falls too far below the median")
        elif check.node and not isinstance(check, NodeWorksCheck) and (is_local or isinstance(check, PathCheck)):
            statements = {check.node: f"{check.family}.{check.name}: {result.statement}"}
        for node, statement in statements.items():
            trials = [trial.start for number in result.trials if node in (trial := evidence.trials[number]).start.nodes]
            yield Finding(
                kind="environment" if is_everywhere or result.is_own_setup or node in tenants_own else "node",
                nodes=[node],
                gpu=result.gpu,
                checks=[check.id],
                message=f"{'No node meets this limit. On ' if is_everywhere else ''}{node}: {statement}.",
                evidence=[trial_start.id for trial_start in trials],
                hint=result.advice or "",
                command=command_for(trials[0], evidence) if trials else None,
            )


def _lacks_a_contrast(check: Check, outcomes: Counter[Outcome]) -> bool:
    """A limit that no node meets singles out none: the container or the limit itself is the likelier cause.

    A node that could not be measured shows nothing. Where only one could, its own hardware's report still counts.
    """
    if outcomes.total() < 2 or outcomes["pass"] or outcomes["inconclusive"]:
        return False
    return outcomes["fail"] > 1 or isinstance(check, MeasuredCheck)


def _with_what_follows(finding: Finding, unmet: Sequence[Result], evidence: Evidence) -> Finding:
    """Whatever runs across many nodes waits for the slowest, and cannot run at all with one missing."""
    following = []
    for result in unmet:
        check = result.check
        if not isinstance(check, TimedCheck) or check.obstacle or check.node:
            continue
        scope, nodes = check.measurement.scope_type, set(finding.nodes)
        if finding.kind in ("unmeasured", "environment"):
            applies = result.outcome == "error" and not (scope.is_pair_scan and finding.is_bad_node)
        else:
            applies = result.outcome == "fail" and scope.spans_all_nodes and bool(finding.evidence)
        if applies and nodes.issubset(nodes_of(check, evidence)):
            following.append(check.id)
    return replace(finding, checks=list(dict.fromkeys(finding.checks + following)))
