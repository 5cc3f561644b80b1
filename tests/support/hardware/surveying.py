"""The real survey of a made-up node, in a process of its own, and the real judge on what it finds."""

import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.evidence import records
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.judge.verdict import judge_run
from tests.support.running import DEADLINE, clean_environment
from tests.support.suite_rules import confirmed_by_the_suites

NODE = "n1"
H100_LIMITS = "gpus: {count: 8, model: H100, memory: 79 GiB, pcie: gen5 x16}, gpu_links: NV18"

_SURVEY = """
import json
from pytest_fabric.node.inventory import survey
from pytest_fabric.node.inventory.nvidia.watching import watch

found = survey()
answering = [] if found["lost_gpus"] else [gpu["uuid"] for gpu in found["gpus"]]
print(json.dumps([found, {uuid: watch(uuid, iter([False] * 10 + [True]).__next__) for uuid in answering}]))
"""


@dataclass
class Node:
    inventory: Inventory
    folder: Path
    readings: dict | None = None
    """Under load."""
    closing: Inventory | None = None
    others: tuple = ()
    """Further records."""
    source: str = "live"
    format: int = records.FORMAT

    def under_load_as(self, other):
        return replace(self, readings=other.readings)

    def ending_as(self, other):
        return replace(self, closing=other.inventory)

    def records(self, name):
        yield records.Survey(node=name, inventory=self.inventory)
        if self.readings is not None:
            yield records.GpuStress(node=name, seconds=3, readings=self.readings)
        if self.closing:
            yield records.ClosingSurvey(node=name, seconds=90, inventory=self.closing)
        yield from self.others

    def judgement(self, topology):
        return judge_nodes(topology, self)

    def results(self, topology):
        return {result.check.label.removesuffix(f"-{NODE}"): result for result in self.judgement(topology).results}

    def outcomes(self, topology):
        return {label: result.outcome for label, result in self.results(topology).items()}

    def judge(self, expectation):
        [result] = self.judgement(expectation).results
        return result


def judge_nodes(topology, *nodes):
    """`topology` is the inside of that section. The implicit checks need workers, and are left out."""
    path = nodes[0].folder / "limits.yaml"
    path.write_text(f"version: 1\ntopology: {{{topology}}}\n")
    thresholds = load_thresholds(path)
    names = [f"n{number + 1}" for number in range(len(nodes))]
    run = records.RunStart(version="0", device="cuda", nodes=names, source=nodes[0].source, format=nodes[0].format)
    evidence = Evidence(run)
    for name, node in zip(names, nodes, strict=True):
        for record in node.records(name):
            evidence.add(record)
    evidence.add(records.End())
    checks = [check for check in expand_checks(thresholds, names) if check.test == "test_expectation"]
    return confirmed_by_the_suites(judge_run(checks, set(), thresholds, evidence, smoke=False))


def survey_with(variables, folder):
    command = [sys.executable, "-W", "error", "-c", _SURVEY]
    done = subprocess.run(command, env=clean_environment(variables), capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    found, readings = json.loads(done.stdout)
    # These are this machine's own.
    found |= {"memlock": None, "shm": None, "cpu_count": None, "cpus_allowed": [], "cpu_quota": None}
    return Node(Inventory(**found), folder, readings, closing=Inventory(**found))
