"""A stock benchmark as the probe: started once for each group, on its first node, and read as a log would be."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_fabric.analysis.readings import flows_of
from pytest_fabric.checks.measurements import WHOLE_GROUP
from pytest_fabric.checks.tools import NVBANDWIDTH_SIZE, tool_arguments
from pytest_fabric.checks.units import format_size
from pytest_fabric.cluster.fleet import MAIN, Fleet, WorkerCalls, call_of
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.importers.formats.nccl_tests.run import collective_figures
from pytest_fabric.importers.formats.nvbandwidth.run import copy_figures
from pytest_fabric.importers.model import CollectiveRun, Content, CopyRun, Figures, Unreadable
from pytest_fabric.importers.naming import forget_localhost
from pytest_fabric.importers.reading import read_lines
from pytest_fabric.node.protocol import Failure, Message
from pytest_fabric.text import counted, listing

_POOL = "job"
_CALL_SECONDS = 30
_POLL_SECONDS = 0.2


class ToolWave:
    def __init__(self, fleet: Fleet, recorder: Recorder, trials: Sequence[records.TrialStart], timeout: float) -> None:
        self._fleet, self._recorder, self._timeout = fleet, recorder, timeout
        self._trials = {trial_start.id: trial_start for trial_start in trials}
        self._running = dict(self._trials)

    def run(self) -> None:
        # The tool gets all of the GPUs' memory.
        self._fleet.stop_pool(MAIN, (node for trial_start in self._trials.values() for node in trial_start.nodes))
        self._call(dict.fromkeys(self._running, call_of("ready")), start="program")
        self._call({number: self._launching(trial_start) for number, trial_start in self._running.items()})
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

    def _launching(self, trial_start: records.TrialStart) -> Message:
        evidence, env = self._recorder.evidence, {}
        # Not across nodes, where a launcher would hand this node's UUIDs to the others.
        if evidence.run.device == "cuda" and len(trial_start.nodes) == 1:
            gpus = evidence.inventories[trial_start.nodes[0]].gpus[: trial_start.ranks]
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid or "" for gpu in gpus)
        command = tool_arguments(trial_start.measurement, trial_start.nodes, trial_start.ranks)
        return call_of("launch", command=command, env=env, pattern=None, format=None, keeps_output=True)

    def _record(self, trial_start: records.TrialStart, output: str, state: Message) -> None:
        kind, problem = "tool", state["problem"]
        if state["status"] is None and not problem:
            kind, problem = "hang", f"the tool did not end within {self._timeout:g} s"
        elif state["status"]:
            problem = f"the tool exited with status {state['status']}" if state["status"] > 0 else "the tool was killed"
        try:
            figures = self._figures(trial_start, read_lines(output.splitlines(keepends=True)))
        except Unreadable as error:
            where = f"line {error.line} of its output" if (error.line or 0) > 1 else "its output"
            if not problem:
                kind, problem = "output", f"the tool ran, but {where} cannot be used: {error}"
        else:
            problem = problem or figures.problem
            # Wrong data counts however the tool ended. A figure counts only if it ended well.
            if figures.fault or not problem:
                for record in replace(figures, problem=None).outcome_records(trial_start.id):
                    self._recorder.add(record)
                return
        last = "\n".join(f"  | {line}" for line in state["last_lines"])
        message = f"{problem}. {f'Its last lines:{chr(10)}{last}' if last else 'It printed nothing'}"
        self._recorder.add(records.TrialAbort(id=trial_start.id, kind=kind, message=message))

    def _figures(self, trial_start: records.TrialStart, contents: Sequence[Content]) -> Figures:
        """Raises Unreadable unless the output is about this very measurement."""
        wanted, first = trial_start.measurement, trial_start.nodes[0]
        found: list[Figures] = []
        forget_localhost(contents)
        for content in contents:
            if isinstance(content, CollectiveRun) and wanted.op:
                if not (content.has_heading or content.rows):
                    raise Unreadable(content.problem or "the run has no figure", content.line)
                found += collective_figures(content, content.op or wanted.op, first)
            elif isinstance(content, CopyRun):
                found += copy_figures(content, first, wanted.size or NVBANDWIDTH_SIZE)
        joined = Figures(wanted, trial_start.nodes, trial_start.ranks, 1)
        if fault := next((each.fault for each in found if each.fault), None):
            return replace(joined, fault=fault, flows={flow: [] for flow in flows_of(wanted, trial_start.ranks)})
        for each in (each for each in found if each.measurement.kind == wanted.kind):
            self._check_group(trial_start, each)
            if each.problem or wanted.is_sized_as(each.measurement.size or 0, trial_start.group_size):
                joined.take_in(each)
                joined.repeats, joined.caveat = each.repeats, each.caveat
        lacking = [flow for flow in flows_of(wanted, trial_start.ranks) if flow not in joined.flows]
        if lacking and not joined.problem:
            what = f"{format_size(wanted.size or 0)} {wanted.op}" if lacking == [WHOLE_GROUP] else listing(lacking)
            raise Unreadable(f"it has no figure for {what}")
        return joined

    def _check_group(self, trial_start: records.TrialStart, figures: Figures) -> None:
        """A command that ignores `{hosts}` would measure the same nodes for every pair."""
        inventories = self._recorder.evidence.inventories
        logged = {_short(node) for node in figures.nodes}
        names = [{_short(node), _short(inventories[node].hostname or node)} for node in trial_start.nodes]
        is_same = all(each & logged for each in names) and logged <= set().union(*names)
        if not is_same or (len(figures.nodes), figures.ranks) != (len(trial_start.nodes), trial_start.ranks):
            raise Unreadable(
                f"it is from {counted(figures.ranks, 'rank')} on each of {listing(figures.nodes)}, "
                f"and the check is about {trial_start.ranks} on each of {listing(trial_start.nodes)}"
            )


def _short(host: str) -> str:
    return host if host.partition(".")[0].isdigit() else host.partition(".")[0]
