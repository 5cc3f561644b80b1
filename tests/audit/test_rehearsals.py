"""A rehearsal can be signed and verified, but no command takes it as a measurement of a cluster."""

import pytest

from tests.audit.runs import AGREED, healthy, record_run


@pytest.fixture
def rehearsal(tmp_path):
    return record_run(tmp_path / "rehearsal", AGREED, healthy(), rehearsal=True)


@pytest.mark.parametrize("agreed", ["agreed.yaml", "hgx-h100"])
def test_the_gate_refuses_it_for_that_alone(command, rehearsal, tmp_path, agreed):
    status, output = command("gate", rehearsal, f"--thresholds={agreed}", "--junit=all.xml", "--markdown=page.md")
    [reason] = [line for line in output.splitlines() if line.startswith("  ")]
    assert status == 1
    for text in (reason, (tmp_path / "all.xml").read_text(), (tmp_path / "page.md").read_text()):
        assert "the run is a rehearsal (--fabric-rehearse)" in text


@pytest.mark.parametrize("options", [[], ["--thresholds=agreed.yaml"]])
def test_sla_refuses_its_folder(command, rehearsal, good, options):
    status, output = command("sla", good, rehearsal, *options)
    assert (status, f"{rehearsal} is a rehearsal" in output) == (2, True)


def test_it_can_be_signed_and_verified(command, rehearsal, keys):
    assert command("sign", rehearsal, f"--key={keys / 'customer'}")[0] == 0
    assert command("verify", rehearsal, f"--signers={keys / 'signers'}")[0] == 0
