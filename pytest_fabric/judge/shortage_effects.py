"""Finds the misses that a shortage of CPUs or RDMA devices could have caused. They become errors, and blame no node."""

from collections import defaultdict
from dataclasses import replace

from pytest_fabric.analysis.readings import read_trial
from pytest_fabric.analysis.spread import floor_of
from pytest_fabric.checks.checks import Limit, MeasuredCheck, PathCheck, SpreadCheck, TimedCheck
from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.topology import is_about_ports
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.judge.results import Result
from pytest_fabric.judge.shortages import Shortage, shortages


def affected_nodes(measurement: Measurement, evidence: Evidence, limit: Limit | None = None) -> dict[str, Shortage]:
    """Returns the nodes on which a shortage can make the measurement miss the limit, each with its shortage."""

    def find() -> dict[str, Shortage]:
        nodes = measurement.nodes_among(evidence.run.nodes)
        leaves_the_node = not measurement.scope_type.is_local and len(nodes) > 1
        needs_cpus = not evidence.run.device_type.is_gpu or measurement.probe_type.needs_cpus(measurement)
        slows = {"rdma": leaves_the_node, "cpus": leaves_the_node or needs_cpus}
        found = shortages(evidence)
        short = [each for node in nodes for each in found.get(node, ()) if slows[each.kind]]
        harmless = _harmless(short, measurement, limit, evidence) if short and limit else set()
        return {each.node: each for each in short if each.statement not in harmless}

    return evidence.derive(("affected nodes", measurement, limit), find)


def _harmless(short: list[Shortage], measurement: Measurement, limit: Limit, evidence: Evidence) -> set[str]:
    """Returns the statements of the shortages despite which most nodes met the limit.

    Such a shortage does not explain another node's miss.
    """
    trials = evidence.trials_of(measurement)
    passed = (trial for trial in trials if all(each.outcome == "pass" for each in read_trial(trial, limit)))
    met = {node for trial in passed for node in trial.start.nodes}
    outcomes = defaultdict(list)
    for shortage in short:
        outcomes[shortage.statement].append(shortage.node in met)
    return {statement for statement, each in outcomes.items() if sum(each) > max(1, len(each) / 2)}


def shortages_behind(result: Result, evidence: Evidence) -> list[Shortage]:
    """Returns the shortages that could have caused the result's misses.

    The list is empty if even one miss happened on nodes that lack nothing.
    """
    check = result.check
    own = [each for each in shortages(evidence).get(check.node or "", ()) if each.kind == "rdma"]
    # The choice of a path depends on the node's own devices, and not on its speed.
    if isinstance(check, PathCheck) or is_about_ports(check):
        return own
    if not isinstance(check, MeasuredCheck) or not shortages(evidence):
        return []
    limit = check.limit if isinstance(check, TimedCheck) else None
    if isinstance(check, SpreadCheck):
        limit = floor_of(check, evidence)
    if not (affected := affected_nodes(check.measurement, evidence, limit)):
        return []
    places = [evidence.trials[number].start.nodes for number in result.trials]
    places = places or [(check.node,) if check.node else tuple(affected)]
    if not all(any(node in affected for node in place) for place in places):
        return []
    return list(dict.fromkeys(affected[node] for place in places for node in place if node in affected))


def unless_caused_by_shortage(result: Result, evidence: Evidence) -> Result:
    """Turns a miss that a shortage could have caused into an error that names the shortage."""
    if result.outcome != "fail" or result.has_wrong_data or not isinstance(result.check, MeasuredCheck):
        return result
    if not (causes := shortages_behind(result, evidence)):
        return result
    first = causes[0]
    statement = f"not judged, because on {first.node} {first.statement}. With that set-up, {result.statement}"
    return replace(result, outcome="error", statement=statement, advice=first.hint, gpu=None, is_own_setup=True)
