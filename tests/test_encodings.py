"""Threshold, host, switch and job files, and logs, read the same however they were saved."""

import codecs
import gzip
import random
import subprocess
import sys

import pytest

from pytest_fabric.checks.loader import load_thresholds
from pytest_fabric.checks.text import read_text
from pytest_fabric.cluster.launchers.hosts import read_hosts
from pytest_fabric.cluster.launchers.switches import read_switches
from pytest_fabric.cost.job import load_job
from pytest_fabric.errors import InputError
from pytest_fabric.importers.model import Unreadable
from pytest_fabric.importers.reading import read_file
from pytest_fabric.text import decoded
from tests.importers.outputs import NCCL, SAMPLES, figures, read
from tests.support.running import ROOT

ENCODINGS = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with mark": lambda text: text.encode("utf-8-sig"),
    "utf-16-le with mark": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be with mark": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
}
COMMENT = "# Salle réservée \N{EN DASH} Zürich\n"
THRESHOLDS = "name: Zürich\ncollectives:\n  small: {op: all_reduce, size: 8 B, ceiling: {p95: 30 µs}}\n"
FOREIGN_WORDS = ["café", "µs", "≥ 5 → ✓", "集群验收", "Кластер", "クラスタ", "🚀", "“x”", "§ 3 ±5 °C", "ÅÄÖ", "é", "Δt"]


@pytest.fixture(params=[(name, end) for name in ENCODINGS for end in ("\n", "\r\n")], ids=repr)
def save(request, tmp_path):
    name, newline = request.param

    def saved(text):
        (path := tmp_path / "saved").write_bytes(ENCODINGS[name](text.replace("\n", newline)))
        return path

    return saved


def test_a_threshold_file(save):
    thresholds = load_thresholds(save(THRESHOLDS))
    assert (thresholds.name, thresholds.collectives["small"].ceiling["p95"].value) == ("Zürich", pytest.approx(30e-6))


@pytest.mark.parametrize("comment", ["", COMMENT])
def test_a_host_file(save, comment):
    assert read_hosts(["@saved"], save(f"{comment}n1\ngpu[08-09]\n").parent) == ["n1", "gpu08", "gpu09"]


def test_a_switch_file(save):
    path = save(f"{COMMENT}SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n3\nSwitchName=top Switches=a,b\n")
    assert read_switches(path, ["n1", "n3"]) == {"n1": ("top", "a"), "n3": ("top", "b")}


def test_a_job_file(save):
    job = load_job(save("name: Zürich\ncheck: train\nwork: 50k steps\nruns:\n  east: {gpu_hour: €2.10}\n")).job
    assert (job.name, job.currency, job.runs["east"].gpu_hour.value) == ("Zürich", "EUR", pytest.approx(2.10))


@pytest.mark.parametrize("colour", ["{}", "\x1b[1;32m{}\x1b[0m"], ids=["plain", "coloured"])
def test_every_kind_of_log(save, colour):
    for text in (COMMENT + text for texts in SAMPLES.values() for text in texts):
        path = save("".join(colour.format(line) + "\n" for line in text.splitlines()))
        assert read_file(path).contents == read(text)


def test_short_ascii_is_never_taken_for_utf_16():
    chance = random.Random(1)
    for alphabet in ("n0123456789[]-,\n", "abcXYZ019 \n", "".join(map(chr, range(1, 128)))):
        for _ in range(500):
            text = "".join(chance.choices(alphabet, k=chance.randint(0, 40)))
            assert decoded(text.encode()) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_short_host_lists(encoding):
    chance = random.Random(2)
    for _ in range(150):
        stem = chance.choice(["n", "gpu", "DGX-", "10.0.0.", "ip-10-1-"])
        text = "".join(f"{stem}{chance.randrange(300)}\n" for _ in range(chance.randint(1, 5)))
        text += chance.choice(["", "# café\n", COMMENT])
        assert decoded(ENCODINGS[encoding](text)) == text


def test_short_utf_8_is_not_taken_for_another_encoding():
    chance = random.Random(3)
    for _ in range(500):
        text = f"# {chance.choice(FOREIGN_WORDS)}\n" + "".join(f"gpu{n}\n" for n in range(chance.randint(1, 6)))
        assert decoded(text.encode()) == text


@pytest.mark.slow
def test_thresholds_that_a_run_stored_read_back_exactly(tmp_path):
    stored = sorted((ROOT / "tests/stored").rglob("thresholds.yaml"))
    assert stored
    assert [decoded(path.read_bytes()) for path in stored] == [path.read_text(encoding="utf-8") for path in stored]
    (path := tmp_path / "thresholds.yaml").write_text(THRESHOLDS, encoding="utf-8")
    thresholds, chance = load_thresholds(path), random.Random(4)
    for _ in range(1000):
        name = chance.choice(["", " ", "-"]).join(chance.choices(FOREIGN_WORDS, k=chance.randint(1, 6)))
        text = thresholds.model_copy(update={"name": name}).to_yaml()
        path.write_text(text, encoding="utf-8")
        assert read_text(path) == text


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_long_log_may_have_a_character_across_the_end_of_its_head(tmp_path, encoding, pack):
    named = NCCL.replace("NVIDIA H100", "NVIDIA® H100")
    for shift in range(4):
        text = " " * shift + "step 1 of the job ██🚀\n" * 4000 + named
        (path := tmp_path / "log").write_bytes(pack(text.encode(encoding)))
        assert read_file(path).contents == read(text)


@pytest.mark.parametrize(
    "noise",
    [b"starting\n" * 10_000, b"50%|\xe2\x96\xe2\x96\x8f|\n", b"\0" * 500 + b"\n"],
    ids=["a long ASCII head", "a damaged character", "a hole"],
)
def test_noise_before_a_log_changes_no_figure(tmp_path, noise):
    log = NCCL if b"\xe2" in noise else NCCL.replace("  ", " \N{NO-BREAK SPACE}")
    (path := tmp_path / "log").write_bytes(noise + log.encode())
    assert figures(read_file(path).contents) == figures(read(NCCL))


def test_a_binary_file_is_refused_as_one(tmp_path):
    chance = random.Random(5)
    for _ in range(20):
        (path := tmp_path / "file").write_bytes(b"\x7fELF\x02\x01" + bytes(10) + chance.randbytes(2000))
        with pytest.raises(InputError, match="not text"):
            load_thresholds(path)
        with pytest.raises(InputError, match="not text"):
            read_hosts(["@file"], tmp_path)
        with pytest.raises(Unreadable, match="a binary file"):
            read_file(path)


@pytest.mark.process
def test_the_library_is_imported_only_when_a_file_is_read():
    code = "import sys, pytest_fabric.plugin, pytest_fabric.checks.loader; print('chardet' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "False\n"
