"""No way of waiving, leaving out or breaking a check gets a run with wrong data accepted."""

import pytest
from junitparser import JUnitXml

from pytest_fabric.audit.windows import INTEGRITY, status_of
from pytest_fabric.report.html.run_page import run_page
from pytest_fabric.report.terminal import terminal_lines
from pytest_fabric.run.stored import judge_folder
from tests.audit.runs import record_run, report_of
from tests.support.simulator.job_model import JobModel
from tests.support.simulator.model import Model

REQUIRED = "topology: {gpus: {count: 2}}\n"
FLOOR = "floor: 1 GB/s"
BUS_FLOOR = "op: all_reduce, size: 1 GiB, floor: {busbw: 1 GB/s}"
OPTIONAL_SCAN = REQUIRED + f"bandwidth: {{wish: {{between: nodes, {FLOOR}, required: false}}}}"
LOAD = "\ncontention: {busy: {pattern: all_to_all, share_gpus: true}}"


def corrupting():
    return JobModel([4], rails=2, corrupting={"n2"})


def failed(judgement):
    return [result.check.label for result in judgement.results if result.outcome == "fail" and result.check.required]


@pytest.mark.parametrize(
    ("family", "entry"),
    [
        *(("bandwidth", f"between: {ends}, {FLOOR}") for ends in ("host", "peers", "nodes", "halves")),
        ("bandwidth", f"between: nodes, {FLOOR}, spread: 20%, transport: IB"),
        ("bandwidth", f"between: host, {FLOOR}, soak: 2 s"),
        *(("collectives", f"{BUS_FLOOR}, scope: {scope}") for scope in ("node", "rail", "pairs", "cluster", "scaling")),
        ("collectives", f"{BUS_FLOOR}, under: busy, slowdown: 20%"),
    ],
)
def test_every_kind_of_optional_check_fails_for_it(tmp_path, family, entry):
    thresholds = REQUIRED + f"{family}: {{wish: {{{entry}, required: false}}}}" + (LOAD if "busy" in entry else "")
    assert report_of(record_run(tmp_path / "a", thresholds, JobModel([4], rails=2))).judgement.verdict == "accept"
    judgement = report_of(record_run(tmp_path / "b", thresholds, corrupting())).judgement
    assert judgement.verdict == "reject"
    assert {label.partition("-")[0] for label in failed(judgement)} == {"wish"}


def test_it_counts_where_the_load_broke_off_too(tmp_path):
    class LoadPauses(JobModel):
        def ask(self, requests):
            answers = super().ask(requests)
            for answer in answers.values():
                for reply in answer.value if isinstance(answer.value, list) else ():
                    if isinstance(reply, dict) and "pause" in reply:
                        reply["pause"] = 5
            return answers

    model = LoadPauses([2], rails=2, when_loaded=lambda model: model.corrupting.add("n2"))
    thresholds = REQUIRED + f"collectives: {{wish: {{{BUS_FLOOR}, under: busy, required: false}}}}" + LOAD
    judgement = report_of(record_run(tmp_path / "run", thresholds, model)).judgement
    assert any("not running throughout" in result.message for result in judgement.results)
    assert (judgement.verdict, failed(judgement)) == ("reject", ["data"])


def test_it_counts_where_the_test_that_carries_it_is_left_out(tmp_path):
    folder = record_run(tmp_path / "run", OPTIONAL_SCAN, corrupting(), leave_out="wish-quiet-n2")
    report = report_of(folder)
    assert (report.judgement.verdict, failed(report.judgement)) == ("reject", ["data"])
    assert "collectives" in report.judgement.uncovered
    assert "wrong data in 1 of 8 elements" in "\n".join(text for text, _ in terminal_lines(report))
    assert b"wrong data in 1 of 8 elements" in run_page(report, pytest.fail)
    assert JUnitXml.fromfile(str(folder / "junit.xml")).failures == 1


def test_it_counts_against_thresholds_that_do_not_name_the_measurement(tmp_path):
    (other := tmp_path / "other.yaml").write_text(REQUIRED)
    sound, spoilt = (
        judge_folder(record_run(tmp_path / name, OPTIONAL_SCAN, model), other)
        for name, model in (("sound", Model([4], rails=2)), ("spoilt", corrupting()))
    )
    assert (sound.judgement.verdict, spoilt.judgement.verdict) == ("accept", "reject")
    assert [status_of(each).on(INTEGRITY) for each in (sound, spoilt)] == ["met", "missed"]


@pytest.mark.parametrize("under", ["quiet", "busy"])
def test_gpus_without_peer_access_moved_no_wrong_data(tmp_path, under):
    class NoAccess(JobModel):
        def _reply(self, member, call, times):
            if call["method"] == "prepare":
                return {
                    "faults": dict.fromkeys(times, "no peer access"),
                    "fault_kind": "no_peer_access",
                    "seconds": None,
                }
            return super()._reply(member, call, times)

    entry = f"bandwidth: {{wish: {{between: peers, {FLOOR}, under: {under}, required: false}}}}"
    folder = record_run(tmp_path / "run", REQUIRED + entry + (LOAD if under == "busy" else ""), NoAccess([1], rails=2))
    judgement = report_of(folder).judgement
    assert (judgement.verdict, judgement.results[-1].outcome) == ("accept", "fail")
    assert "nvidia-smi topo -p2p" in judgement.results[-1].advice
