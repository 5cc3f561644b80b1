import os
import shutil
import subprocess
import time
from itertools import permutations
from pathlib import Path

import pytest

from pytest_fabric.audit.signers import Signers
from pytest_fabric.evidence import signing
from tests.audit.runs import contents, edit_records, edit_summary, rewrite_reports, swap
from tests.test_encodings import ENCODINGS


@pytest.fixture
def sign(command, keys):
    def sign(folder, *names):
        for name in names:
            status, output = command("sign", folder, f"--key={keys / name}")
            assert status == 0, output
        return folder

    return sign


@pytest.fixture
def failure(command):
    def failure(*arguments):
        status, output = command("verify", *arguments)
        assert (status, output.splitlines()[-1][:12], "Verdict" in output) == (1, "NOT VERIFIED", False), output
        return output

    return failure


def run(*arguments, **options):
    return subprocess.run(arguments, check=True, timeout=30, capture_output=True, **options).stdout.decode()


def test_both_parties_sign_one_manifest_and_a_reject_verifies(command, sign, keys, bad):
    before = contents(sign(bad, "customer"))
    assert before.items() < contents(sign(bad, "provider")).items()
    status, output = command("verify", bad, f"--signers={keys / 'signers'}", "--require=customer", "--require=provider")
    assert (status, output.endswith("The verdict is reject.\n")) == (0, True)
    for name in ("customer", "provider"):
        assert f"Signed by {name}: {run('ssh-keygen', '-lf', keys / name).split()[1]}" in output
    status, output = command("verify", bad)
    assert (status, output.count("an unnamed key: SHA256:")) == (0, 2)
    before = contents(bad)
    assert "Already signed" in command("sign", bad, f"--key={keys / 'provider'}")[1]
    assert contents(bad) == before


def test_stock_tools_can_check_it(sign, keys, good):
    [signature] = (sign(good, "customer") / "signatures").iterdir()
    assert run("sha256sum", "--check", "manifest.sha256", cwd=good).count(": OK") == 4
    options = ["-f", keys / "signers", "-I", "customer", "-n", "pytest-fabric-run-v1", "-s", signature]
    assert "Good" in run("ssh-keygen", "-Y", "verify", *options, input=(good / "manifest.sha256").read_bytes())


def change_a_sample(lines):
    next(line for line in lines if line["type"] == "samples")["seconds"][0] *= 1.0001


def drop(kind):
    return lambda lines: lines.remove(next(line for line in lines if line["type"] == kind))


def link_in_place_of_summary(folder):
    (folder / "summary.json").symlink_to((folder / "summary.json").rename(folder.parent / "moved.json"))


CHANGES = {
    "sample": (lambda run: edit_records(run, change_a_sample), "evidence.jsonl has changed"),
    "record": (lambda run: edit_records(run, drop("reached")), "evidence.jsonl has changed"),
    "needed record": (lambda run: edit_records(run, drop("measurement")), "evidence.jsonl has changed"),
    "thresholds": (lambda run: swap(run / "thresholds.yaml", "40 GB/s", "1 GB/s"), "thresholds.yaml has changed"),
    "junit": (lambda run: swap(run / "junit.xml", "(?s)<failure .*?</failure>", ""), "junit.xml has changed"),
    "summary": (lambda run: swap(run / "summary.json", "reject", "accept"), "summary.json has changed"),
    "added": (lambda run: (run / "signatures" / "note").touch(), "signatures/note has been added"),
    "pipe": (lambda run: os.mkfifo(run / "signatures" / "a.sig"), "signatures/a.sig has been added"),
    "removed": (lambda run: (run / "evidence.jsonl").unlink(), "evidence.jsonl has been removed"),
    "link": (link_in_place_of_summary, "summary.json has changed"),
    "manifest": (lambda run: swap(run / "manifest.sha256", ".*junit.xml\n", ""), "not a signature of manifest.sha256"),
    "no manifest": (lambda run: (run / "manifest.sha256").unlink(), "manifest.sha256 is missing"),
    "empty manifest": (lambda run: (run / "manifest.sha256").write_text(""), "manifest.sha256 is damaged: line 1"),
}


@pytest.mark.parametrize(("change", "told"), CHANGES.values(), ids=CHANGES)
def test_any_change_is_named_and_nobody_signs_after_it(command, sign, failure, keys, bad, change, told):
    change(sign(bad, "customer"))
    assert told in failure(bad)
    before = contents(bad)
    status, output = command("sign", bad, f"--key={keys / 'provider'}")
    assert (status, told in output, contents(bad)) == (1, True, before)


def test_signing_again_does_not_replace_the_other_party(command, sign, failure, keys, good):
    signers = f"--signers={keys / 'signers'}"
    assert "the run is not signed" in failure(good)
    assert "no good signature by anyone in" in failure(sign(good, "stranger"), signers)
    status, output = command("verify", sign(good, "provider"), signers)
    assert (status, "Not signed by customer." in output, "since signing by provider." in output) == (0, True, True)
    output = failure(good, signers, "--require=provider,customer")
    assert "no good signature by customer" in output
    assert "signers does not allow: SHA256:" in output
    shutil.rmtree(good / "signatures")
    assert "manifest.sha256 has no good signature" in failure(good)


def test_the_signers_files_patterns_and_limits_hold(command, sign, failure, keys, good, tmp_path):
    public = (keys / "customer.pub").read_text()
    (tmp_path / "signers").write_text(f'"*@customer.example,buyer" namespaces="pytest-fabric-*" {public}')
    assert command("verify", sign(good, "customer"), "--signers=signers", "--require=it@customer.example")[0] == 0
    (tmp_path / "signers").write_text(f'customer namespaces="git" {public}')
    assert "no good signature by anyone in signers" in failure(good, "--signers=signers")


@pytest.mark.parametrize(
    "lines",
    [
        ["customer {}", "provider {}"],
        ["customer,provider {}"],
        ["* {}"],
        ["provider {}", "cust* {}"],
    ],
)
def test_one_key_cannot_sign_for_both_parties(command, sign, failure, keys, good, tmp_path, lines):
    public = (keys / "provider.pub").read_text()
    (tmp_path / "signers").write_text("".join(line.format(public) for line in lines))
    [signature] = (sign(good, "provider", "provider") / "signatures").iterdir()
    shutil.copy(signature, signature.with_name("copy.sig"))
    both = ("--signers=signers", "--require=customer,provider")
    assert "customer and provider must each sign with a key of their own" in failure(sign(good, "stranger"), *both)
    assert command("verify", good, "--signers=signers", "--require=provider,provider")[0] == 0
    with (tmp_path / "signers").open("a") as file:
        file.write(f"customer {(keys / 'customer.pub').read_text()}")
    sign(good, "customer")
    for names in ("customer,provider", "provider,customer"):
        assert command("verify", good, "--signers=signers", f"--require={names}")[0] == 0


def test_a_key_is_found_for_each_name_whenever_there_is_a_way():
    principals = {"key 1": ["a", "b", "c"], "key 2": ["a", "b"], "key 3": ["a"]}
    for names in permutations("abc"):
        signers = Signers(Path(), "", ["*"], names)
        for order in permutations(principals):
            assert list(signers.unmet_requirements({key: principals[key] for key in order})) == []
            assert list(signers.unmet_requirements({key: principals[key] for key in order[:2]})) != []


def test_a_certificate_for_both_parties_is_one_key(command, sign, failure, keys, good, tmp_path):
    (tmp_path / "signers").write_text(f"* cert-authority {(keys / 'stranger.pub').read_text()}")
    for name in ("customer", "provider"):
        shutil.copy(keys / name, tmp_path)
        public = shutil.copy(keys / f"{name}.pub", tmp_path)
        run("ssh-keygen", "-s", keys / "stranger", "-I", name, "-n", f"customer,{name}", public)
    both = ("--signers=signers", "--require=customer,provider")
    assert "a key of their own" in failure(sign(good, tmp_path / "provider-cert.pub"), *both)
    assert command("verify", sign(good, tmp_path / "customer-cert.pub"), *both)[0] == 0


def test_a_signers_file_reads_the_same_however_it_was_saved(command, sign, keys, good, tmp_path):
    sign(good, "customer")
    text = f"customer {(keys / 'customer.pub').read_text()}# Zürich\n"
    saved = [encode(text.replace("\n", end)) for encode in ENCODINGS.values() for end in ("\n", "\r\n")]
    for content in (*saved, text.replace(" ", "\N{NO-BREAK SPACE}").encode()):
        (tmp_path / "signers").write_bytes(content)
        status, output = command("verify", good, "--signers=signers", "--require=customer")
        assert status == 0, (content, output)
    os.truncate(tmp_path / "signers", 2**40)
    status, output = command("verify", good, "--signers=signers")
    assert (status, "larger than the limit of 1 MiB" in output) == (2, True)


def test_a_signature_made_for_something_else_does_not_count(sign, failure, keys, good):
    manifest = (sign(good, "customer") / "manifest.sha256").read_bytes()
    other = run("ssh-keygen", "-Y", "sign", "-n", "file", "-f", keys / "provider", input=manifest)
    (good / "signatures" / "other.sig").write_text(other)
    assert "signatures/other.sig is not a signature" in failure(good)


@pytest.mark.parametrize(
    ("edit", "told"),
    [
        (lambda summary: summary.update(verdict="accept"), "verdict is accept, and the evidence gives reject"),
        (lambda summary: summary["checks"][-1].update(value=1.5), "value is 1.5, and the evidence gives"),
        (lambda summary: summary["checks"][-1].pop("outcome"), "outcome is absent"),
        (lambda summary: summary["checks"].pop(), "wished-quiet-n3] is missing"),
        (lambda summary: summary["findings"][0].update(nodes=["n1"]), "findings: nodes is n1"),
        (lambda summary: summary["environment"].update(gpu="B200"), "environment: gpu is B200"),
        (lambda summary: summary.update(checks=7), "it is damaged"),
    ],
)
def test_a_summary_that_was_false_when_signed_fails(command, failure, keys, bad, edit, told):
    edit_summary(bad, edit)
    assert "Warning: this run will not verify" in command("sign", bad, f"--key={keys / 'provider'}")[1]
    output = failure(bad)
    assert "summary.json disagrees with the evidence" in output
    assert told in output


def test_a_list_of_bad_nodes_that_was_false_when_signed_fails(sign, failure, bad):
    (bad / "bad_nodes.txt").write_text("n1\n")
    output = failure(sign(bad, "provider"))
    assert "bad_nodes.txt disagrees with the evidence: the list is n1, and the evidence gives n2" in output
    assert "It is unchanged since signing" in output


def test_thresholds_that_were_swapped_before_signing_fail(sign, failure, bad):
    swap(bad / "thresholds.yaml", "40 GB/s", "1 GB/s")
    assert "thresholds.yaml is not the file" in failure(sign(rewrite_reports(bad), "provider"))


def test_another_versions_wording_and_fields_do_not_matter(command, sign, bad):
    def reword(summary):
        del summary["uncovered"]
        for each in summary["checks"] + summary["findings"]:
            each.update(message="in other words", hint="another hint", newer=1)

    edit_summary(bad, reword)
    (bad / "bad_nodes.txt").write_text("n2\n")
    swap(bad / "junit.xml", "median bandwidth", "typical rate", count=0)
    assert command("verify", sign(bad, "customer"))[0] == 0


def test_imported_evidence_can_be_signed_but_not_with_thresholds_from_outside(command, sign, keys, imported):
    (imported / "thresholds.yaml").write_text("extends: ../logs.yaml")
    status, output = command("sign", imported, f"--key={keys / 'provider'}")
    assert (status, "has `extends`" in output) == (2, True)
    (imported / "thresholds.yaml").unlink()
    status, output = command("verify", sign(imported, "provider"))
    assert (status, "No verdict" in output) == (0, True)


def test_a_key_in_an_agent_signs(command, sign, keys, good, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("agent")
    public = shutil.copy(keys / "customer.pub", folder)
    monkeypatch.chdir(folder)  # A socket's path must be short.
    with subprocess.Popen(["ssh-agent", "-D", "-a", "socket"], stdout=subprocess.DEVNULL) as agent:
        try:
            deadline = time.monotonic() + 30
            while not (folder / "socket").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            monkeypatch.setenv("SSH_AUTH_SOCK", "socket")
            assert command("sign", good, f"--key={public}")[0] == 2
            run("ssh-add", keys / "customer")
            sign(good, public, "provider")
        finally:
            agent.kill()
    assert command("verify", good, f"--signers={keys / 'signers'}")[0] == 0


def test_bad_input_is_named_and_leaves_the_folder_as_it_was(command, keys, good, tmp_path, monkeypatch):
    def refused(told, *arguments):
        status, output = command(*arguments)
        assert (status, told in output, contents(good)) == (2, True, before), output

    before, key = contents(good), f"--key={keys / 'customer'}"
    refused("not a run's folder", "verify", "nowhere")
    refused("--key=absent is not a file", "sign", good, "--key=absent")
    refused("cannot sign with agreed.yaml", "sign", good, "--key=agreed.yaml")
    refused("customer.pub:1: expected a name and a public key", "verify", good, f"--signers={keys / 'customer.pub'}")
    refused("Did you mean `customer`?", "verify", good, f"--signers={keys / 'signers'}", "--require=costumer")
    refused("Add --signers=FILE", "verify", good, "--require=customer")
    refused("--require has an empty name", "verify", good, f"--signers={keys / 'signers'}", "--require=")
    (tmp_path / "empty").touch()
    refused("names no signer", "verify", good, "--signers=empty")
    (good / "link").symlink_to(keys)
    refused("link is a link", "sign", good, key)
    (good / "link").unlink()
    sleep = shutil.which("sleep")
    monkeypatch.setenv("PATH", str(tmp_path))
    refused("ssh-keygen is not on the PATH", "sign", good, key)
    (tmp_path / "ssh-keygen").write_text(f"#!/bin/sh\nexec {sleep} 20\n")
    (tmp_path / "ssh-keygen").chmod(0o755)
    monkeypatch.setattr(signing, "SIGN_SECONDS", 0.05)
    refused("did not finish within 0.05 s", "sign", good, key)
