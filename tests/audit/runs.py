"""Runs' folders as `pytest --fabric` leaves them, measured by the real controller on a modelled network."""

import json
import re
from contextlib import closing
from dataclasses import replace

from pytest_fabric import __version__
from pytest_fabric.cluster.controller import Controller
from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder
from pytest_fabric.judge.judged_run import checks_for
from pytest_fabric.report.junit import junit_xml
from pytest_fabric.report.summary import summary_json
from pytest_fabric.run.stored import choose_file, judge_folder
from tests.support.simulator.model import Model

AGREED = """\
nodes: 3
bandwidth:
  rails: {between: nodes, floor: 40 GB/s, clause: B.2}
  pcie: {between: host, floor: 30 GB/s}
  wished: {between: host, floor: 1 TB/s, required: false}
"""
LOOSE = AGREED.replace("40 GB/s", "1 GB/s")


def healthy():
    return Model([3])


def slow():
    return Model([3]).slow_node("n2", 0.3)


def with_ports(model):
    """Gives each GPU the port that `network-400g` asks for."""
    usual = {"state": "ACTIVE", "rate": 50e9, "link_layer": "InfiniBand", "distances": ["SYS"] * model.rails}
    ports = [usual | {"name": f"mlx5_{rail}:1", "physical": f"mlx5_{rail}:1"} for rail in range(model.rails)]
    model.inventories = {node: {"ports": ports} for node in model.nodes}
    return model


def record_run(folder, thresholds, model, *, leave_out="\0", own=(), **about):
    """Writes a run's folder. `own` has an OwnTest and pytest's outcome for each of the user's own tests."""
    folder.mkdir(parents=True)
    (folder / "thresholds.yaml").write_text(thresholds)
    chosen = choose_file(folder / "thresholds.yaml", "fabric.yaml")
    (folder / "thresholds.yaml").write_bytes(chosen.resolved)
    about |= {"version": __version__, "thresholds": chosen.label, "thresholds_sha256": chosen.sha256}
    run = records.RunStart(device="cuda", nodes=model.nodes, env=chosen.thresholds.env, **about)
    with closing(Recorder(folder, run)) as recorder:
        checks = checks_for(chosen, recorder.evidence)
        left_out = [check.id for check in checks if leave_out in check.id]
        recorder.add(records.Selection(not_selected=left_out, own_tests=[test for test, _ in own]))
        selected = [check for check in checks if check.id not in left_out]
        controller = Controller(model, chosen.thresholds, selected, recorder)
        for check in selected:
            controller.gather(check)
        for test, outcome in own:
            recorder.add(records.PytestOutcome(id=test.id, outcome=outcome, message="said the test"))
        recorder.add(records.End())
    return rewrite_reports(folder)


def report_of(folder):
    return replace(judge_folder(folder), replayed=False)


def rewrite_reports(folder):
    """Writes the reports again, so that they agree with any edit to the evidence or the thresholds."""
    report = report_of(folder)
    (folder / "junit.xml").write_bytes(junit_xml(report))
    (folder / "summary.json").write_bytes(summary_json(report))
    return folder


def swap(path, old, new, count=1):
    text = path.read_text()
    assert re.search(old, text)
    path.write_text(re.sub(old, new, text, count=count))


def edit_records(folder, edit):
    path = folder / "evidence.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    edit(lines)
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    return folder


def edit_summary(folder, edit):
    summary = json.loads((folder / "summary.json").read_text())
    edit(summary)
    (folder / "summary.json").write_text(json.dumps(summary))


def dated(folder, time):
    return edit_records(folder, lambda lines: [line.update(time=time.isoformat()) for line in lines])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
