"""Judges a scripted job, either live or as an imported log, without starting a process."""

from dataclasses import dataclass, field
from itertools import count

import pytest

from pytest_fabric.cli import main
from pytest_fabric.cluster.transport.agents import Answer
from pytest_fabric.node.programs import ProgramOutput
from pytest_fabric.run.stored import judge_folder
from tests.support.simulator.job_model import JobModel
from tests.support.simulator.simulation import judge, measure
from tests.support.suite_rules import confirmed_by_the_suites

PATTERN = r"step (?P<step>\d+) took (?P<ms>[\d.]+)"
STEP_ONLY = r"step (?P<step>\d+)"


@dataclass
class ScriptedJob(JobModel):
    """Each node has one rank, whose script goes through the node's real reader on the model's clock."""

    scripts: tuple = ()
    status: int | None = 0
    """What each rank exits with when its script is over. A rank without a script ends with the others."""
    _outputs: dict = field(default_factory=dict)

    def _run_program(self, requests, call):
        arguments = call["arguments"]
        if call["method"] == "launch":
            self._outputs = {node: ProgramOutput(arguments["pattern"], arguments["format"]) for node in requests}
            self._unread = {node: each[::-1] for node, each in zip(self.nodes, self.scripts, strict=True)}
        if call["method"] != "poll":
            return super()._run_program(requests, call)
        self._age += arguments["seconds"]
        for node, unread in self._unread.items():
            while unread and unread[-1][0] <= self._age:
                time, text = unread.pop()
                self._outputs[node].add(text.encode(), time)
        states = {}
        for node, script in zip(self.nodes, self.scripts, strict=True):
            status = None if (self._unread[node] if script else any(self._unread.values())) else self.status
            if status is not None:
                self._outputs[node].add(b"", self._age)
            states[node] = Answer([{**self._outputs[node].take(), "status": status}], arguments["seconds"])
        return states


class Jobs:
    def __init__(self, path):
        self._path, self._numbers = path, count()

    def live(self, kind, limits, *scripts, status=0):
        """`kind` names the output's shape, or is a pattern. Returns the one result of `step_time`."""
        self._start(kind, limits)
        self.folder.mkdir()
        measure(ScriptedJob([len(scripts)], scripts=scripts, status=status), self._thresholds, self.folder)
        self._judge = lambda: judge(self.folder).report.judgement
        return self.again()

    def imported(self, kind, limits, *scripts):
        """Several ranks get srun's prefixes."""
        self._start(kind, limits)
        log, agreed = self.folder.with_suffix(".log"), self.folder.with_suffix(".yaml")
        mixed = sorted((time, rank, text) for rank, each in enumerate(scripts) for time, text in each)
        labelled = [f"{rank}: {line}" for _, rank, text in mixed for line in text.splitlines(keepends=True)]
        log.write_text("".join(labelled if len(scripts) > 1 else (text for _, text in scripts[0])), newline="")
        agreed.write_text(self._thresholds)
        assert main(["import", str(log), f"--out={self.folder}"]) == 0
        self._judge = lambda: confirmed_by_the_suites(judge_folder(self.folder, agreed).judgement)
        return self.again()

    def again(self):
        """Judges the last folder, which may have been edited since."""
        judgement = self._judge()
        self.verdict = judgement.verdict
        [result] = [each for each in judgement.results if each.check.family == "step_time"]
        return result

    def _start(self, kind, limits):
        self.folder = self._path / str(next(self._numbers))
        reading = f"pattern: '{kind}'" if "(?P<" in kind else f"format: {kind.split()[0]}"
        self._thresholds = f"step_time:\n  job: {{command: train, {reading}, {limits}}}\n"


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


@pytest.fixture(params=["live", "imported"])
def either(request, jobs):
    """Runs a test on the live job and on its log."""
    return getattr(jobs, request.param)
