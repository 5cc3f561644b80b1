"""Runs a stock benchmark, such as nccl-tests, in place of the built-in probe, and reads its output as a log."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_fabric.analysis.readings import flows_of
from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.tools import NVBANDWIDTH_SIZE, tool_arguments
from pytest_fabric.checks.units import format_size
from pytest_fabric.cluster.fleet import MAIN, Fleet, WorkerCalls, call_of
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.importers.formats.nccl_tests.run import CollectiveRun, collective_trials
from pytest_fabric.importers.formats.nvbandwidth.run import CopyRun, copy_trials
from pytest_fabric.importers.model import Content, LoggedTrial, Unreadable
from pytest_fabric.importers.reading import read_lines
from pytest_fabric.node.protocol import Failure, Message
from pytest_fabric.text import counted, listing

_POOL = "job"
_CALL_SECONDS = 30
_POLL_SECONDS = 0.2


class ToolWave:
    """Runs the trials of one wave at the same time. Each trial starts the tool once, on the first node of its group."""

    def __init__(self, fleet: Fleet, recorder: Recorder, trials: Sequence[records.TrialStart], timeout: float) -> None:
        self._fleet, self._recorder, self._timeout = fleet, recorder, timeout
        self._trials = {trial_start.id: trial_start for trial_start in trials}
        self._running = dict(self._trials)

    def run(self) -> None:
        # Stop our own workers first, so that the tool has all of the GPUs' memory.
        self._fleet.stop_pool(MAIN, (node for trial_start in self._trials.values() for node in trial_start.nodes))
        self._call(dict.fromkeys(self._running, call_of("ready")), start="program")
        self._call({number: self._launch_call(trial_start) for number, trial_start in self._running.items()})
        output: dict[int, list[str]] = {number: [] for number in self._running}
        deadline = self._fleet.clock + self._timeout
        while self._running:
            for number, state in self._call(
                dict.fromkeys(self._running, call_of("poll", seconds=_POLL_SECONDS))
            ).items():
                output[number].append(state["output"])
                if state["status"] is not None or state["problem"] or self._fleet.clock > deadline:
                    self._record(self._running.pop(number), "".join(output.pop(number)), state)
        self._fleet.stop_pool(_POOL, (trial_start.nodes[0] for trial_start in self._trials.values()))

    def _call(self, calls: Mapping[int, Message], start: str | None = None) -> dict[int, Any]:
        """Sends each trial's call to its first node and returns the replies. A trial whose call fails is aborted."""
        jobs = {
            number: WorkerCalls({(self._trials[number].nodes[0], 0): call}, _CALL_SECONDS)
            for number, call in calls.items()
        }
        header = {"op": "start" if start else "call", "pool": _POOL, "kind": start}
        replies = {}
        for number, (value, _) in self._fleet.call(jobs, header).items():
            if isinstance(value, Failure):
                self._recorder.add(records.TrialAbort(id=self._running.pop(number).id, **value.to_message()))
            else:
                [replies[number]] = value.values()
        return replies

    def _launch_call(self, trial_start: records.TrialStart) -> Message:
        evidence, env = self._recorder.evidence, {}
        # Choose the GPUs only on one node. Across nodes, the launcher would pass this node's UUIDs to the others.
        if (variable := evidence.run.device_type.visibility_variable) and len(trial_start.nodes) == 1:
            gpus = evidence.inventories[trial_start.nodes[0]].gpus[: trial_start.ranks]
            env[variable] = ",".join(gpu.uuid or "" for gpu in gpus)
        command = tool_arguments(trial_start.measurement, trial_start.nodes, trial_start.ranks)
        return call_of("launch", command=command, env=env, pattern=None, format=None, keeps_output=True)

    def _record(self, trial_start: records.TrialStart, output: str, state: Message) -> None:
        kind, problem = "tool", state["problem"]
        if state["status"] is None and not problem:
            kind, problem = "hang", f"the tool did not end within {self._timeout:g} s"
        elif state["status"]:
            problem = f"the tool exited with status {state['status']}" if state["status"] > 0 else "the tool was killed"
        try:
            logged = self._logged_trial(trial_start, read_lines(output.splitlines(keepends=True)))
        except Unreadable as error:
            where = f"line {error.line} of its output" if (error.line or 0) > 1 else "its output"
            if not problem:
                kind, problem = "output", f"the tool ran, but {where} cannot be used: {error}"
        else:
            problem = problem or logged.problem
            # Wrong data is recorded however the tool ended. Figures are recorded only if it succeeded.
            if logged.fault or not problem:
                for record in replace(logged, problem=None).outcome_records(trial_start.id):
                    self._recorder.add(record)
                return
        last = "\n".join(f"  | {line}" for line in state["last_lines"])
        message = f"{problem}. Its last lines:\n{last}" if last else f"{problem}. It printed nothing"
        self._recorder.add(records.TrialAbort(id=trial_start.id, kind=kind, message=message))

    def _logged_trial(self, trial_start: records.TrialStart, contents: Sequence[Content]) -> LoggedTrial:
        """Returns the trial's figures. Raises Unreadable if the output lacks them or is from other nodes or ranks."""
        wanted, first = trial_start.measurement, trial_start.nodes[0]
        found: list[LoggedTrial] = []
        for content in contents:
            if isinstance(content, CollectiveRun) and wanted.op:
                if not (content.has_heading or content.rows):
                    raise Unreadable(content.problem or "the run has no figure", content.line)
                found += collective_trials(content, content.op or wanted.op, first)
            elif isinstance(content, CopyRun):
                found += copy_trials(content, first, wanted.size or NVBANDWIDTH_SIZE)
        joined = LoggedTrial(wanted, trial_start.nodes, trial_start.ranks, 1)
        if fault := next((each.fault for each in found if each.fault), None):
            return replace(joined, fault=fault, flows={flow: [] for flow in flows_of(wanted, trial_start.ranks)})
        for each in (each for each in found if each.measurement.kind == wanted.kind):
            self._check_group(trial_start, each)
            if each.problem or wanted.is_sized_as(each.measurement.size or 0, trial_start.group_size):
                joined.extend(each)
                joined.repeats, joined.caveat = each.repeats, each.caveat
        lacking = [flow for flow in flows_of(wanted, trial_start.ranks) if flow not in joined.flows]
        if lacking and not joined.problem:
            what = f"{format_size(wanted.size or 0)} {wanted.op}" if lacking == [WHOLE_GROUP] else listing(lacking)
            raise Unreadable(f"it has no figure for {what}")
        return joined

    def _check_group(self, trial_start: records.TrialStart, logged: LoggedTrial) -> None:
        """Refuses output from other nodes. A command that ignores `{hosts}` measures the same nodes for every pair."""
        inventories = self._recorder.evidence.inventories
        logged_nodes = {_short_name(node) for node in logged.nodes}
        names = [{_short_name(node), _short_name(inventories[node].hostname or node)} for node in trial_start.nodes]
        is_same = all(each & logged_nodes for each in names) and logged_nodes <= set().union(*names)
        if not is_same or (len(logged.nodes), logged.ranks) != (len(trial_start.nodes), trial_start.ranks):
            raise Unreadable(
                f"it is from {counted(logged.ranks, 'rank')} on each of {listing(logged.nodes)}, "
                f"and the check is about {trial_start.ranks} on each of {listing(trial_start.nodes)}"
            )


def _short_name(host: str) -> str:
    """The host name without its domain. An IP address is kept whole."""
    return host if host.partition(".")[0].isdigit() else host.partition(".")[0]
