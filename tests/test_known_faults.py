"""The rows of docs/reference/faults.md that no other test shows, and that the page names only what exists."""

import json
import re
from itertools import count
from unittest.mock import patch

import pytest
import torch
import yaml

from pytest_fabric.checks.editor_schema import editor_schema
from pytest_fabric.cli import main
from pytest_fabric.cluster.transport.agents import Answer
from pytest_fabric.node.protocol import Failure
from pytest_fabric.report.hosts import bad_nodes
from pytest_fabric.run.stored import judge_folder
from tests.cluster.scan import conftest as scan_fixtures
from tests.node.cuda import conftest as cuda_fixtures
from tests.support.cuda.tensors import GpuTensors
from tests.support.running import ROOT
from tests.support.simulator.model import Model

node, stand_in, cuda, worker = cuda_fixtures.node, cuda_fixtures.stand_in, cuda_fixtures.cuda, cuda_fixtures.worker
simulate = scan_fixtures.simulate

PEERS = "bandwidth: {copies: {between: peers, %s}}\n"
RAILS = "bandwidth: {rails: {between: nodes, floor: 300 Gb/s}}\n"
EIGHT_GPUS, EIGHT_RANKS = "topology: {gpus: {count: 8}}", "ranks_per_node: 8"
SUM = "collectives: {sum: {op: all_reduce, size: %s, floor: {busbw: %s}}}\n"


@pytest.fixture
def judge_capture(captures, tmp_path):
    numbers = count()

    def judge_capture(name, thresholds):
        folder, limits = tmp_path / name.replace("/", "-"), tmp_path / f"{next(numbers)}.yaml"
        if not folder.exists():
            assert main(["import", str(captures / name), f"--out={folder}"]) == 0
        limits.write_text(thresholds)
        return judge_folder(folder, limits).judgement

    return judge_capture


class FailingOnN2(Model):
    """Requests to n2 that have that text in them get that failure."""

    def failing(self, text, failure):
        self._text, self._failure = text, failure
        return self

    def ask(self, requests):
        answers = super().ask(requests)
        if "n2" in requests and self._text in str(requests["n2"].message):
            answers["n2"] = Answer(self._failure, 1)
        return answers


def test_cuda_error_802_rejects_a_node_whose_gpus_are_all_listed(worker, node, simulate):
    def refuse():
        raise RuntimeError("Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized")

    with patch.object(torch.cuda, "init", refuse), pytest.raises(Failure) as raised:
        worker.open(node.uuids)
    model = FailingOnN2([3], rails=2).failing("open_device", raised.value)
    run = simulate(model, RAILS + "topology: {gpus: {count: 2}}")
    assert (run.verdict, run.unmet) == ("reject", {"nodes-n2": "fail", "rails-quiet-n2": "error"})
    [finding] = run.findings
    assert (finding.kind, finding.nodes) == ("node", ["n2"])
    assert "Error 802" in finding.message
    assert "Fabric Manager" in finding.hint


@pytest.mark.parametrize("arriving", ["zeros", "nothing", "the earlier data"])
def test_a_peer_copy_that_succeeds_without_delivering_is_wrong_data(worker, node, monkeypatch, arriving):
    copy, delivered = GpuTensors._copy, []

    def remembering(mode, destination, source, **options):
        delivered[:] = [copy(mode, destination, source, **options).clone()]
        return destination

    def pretending(mode, destination, source, **options):
        left = {"zeros": torch.zeros_like(source), "nothing": destination.clone(), "the earlier data": delivered[0]}
        return copy(mode, destination, source, **options).copy_(left[arriving])

    worker.open(node.uuids)
    monkeypatch.setattr(GpuTensors, "_copy", remembering)
    assert worker.call("prepare", probe="copy", flows=["0>1"], size=4096)["faults"] == {}
    monkeypatch.setattr(GpuTensors, "_copy", pretending)
    assert worker.call("finish")["faults"] == {"0>1": "wrong data in 1,024 of 1,024 elements"}


def hanging_copy():
    return FailingOnN2([3], rails=2).failing("'prepare'", Failure("hang", "no answer from rank 0 within 300 s"))


def test_a_peer_copy_that_hangs_is_an_error_on_its_node_only(simulate):
    run = simulate(hanging_copy(), PEERS % "floor: 40 GB/s")
    assert (run.verdict, run.unmet) == ("inconclusive", {"copies-quiet-n2": "error"})
    assert "no answer from rank 0" in run.results["copies-quiet-n2"].message


def test_acs_is_offered_as_a_possible_cause_and_never_as_the_cause(simulate):
    for model in (hanging_copy(), Model([3], rails=2, slow={("n2", "inside"): 0.2})):
        run = simulate(model, PEERS % "floor: 40 GB/s")
        result = run.results["copies-quiet-n2"]
        assert result.advice.count("ACS") == result.advice.count("consistent with PCIe ACS") == 1
        assert "ACS" not in result.statement + "".join(finding.message for finding in run.findings)
    healthy = simulate(Model([3], rails=2), PEERS % "floor: 40 GB/s")
    assert (healthy.verdict, healthy.findings) == ("accept", [])


@pytest.mark.parametrize(
    ("is_halved", "missed"),
    [
        (lambda a, b: {a, b} in ({0, 3}, {1, 2}), {"copies-quiet-n1", "copies-spread-quiet"}),
        (lambda a, b: a // 2 != b // 2, {"copies-quiet-n1", "copies-spread-quiet"}),
        # No pair is faster than another here, so only the floor can tell.
        (lambda a, b: True, {"copies-quiet-n1"}),
        (lambda a, b: False, set()),
    ],
    ids=["a third", "two thirds", "all", "none"],
)
def test_a_vm_with_halved_pairs_fails_the_floor_and_with_few_also_the_spread(simulate, is_halved, missed):
    class PartialVm(Model):
        def _times(self, members):
            times = super()._times(members)
            for flows in times.values():
                for flow in flows:
                    flows[flow] *= 2 if is_halved(*map(int, flow.split(">"))) else 1
            return times

    run = simulate(PartialVm([1], rails=4), PEERS % "floor: 40 GB/s, spread: 20%")
    assert run.unmet == dict.fromkeys(missed, "fail")


def test_rails_that_meet_the_floor_alone_and_miss_it_together_reject_their_node(simulate):
    run = simulate(Model([4], rails=4, slow={("n3", "bus"): 2.25}), RAILS)
    assert (run.verdict, run.unmet, run.causes) == ("reject", {"rails-quiet-n3": "fail"}, [("node", "n3")])
    result = run.results["rails-quiet-n3"]
    assert result.value == pytest.approx(50e9 * 2.25 / 4, rel=0.03)
    assert "with all rails busy" in result.message
    trial = next(each for each in run.report.evidence.trials.values() if each.start.purpose == "alone")
    alone = [max(series.seconds) for flow, series in trial.flows.items() if not flow.endswith("+")]
    assert len(alone) == 8
    assert trial.start.measurement.size / max(alone) > 300e9 / 8


@pytest.mark.parametrize("promise", [EIGHT_GPUS, EIGHT_RANKS])
def test_a_job_that_sees_one_gpu_of_each_node_is_rejected(simulate, promise):
    run = simulate(Model([3], rails=1), RAILS + promise)
    assert run.verdict == "reject"
    assert {label[-2:] for label, outcome in run.unmet.items() if outcome == "fail"} == {"n1", "n2", "n3"}


@pytest.mark.parametrize("promise", [EIGHT_GPUS, EIGHT_RANKS])
def test_a_job_that_sees_one_gpu_of_each_node_blames_none(simulate, promise):
    assert bad_nodes(simulate(Model([3], rails=1), RAILS + promise).report) == ""


def test_nics_that_have_other_names_on_another_node_are_no_alarm(simulate):
    def ports(*names):
        usual = {"state": "ACTIVE", "rate": 50e9, "link_layer": "InfiniBand"}
        near = (["PIX", "SYS"], ["SYS", "PIX"])
        return [usual | {"name": name, "physical": name, "distances": near[gpu]} for gpu, name in enumerate(names)]

    names = {"n1": ("mlx5_0:1", "mlx5_1:1"), "n2": ("mlx5_1:1", "mlx5_0:1"), "n3": ("ibp24s0:1", "ibp64s0:1")}
    model = Model([3], rails=2, inventories={host: {"ports": ports(*nics)} for host, nics in names.items()})
    for host, nics in names.items():
        for rail, nic in enumerate(nics):
            model.channels[host, rail] = [{"transport": "IB", "nic": nic, "gpudirect": True}]
    thresholds = RAILS + "topology: {gpus: {count: 2}, nics: {count: 2, distance: PIX}, identical_nodes: true}"
    run = simulate(model, thresholds)
    assert (run.verdict, run.findings) == ("accept", [])
    assert "a NIC per rail" in run.results["rails-path-quiet-n2"].message
    [finding] = simulate(model.slow_node("n2", 0.5, rails=[0]), thresholds).findings
    assert (finding.nodes, finding.rail) == (["n2"], 0)


def test_real_healthy_pairs_differ_and_stay_within_a_spread(judge_capture):
    scan = "collectives: {scan: {op: sendrecv, size: 16 GiB, scope: pairs, floor: {busbw: 38 GB/s}, spread: %s}}"
    judgement = judge_capture("pair-scan-10-nodes-healthy", scan % "15%")
    assert (judgement.verdict, judgement.findings) == ("accept", [])
    [spread] = [result for result in judgement.results if "spread" in result.check.label]
    assert spread.value == pytest.approx(0.043, abs=0.001)
    assert judge_capture("pair-scan-10-nodes-healthy", scan % "3%").verdict == "reject"


def test_a_real_run_that_missed_the_fast_network_fails_the_floor_that_its_twin_meets(judge_capture):
    limits = SUM % ("128 MiB", "100 GB/s")
    fast, slow = (judge_capture(f"nccl-tests/gh200-2node-alps-{speed}.log", limits) for speed in ("fast", "slow"))
    assert (fast.verdict, slow.verdict) == ("accept", "reject")
    assert [each.results[-1].value for each in (fast, slow)] == pytest.approx([122.57e9, 5.43e9], rel=1e-3)
    assert not any(finding.is_bad_node for finding in slow.findings)


@pytest.mark.parametrize(
    "entry",
    [
        "bandwidth: {a: {between: nodes, size: 128 MiB, floor: 1 Gb/s}}",
        "bandwidth: {a: {between: halves, size: 128 MiB, floor: 1 Gb/s}}",
        "collectives: {a: {op: all_reduce, size: 128 MiB, scope: rail, floor: {busbw: 1 Gb/s}}}",
    ],
    ids=["nodes", "halves", "rail"],
)
def test_all_reduce_on_two_nodes_proves_nothing_about_a_rail(judge_capture, entry):
    judgement = judge_capture("nccl-tests/gh200-2node-alps-fast.log", entry)
    assert (judgement.verdict, judgement.findings) == ("inconclusive", [])
    assert {(result.outcome, result.value) for result in judgement.results} == {("error", None)}


def test_the_average_of_a_sweep_neither_fails_nor_passes_a_size(judge_capture):
    """The log's average is 19.79 GB/s."""
    asked = [("128 MiB", "100 GB/s"), ("1 MiB", "15 GB/s"), ("1 GiB", "15 GB/s")]
    verdicts = [judge_capture("nccl-tests/gh200-2node-alps-fast.log", SUM % each).verdict for each in asked]
    assert verdicts == ["accept", "reject", "inconclusive"]


def page_rows():
    lines = (ROOT / "docs/reference/faults.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| ")]
    return [row for row in rows if row[-1] != "Tested on"]


def test_each_row_of_the_page_has_tests_that_exist_and_only_the_lab_counts_as_real_traffic():
    tests_by_row = yaml.safe_load((ROOT / "tests/known_faults.yaml").read_text())
    assert len(page_rows()) > 50
    assert [fault for fault, _, _ in page_rows()] == list(tests_by_row)
    for fault, _, tested_on in page_rows():
        assert tested_on.split(", ") == list(tests_by_row[fault]), fault
        for kind, test_ids in tests_by_row[fault].items():
            assert kind in ("real traffic", "real capture", "stand-in"), fault
            assert test_ids, fault
            for test_id in test_ids:
                file, name = test_id.split("::")
                assert f"\ndef {name}(" in (ROOT / "tests" / file).read_text(), test_id
                assert kind != "real traffic" or file.startswith("lab/"), test_id


def test_the_page_names_keys_that_exist():
    schema = json.loads(editor_schema())

    def forms(part):
        if "$ref" in part:
            return forms(schema["$defs"][part["$ref"].rpartition("/")[2]])
        return [part, *(form for each in part.get("anyOf", ()) for form in forms(each))]

    def inside(part, name):
        if name == "*":
            return [each for form in forms(part) for each in form.get("patternProperties", {}).values()]
        return [form["properties"][name] for form in forms(part) if name in form.get("properties", {})]

    keys = {key for _, cell, _ in page_rows() for key in re.findall(r"`(.+?)`", cell)}
    assert len(keys) > 20
    for key in keys:
        path, _, value = key.partition(": ")
        parts = [schema]
        for name in path.split("."):
            parts = [each for part in parts for each in inside(part, name)]
        assert parts, key
        assert not value or any(value in form.get("enum", ()) for part in parts for form in forms(part)), key
