"""The real survey of a made-up node, in a process of its own, and the real judge on what it finds."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.judge.verdict import judge_run
from pytest_fabric.spec.checks import NODES
from pytest_fabric.spec.expansion import expand_checks
from pytest_fabric.spec.loader import load_thresholds
from tests.running import DEADLINE, clean_environment

NODE = "n1"
H100_LIMITS = "gpus: {count: 8, model: H100, memory: 79 GiB, pcie: gen5 x16}, gpu_links: NV18"

_SURVEY = "import json; from pytest_fabric.node.inventory import survey; print(json.dumps(survey()))"
_RUN = records.Run(version="0", device="cuda", nodes=[NODE], thresholds="-", thresholds_sha256="-", smoke=False)


@dataclass
class Node:
    inventory: Inventory
    folder: Path

    def judgement(self, topology):
        """`topology` is the inside of that section. The implicit check needs workers, and is left out."""
        path = self.folder / "limits.yaml"
        path.write_text(f"version: 1\ntopology: {{{topology}}}\n")
        thresholds = load_thresholds(path)
        evidence = Evidence(_RUN)
        evidence.add(records.Surveyed(node=NODE, inventory=self.inventory))
        evidence.add(records.End())
        checks = [check for check in expand_checks(thresholds, [NODE]) if check.name != NODES]
        return judge_run(checks, set(), thresholds, evidence, smoke=False)

    def results(self, topology):
        return {result.check.label.removesuffix(f"-{NODE}"): result for result in self.judgement(topology).results}

    def outcomes(self, topology):
        return {label: result.outcome for label, result in self.results(topology).items()}

    def judge(self, expectation):
        [result] = self.judgement(expectation).results
        return result


def survey_with(variables, folder):
    command = [sys.executable, "-W", "error", "-c", _SURVEY]
    done = subprocess.run(command, env=clean_environment(variables), capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    return Node(Inventory(**json.loads(done.stdout)), folder)
