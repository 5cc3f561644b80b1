"""What users have stored must open in every later version. Never edit the files here: add a folder for a new format.

`live` is from a lab with one slow node, and `import` from made-up logs. In format 2, the launcher also lacked the
right to reach one node.
"""

import json
from pathlib import Path

import pytest

from pytest_fabric.cli import main
from pytest_fabric.report.summary import summary_json
from pytest_fabric.run.stored import judge_folder

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
pytestmark = pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)


def without_wording(entries, like):
    return [
        {key: entry[key] for key in old if key not in ("message", "hint", "command")}
        for entry, old in zip(entries, like, strict=True)
    ]


@pytest.mark.parametrize("run", ["live", "import"])
def test_a_run_is_judged_as_it_was_and_keeps_its_fields(stored, run):
    before = json.loads((stored / run / "summary.json").read_text())
    now = json.loads(summary_json(judge_folder(stored / run)))
    assert before.keys() <= now.keys()
    assert now["verdict"] == before["verdict"] == "reject"
    assert without_wording(now["findings"], before["findings"]) == without_wording(
        before["findings"], before["findings"]
    )
    assert [(check["id"], check["outcome"]) for check in now["checks"]] == [
        (check["id"], check["outcome"]) for check in before["checks"]
    ]
    for new, old in zip(now["checks"], before["checks"], strict=True):
        assert old.keys() <= new.keys()
        assert new["value"] == pytest.approx(old["value"])


@pytest.mark.process
def test_a_signature_still_verifies(stored):
    assert main(["verify", str(stored / "live"), f"--signers={stored / 'signers'}"]) == 0


def test_every_key_is_still_read(stored):
    assert main(["validate", str(stored / "every_key.yaml")]) == 0
