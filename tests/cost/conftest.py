"""Run folders with chosen step times, written by the real recorder, and the command run on them."""

import hashlib
import json
import textwrap
from pathlib import Path

import pytest

from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.flows import WHOLE_GROUP
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.cli import main
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.storage import THRESHOLDS, Recorder


class Desk:
    def __init__(self, capsys):
        self._capsys = capsys

    def record(
        self, name, seconds=(1.0,) * 40, *, job="workload: ddp-v1", limits="budget: {mean: 5 s}", more="", nodes=2,
        ranks=1, tokens=1000, compute=0.75, repeats=1, faults=(), smoke=False, left_out=False, ends=True,
    ):  # fmt: skip
        folder, hosts = Path(name), [f"n{number}" for number in range(nodes)]
        folder.mkdir(parents=True)
        path = folder / THRESHOLDS
        head = f"device: cpu\nranks_per_node: {ranks}\n{more}\n"
        # A threshold file needs a required check.
        required = f"  other: {{{job}, budget: {{mean: 5 s}}}}\n" if "required: false" in limits else ""
        path.write_text(f"{head}step_time:\n{required}  train: {{{job}, {limits}}}\n")
        thresholds = load_thresholds(path)
        checks = expand_checks(thresholds, hosts)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        run = records.RunStart(
            version="0",
            device="cpu",
            nodes=hosts,
            thresholds="t",
            thresholds_sha256=digest,
            smoke=smoke,
            env=thresholds.env,
        )
        recorder = Recorder(folder, run)
        recorder.add(records.Selection(not_selected=[checks[-1].id] * left_out))
        for host in hosts:
            recorder.add(records.Survey(node=host, inventory=Inventory(hostname=host)))
            recorder.add(records.WorkersStart(node=host, ranks=[records.Rank(pid=1, torch="2")] * ranks))
            recorder.add(records.ConnectionTest(node=host, rail=0, address=host, problems={}))
        measurement = checks[-1].measurement
        times = [
            records.RankTimes(node=hosts[each // ranks], rank=each, seconds=[compute]) for each in range(nodes * ranks)
        ]
        recorder.add(records.TrialStart(id=0, measurement=measurement, nodes=hosts, ranks=ranks, wave=0))
        recorder.add(records.Samples(id=0, flow=WHOLE_GROUP, look=1, repeats=repeats, seconds=list(seconds)))
        recorder.add(records.JobProfile(id=0, tokens=tokens, ranks=times))
        recorder.add(records.FlowEnd(id=0, flow=WHOLE_GROUP, samples=len(seconds), faults=list(faults)))
        if measurement.load:
            recorder.add(records.LoadSummary(measurement=measurement, nodes=hosts))
        if ends:
            recorder.add(records.End())
        recorder.close()

    def job(self, head="work: 3600 steps", **runs):
        entries = "".join(f"  {name}: {{{terms}}}\n" for name, terms in runs.items())
        Path("job.yaml").write_text(f"check: train\n{textwrap.dedent(head)}\nruns:\n{entries}", encoding="utf-8")

    def text(self, *arguments, status=0):
        returned = main(["compare", *arguments, "--job=job.yaml"])
        out, err = self._capsys.readouterr()
        assert (returned, bool(out), bool(err)) == (status, status != 2, status == 2), out + err
        return out + err

    def json(self, *folders, status=0):
        return json.loads(self.text(*folders, "--json", status=status))


@pytest.fixture
def desk(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Desk(capsys)
