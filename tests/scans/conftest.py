import textwrap
from collections import Counter
from dataclasses import dataclass
from itertools import count

import pytest

from pytest_fabric.cluster.controller import Controller
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder, read_evidence
from pytest_fabric.judge.verdict import judge_run
from pytest_fabric.report.context import Report
from pytest_fabric.spec.expansion import expand_checks
from pytest_fabric.spec.loader import load_thresholds


@dataclass
class Simulated:
    report: Report

    def __post_init__(self):
        judgement = self.report.judgement
        self.verdict, self.findings = judgement.verdict, judgement.findings
        self.results = {result.check.label: result for result in judgement.results}
        self.unmet = {label: result.outcome for label, result in self.results.items() if not result.met}
        self.causes = [(finding.kind, *finding.nodes) for finding in self.findings]
        self.trials = [trial.begun for trial in self.report.evidence.trials.values()]
        self.waves = Counter({begun.wave: begun.purpose for begun in self.trials}.values())


@pytest.fixture
def simulate(tmp_path):
    numbers = count()

    def simulate(model, thresholds, *, switches=False, automatic=False, lines=None):
        """It is judged from the file, as a replay would be. `lines` cuts that short."""
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        (folder / "limits.yaml").write_text(textwrap.dedent(thresholds))
        limits = load_thresholds(folder / "limits.yaml")
        checks = expand_checks(limits, model.nodes, automatic=automatic)
        about = {"version": "0", "thresholds": "-", "thresholds_sha256": "-", "smoke": False}
        recorder = Recorder(folder, records.Run(device="cuda", nodes=model.nodes, **about))
        try:
            if switches:
                recorder.add(records.Switches(paths={node: (f"leaf{leaf}",) for node, leaf in model.leaf_of.items()}))
            controller = Controller(model, limits, checks, recorder)
            for check in checks:
                controller.gather(check)
            recorder.add(records.End())
        finally:
            recorder.close()
        written = (folder / "evidence.jsonl").read_text().splitlines(keepends=True)
        (folder / "evidence.jsonl").write_text("".join(written[:lines]))
        evidence = read_evidence(folder)
        judgement = judge_run(checks, set(), limits, evidence, smoke=False)
        return Simulated(Report(judgement, evidence, "-", "-", True, folder))

    return simulate
