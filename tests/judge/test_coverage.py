"""Accepted evidence is no longer accepted once any one thing that the thresholds ask for is taken out of it."""

import json
import random
import shutil

import pytest

from pytest_fabric.checks.checks import Check
from pytest_fabric.judge.coverage import Coverage
from pytest_fabric.judge.results import Result
from pytest_fabric.report.summary import check_fields
from pytest_fabric.run.stored import judge_folder
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import measure

NODES, RANKS = 4, 2
# Each is judged alone, so that no other check can hide what one lets through.
THRESHOLDS = {
    "identical": "topology: {identical_nodes: true}",
    "count": "{nodes: 4, topology: {gpus: {count: 2}}}",
    "peers": "bandwidth: {it: {between: peers, floor: 1 Gb/s}}",
    "pairs": "bandwidth: {it: {between: nodes, floor: 1 Gb/s}}",
    "spread": "bandwidth: {it: {between: nodes, floor: 1 Gb/s, spread: 50%}}",
    "halves": "bandwidth: {it: {between: halves, floor: 1 Gb/s}}",
    **{
        scope: f"collectives: {{it: {{op: all_reduce, size: 1 GiB, scope: {scope}, floor: {{busbw: 1 GB/s}}}}}}"
        for scope in ("node", "rail", "cluster")
    },
}


@pytest.fixture(scope="module", params=THRESHOLDS)
def accepted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    measure(Model([NODES], rails=RANKS), THRESHOLDS[request.param], folder)
    assert judge_folder(folder).judgement.verdict == "accept"
    return folder


@pytest.fixture
def judge_changed(accepted, tmp_path):
    """Judges the evidence after `change` has been applied to its list of records."""

    def judge(change):
        records = [json.loads(line) for line in (accepted / "evidence.jsonl").read_text().splitlines()]
        shutil.copy(accepted / "thresholds.yaml", tmp_path)
        (tmp_path / "evidence.jsonl").write_text("".join(json.dumps(record) + "\n" for record in change(records)))
        return judge_folder(tmp_path).judgement

    return judge


def records_of(folder, kind):
    return [
        each for each in map(json.loads, (folder / "evidence.jsonl").read_text().splitlines()) if each["type"] == kind
    ]


def without_trials(records, is_removed):
    ids = {record["id"] for record in records if record["type"] == "measurement" and is_removed(record)}
    return [record for record in records if record.get("id") not in ids]


@pytest.mark.parametrize("kind", ["inventory", "workers", "reached"])
def test_without_one_record_of_a_host(judge_changed, kind):
    for node in Model([NODES]).nodes:
        gone = (kind, node)
        judgement = judge_changed(lambda records: [r for r in records if (r["type"], r.get("node")) != gone])  # noqa: B023
        assert judgement.verdict == "inconclusive", node


def test_without_one_rank_among_the_workers(judge_changed):
    def change(records):
        random.Random(0).choice([record for record in records if record["type"] == "workers"])["ranks"].pop()
        return records

    assert judge_changed(change).verdict == "inconclusive"


def test_without_one_trial_or_one_flow_or_all_trials_of_one_host(accepted, judge_changed):
    draw = random.Random(0)
    starts = records_of(accepted, "measurement")
    retested = [start["nodes"] for start in starts if start["purpose"] != "first"]  # These have a second figure.
    planned = {start["id"] for start in starts if start["nodes"] not in retested}
    flows = [(record["id"], record["flow"]) for record in records_of(accepted, "verified") if record["id"] in planned]
    for trial, flow in draw.sample(flows, min(len(flows), 5)):
        node = f"n{draw.randint(1, NODES)}"
        changes = [
            lambda records: [each for each in records if (each.get("id"), each.get("flow")) != (trial, flow)],  # noqa: B023
            lambda records: without_trials(records, lambda start: start["id"] == trial),  # noqa: B023
            lambda records: without_trials(records, lambda start: node in start["nodes"]),  # noqa: B023
        ]
        assert [judge_changed(change).verdict for change in changes] == ["inconclusive"] * 3, (trial, flow, node)


def test_with_one_rank_fewer_in_every_trial(accepted, judge_changed):
    def change(records):
        return [record | {"ranks": RANKS - 1} if record["type"] == "measurement" else record for record in records]

    assert judge_changed(change).verdict == ("inconclusive" if records_of(accepted, "measurement") else "accept")


def test_every_result_says_what_was_asked_for_and_what_was_seen(accepted):
    for result in judge_folder(accepted).judgement.results:
        covered = check_fields(result)["covered"]
        hosts = 1 if result.check.node else NODES
        assert covered["hosts"] == {"asked": hosts, "seen": hosts}
        if result.samples:
            assert covered["ranks"] == {"asked": hosts * RANKS, "seen": hosts * RANKS}


def test_a_shortfall_is_not_hidden_by_a_later_count_of_the_same_subject():
    short, whole = Coverage("ranks", 8, 7), Coverage("ranks", 8, 8)
    result = Result(Check(family="own", test="test", name="name"), "pass", "")
    assert result.covering(short, whole).shortfalls == result.covering(whole, short).shortfalls == [short]
