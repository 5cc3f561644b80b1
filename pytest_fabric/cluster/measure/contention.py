"""Runs a contention load, in processes of its own, for as long as a measurement takes."""

from collections.abc import Callable
from typing import Any

from pytest_fabric.checks.measurements import Load, Measurement
from pytest_fabric.cluster.fleet import START_SECONDS, Fleet, WorkerCalls, call_of
from pytest_fabric.cluster.groups import hosting_call, joining_calls
from pytest_fabric.cluster.measure.programs import Program
from pytest_fabric.evidence import records
from pytest_fabric.evidence.steps import Member
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.node.protocol import Failure

Measure = Callable[[float], None]
"""Takes the measurement. Its argument is the least number of seconds to sample each flow for."""

_CYCLES_PER_FLOW = 4
"""Each flow is sampled over this many duty cycles, so that it cannot fall wholly within an idle period."""
_POOL = "load"
_CALL_SECONDS = 60


def under_load(fleet: Fleet, recorder: Recorder, measurement: Measurement, measure: Measure) -> None:
    """Calls `measure` while the measurement's load runs, if it has one, and records what the load achieved.

    Nothing is measured if the load does not start.
    """
    load, evidence = measurement.load, recorder.evidence
    if load is None or load.external:
        measure(0)
        return
    nodes = measurement.spare_among(evidence.run.nodes) or fleet.usable(measurement.nodes_among(evidence.run.nodes))
    achieved: dict[str, Any]
    try:
        members = _members(nodes, measurement, fleet, recorder)
        run = _with_program if load.command else _with_pattern
        achieved = {"ranks": len(members), **run(fleet, recorder, load, members, measure)}
    except Failure as failure:
        achieved = {"problem": failure.message}
    recorder.add(records.LoadSummary(measurement=measurement, nodes=nodes, **achieved))
    fleet.stop_pool(_POOL, nodes)


def _members(nodes: list[str], measurement: Measurement, fleet: Fleet, recorder: Recorder) -> list[Member]:
    """Returns the ranks that generate the load: those of the spare GPUs if there are any, and otherwise all."""
    if lost := sorted(set(nodes) - set(fleet.usable(nodes))):
        raise Failure("lost", f"{lost[0]}, where it was to run, cannot be used")
    ranks = len(recorder.evidence.ranks[nodes[0]]) if nodes else 0
    if measurement.spare_gpus >= ranks:
        raise Failure("exception", f"`spare_gpus` leaves none of the {ranks} ranks to measure")
    first = ranks - measurement.spare_gpus if measurement.spare_gpus else 0
    return [(node, rank) for node in nodes for rank in range(first, ranks)]


def _with_pattern(
    fleet: Fleet, recorder: Recorder, load: Load, members: list[Member], measure: Measure
) -> dict[str, Any]:
    """Measures under a built-in traffic pattern. Returns fields for the `LoadSummary`."""
    if len(members) < 2:
        raise Failure("exception", "it needs at least two ranks, and has one")

    def call_all(method: str, **arguments: Any) -> list[Any]:
        job = WorkerCalls(dict.fromkeys(members, call_of(method, **arguments)), _CALL_SECONDS)
        return list(fleet.call_pool(_POOL, job).values())

    fleet.call_pool(
        _POOL, WorkerCalls({member: fleet.opening_call(member) for member in members}, START_SECONDS), start="load"
    )
    [port] = fleet.call_pool(_POOL, WorkerCalls(hosting_call(members, recorder.evidence), _CALL_SECONDS)).values()
    fleet.call_pool(_POOL, WorkerCalls(joining_calls(members, port, recorder.evidence), _CALL_SECONDS))
    cycle = max(call_all("start_load", pattern=load.pattern, size=load.size, duty=load.duty))
    measure(_CYCLES_PER_FLOW * cycle if load.duty < 1 else 0)
    reports = call_all("report_load")
    pause = max(report["pause"] or 0 for report in reports)
    problem = f"it paused for {pause:.1f} s" if pause else None
    if load.duty < 1 and min(report["cycles"] for report in reports) < 2:
        problem = "the measurement was over within one of its idle periods; raise `timeout` or `duty`"
    return {
        "seconds": min(report["seconds"] for report in reports),
        "rate": sum(report["bytes"] / report["seconds"] for report in reports),
        "duty": sum(report["busy"] / report["seconds"] for report in reports) / len(reports),
        "problem": problem,
    }


def _with_program(
    fleet: Fleet, recorder: Recorder, load: Load, members: list[Member], measure: Measure
) -> dict[str, Any]:
    """Measures under the user's command, which must outlast the measurement. Returns fields for the `LoadSummary`."""
    program = Program(fleet, recorder.evidence, _POOL, members)

    def require_running(seconds: float) -> None:
        states = program.poll(seconds)
        for member, state in states.items():
            if state["status"] is not None:
                problem = f"{program.name(member)} ended with status {state['status']}"
                raise program.failure(problem, states, member)

    program.launch(load.command or "")
    require_running(load.warmup or 0)
    start = fleet.clock
    measure(0)
    require_running(0)
    return {"seconds": fleet.clock - start}
