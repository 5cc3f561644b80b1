"""A whole run on a modelled cluster: the real controller measures it, and the real judge reads the evidence."""

import hashlib
import textwrap
from collections import Counter
from dataclasses import dataclass

from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.cluster.controller import Controller
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import THRESHOLDS, Recorder, read_evidence
from pytest_fabric.judge.judged_run import JudgedRun, SelectedThresholds
from pytest_fabric.judge.verdict import judge_run
from tests.support.suite_rules import confirmed_by_the_suites


@dataclass
class Simulated:
    report: JudgedRun

    def __post_init__(self):
        judgement = self.report.judgement
        self.verdict, self.findings = judgement.verdict, judgement.findings
        self.results = {result.check.label: result for result in judgement.results}
        self.unmet = {label: result.outcome for label, result in self.results.items() if not result.met}
        self.causes = [(finding.kind, *finding.nodes) for finding in self.findings]
        self.trials = [trial.start for trial in self.report.evidence.trials.values()]
        self.waves = Counter({trial_start.wave: trial_start.purpose for trial_start in self.trials}.values())


class UnwrittenRecorder(Recorder):
    """Leaves the evidence file empty, which saves a third of a simulation's time."""

    def _write(self, record):
        pass


def measure(model, thresholds, folder, *, switches=False, automatic=False, recorder=Recorder):
    """Gives the evidence."""
    (folder / THRESHOLDS).write_text(textwrap.dedent(thresholds))
    limits = load_thresholds(folder / THRESHOLDS)
    (folder / THRESHOLDS).write_bytes(resolved := limits.to_yaml().encode())
    checks = expand_checks(limits, model.nodes, automatic=automatic)
    about = {"version": "0", "thresholds": "simulated", "thresholds_sha256": hashlib.sha256(resolved).hexdigest()}
    recorder = recorder(folder, records.RunStart(device="cuda", nodes=model.nodes, **about))
    try:
        if switches:
            recorder.add(records.Switches(paths=model.switches))
        controller = Controller(model, limits, checks, recorder)
        for check in checks:
            controller.gather(check)
        recorder.add(records.End())
    finally:
        recorder.close()
    return recorder.evidence


def judge(folder, evidence=None, *, automatic=False):
    evidence, limits = evidence or read_evidence(folder), load_thresholds(folder / THRESHOLDS)
    checks = expand_checks(limits, evidence.run.nodes, automatic=automatic)
    judgement = confirmed_by_the_suites(judge_run(checks, set(), limits, evidence, smoke=False))
    return Simulated(JudgedRun(folder, evidence, SelectedThresholds(limits, "-", b""), judgement))
