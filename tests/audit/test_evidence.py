import re
from contextlib import closing
from typing import get_args

import pytest
from pydantic import BaseModel

from pytest_fabric.evidence import records
from pytest_fabric.evidence.storage import Recorder, read_evidence
from tests.audit.runs import edit_records
from tests.support.hardware import scenarios
from tests.support.hardware.surveying import survey_with
from tests.support.running import ROOT, read_records


def field_names(annotation):
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from field_names(field.annotation)
    for argument in get_args(annotation):
        yield from field_names(argument)


def test_every_record_and_field_is_documented():
    page = (ROOT / "docs/reference/evidence.md").read_text()
    kinds = {record.model_fields["type"].default for record in get_args(records.Record)}
    assert kinds - set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == set()
    names = set(field_names(records.Record))
    assert {"serial", "shares_devices", "clique"} < names
    assert names - set(re.findall(r"`(\w+)`", page)) == set()


@pytest.mark.process
def test_the_hardware_can_be_told_from_any_other_and_no_secret_is_recorded(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nccl.conf").write_text("NCCL_PROTO=Simple\nNCCL_PLUGIN_PASSWORD=hunter2\nOTHER=hunter2\n")
    variables = {"NCCL_ALGO": "Ring", "NCCL_CONF_FILE": tmp_path / "nccl.conf", "FI_KEY": "hunter2", "ANY": "hunter2"}
    node = survey_with(scenarios.hgx_h100().install(tmp_path) | variables, tmp_path)
    with closing(Recorder(tmp_path, records.RunStart(version="0", device="cuda", nodes=["n1"]))) as recorder:
        recorder.add(records.Survey(node="n1", inventory=node.inventory))
    found = read_records(tmp_path, "inventory")[0]["inventory"]
    assert [len({gpu[key] for gpu in found["gpus"]}) for key in ("uuid", "serial")] == [8, 8]
    assert len({port["guid"] for port in found["ports"]}) == len(found["ports"]) > 0
    assert found["variables"]["NCCL_ALGO"] == "Ring"
    assert found["nccl_conf"][str(tmp_path / "nccl.conf")] == "NCCL_PROTO=Simple"
    assert "hunter2" not in (tmp_path / "evidence.jsonl").read_text()


def test_a_torn_line_loses_nothing_before_it(good):
    *before, torn, _ = (good / "evidence.jsonl").read_bytes().splitlines(keepends=True)

    def read(last):
        (good / "evidence.jsonl").write_bytes(b"".join(before) + last)
        evidence = read_evidence(good)
        return evidence.trials, evidence.inventories, evidence.ended

    whole = read(b"")
    assert whole[0]
    # A file system that lost power may leave zeros.
    assert all(read(last) == whole for last in (torn[:1], torn[:40], torn[:-2], torn[:9] + b"\xe2", b"\0" * 50))


@pytest.mark.parametrize("arguments", [["gate", "--thresholds=agreed.yaml"], ["sla"], ["sign", "--key=agreed.yaml"]])
def test_a_newer_format_is_refused_clearly(command, good, arguments):
    status, output = command(*arguments, edit_records(good, lambda lines: lines[0].update(format=3)))
    assert (status, "evidence format 3; this version reads 1 to 2. Upgrade pytest-fabric" in output) == (2, True)


def test_no_line_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_fabric.evidence.storage.MAX_BYTES", 1000)
    with closing(Recorder(tmp_path, records.RunStart(version="0", device="cpu", nodes=["n1"]))) as recorder:
        with pytest.raises(OSError, match="`selection` record is longer than the limit"):
            recorder.add(records.Selection(not_selected=["x" * 1000]))
        recorder.interrupt("too long")
    assert read_evidence(tmp_path).interrupted == "too long"
