"""Ways in which evidence could be accepted although it shows a fault, or could not be read at all."""

import json

import pytest

from pytest_fabric.checks.expansion import expand_checks
from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.errors import InputError
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.evidence.storage import Recorder, read_evidence
from pytest_fabric.run.stored import judge_folder


def record(folder, entries, lots, faults=(), fault_kind=None):
    """Each entry's samples come in `lots` of a time and some seconds. The last entry gets the faults."""
    path = folder / "thresholds.yaml"
    path.write_text(f"device: cpu\ncollectives: {{{entries}}}")
    measurements = [check.measurement for check in expand_checks(load_thresholds(path), ["n"])[1:]]
    recorder = Recorder(folder, records.RunStart(version="0", device="cpu", nodes=["n"]))
    recorder.add(records.Survey(node="n", inventory=Inventory(hostname="n")))
    recorder.add(records.WorkersStart(node="n", ranks=[records.Rank(pid=1, torch="2")] * 2))
    for number, measurement in enumerate(measurements):
        recorder.add(records.TrialStart(id=number, measurement=measurement, nodes=["n"], ranks=2, wave=number))
        for at, seconds in lots:
            recorder.add(records.Samples(id=number, flow="all", look=1, repeats=1, seconds=seconds, at=at))
        count, own = sum(len(seconds) for _, seconds in lots), faults if measurement == measurements[-1] else []
        recorder.add(records.FlowEnd(id=number, flow="all", samples=count, faults=own, fault_kind=fault_kind))
    recorder.add(records.End())
    recorder.close()
    return judge_folder(folder).judgement


@pytest.mark.parametrize(
    ("kind", "verdict"), [("wrong_data", "reject"), (None, "reject"), ("no_peer_access", "accept")]
)
def test_wrong_data_rejects_even_in_a_check_that_is_not_required(tmp_path, kind, verdict):
    entry = "size: 8 B, ceiling: {mean: 1 s}"
    entries = f"a: {{op: reduce, {entry}}}, b: {{op: broadcast, {entry}, required: false}}"
    assert record(tmp_path, entries, [(0, [0.1] * 8)], ["no peer access"], kind).verdict == verdict


def test_samples_taken_after_a_soak_do_not_dilute_its_last_window(tmp_path):
    lots = [(second, [0.02] * 50 if 90 < second <= 100 else [0.001] * 1000) for second in range(1, 301)]
    judgement = record(tmp_path, "a: {op: reduce, size: 8 B, ceiling: {p95: 10 ms}, soak: 100 s}", lots)
    assert judgement.verdict in ("reject", "inconclusive")
    assert [(each.start, each.end) for each in judgement.results[-1].windows if each.outcome != "pass"] == [(90, 100)]


@pytest.mark.parametrize(
    ("last", "ends"), [(0.3, [0.1, 0.2, 0.3]), (0.32, [0.1, 0.2, 0.3]), (0.39, [0.1, 0.2, 0.3, 0.4])]
)
def test_a_soak_that_runs_over_by_more_than_a_quarter_window_gets_another(tmp_path, last, ends):
    lots = [(at, [0.001] * 20) for at in (0.09, 0.19, 0.29, last)]
    judgement = record(tmp_path, "a: {op: reduce, size: 8 B, ceiling: {mean: 1 s}, soak: 0.3 s, window: 0.1 s}", lots)
    assert (judgement.verdict, [each.end for each in judgement.results[-1].windows]) == ("accept", ends)


@pytest.mark.parametrize("field", ["ranks", "look", "repeats"])
def test_an_absurd_count_is_a_damaged_record(tmp_path, field):
    record(tmp_path, "a: {op: reduce, size: 8 B, ceiling: {mean: 1 s}}", [(0, [0.1] * 8)])
    path = tmp_path / "evidence.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    damaged = [line | {field: 10**400} if isinstance(line.get(field), int) else line for line in lines]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in damaged))
    with pytest.raises(InputError, match=f"a damaged record: .*{field}"):
        read_evidence(tmp_path)
