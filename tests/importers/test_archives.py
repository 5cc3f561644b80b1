"""An archive is read as its folder is, within limits."""

import gzip
import io
import tarfile
import zipfile

import pytest

from pytest_fabric.importers import files
from tests.importers.logs import nccl_log
from tests.importers.pasted import smi_table
from tests.importers.test_import import SCAN, Desk, causes
from tests.support.running import read_records

GOOD, WRONG = nccl_log("ab").encode(), nccl_log("ab", "all_reduce", wrong=2).encode()
LOGS = {"./run/good.log": GOOD, "run/wrong.log.gz": gzip.compress(WRONG), "run/.notes": b"?", "__MACOSX/._good": b"\0"}


def tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
                archive.addfile(entry)
            else:
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def saved(tmp_path, content, name="logs"):
    (path := tmp_path / name).write_bytes(content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        *(tar(LOGS, mode) for mode in ("w", "w:gz", "w:bz2", "w:xz")),
        zipped({name.replace("/", "\\"): each for name, each in LOGS.items()}),
        zipped({"one": tar({"two": zipped(LOGS)}, "w:gz")}),
    ],
    ids=["tar", "tgz", "tbz", "txz", "zip", "nested"],
)
def test_an_archive_gives_the_evidence_of_its_folder(tmp_path, content):
    desk = Desk(tmp_path)
    for name, each in LOGS.items():
        (path := tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(each)

    def imported(path):
        sources = read_records(desk.take(path).out, "source")
        files = [(each["path"].rpartition("run/")[2], each["sha256"]) for each in sources]
        return files, read_records(desk.out, "run")[0]["files"], desk.judge(SCAN).verdict

    found = imported(saved(tmp_path, content))
    assert found == imported(tmp_path / "folder")
    assert found[1:] == (2, "reject")


def test_an_archive_names_a_node_as_its_folder_would(tmp_path):
    desk = Desk(tmp_path)
    one = saved(tmp_path, tar({"smi.txt": smi_table().encode()}, "w:gz"), "n1.tar.gz")
    other = saved(tmp_path, zipped({"n2/smi.txt": smi_table(ecc="030")}), "more.zip")
    assert causes(desk.take(one, other, "--node={folder}").judge("topology: {gpus: {ecc: true}}")) == [("node", "n2")]


def test_no_name_in_an_archive_hides_a_file_or_is_written_to(tmp_path):
    desk = Desk(tmp_path)
    members = {"../up.log": WRONG, str(tmp_path / "absolute.log"): GOOD, "same.log": GOOD, "link.log": "same.log"}
    assert desk.take(saved(tmp_path, tar(members))).judge(SCAN).verdict == "reject"
    assert len(read_records(desk.out, "source")) == 4
    assert not (tmp_path / "absolute.log").exists()


def test_a_log_that_starts_with_zeros_is_not_taken_for_an_empty_archive(tmp_path):
    assert Desk(tmp_path).take(saved(tmp_path, bytes(2048) + b"\n" + GOOD)).judge(SCAN).verdict == "accept"


TWO = tar({"a.log": GOOD, "b.log": WRONG})
SECOND = TWO.index(b"b.log")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TWO[:SECOND], "it is cut off"),
        (TWO[: SECOND + 600], "cannot be unpacked"),
        (TWO[:SECOND] + b"x" + TWO[SECOND + 1 :], "a header is damaged"),
        (tar({"a.log": GOOD}) + tar({"b.log": WRONG}), "something follows"),
        (gzip.compress(TWO)[:-6], "cannot be unpacked"),
        (zipped(LOGS)[:-30], "cannot be unpacked"),
        (tar({"a.log": GOOD, "b.log": "/etc/hostname"}), "cannot be unpacked"),
        (zipped({"a.log": GOOD, "b.zip": zipped({})}), "b.zip holds no file"),
        (zipped({"a.log": GOOD, "letter.txt": "Dear customer,\n"}), "logs/letter.txt:1: nothing in it is recognised"),
        (zipped({"1": zipped({"2": zipped({"3": zipped(LOGS)})})}), "nested more than 3 deep"),
        (tar({f"{number}.log": GOOD for number in range(11)}), "more than 10 files"),
        (zipped({"a.log": bytes(2**20 + 1)}), "unpack to more than"),
        (tar({"a.log.gz": gzip.compress(bytes(2**20))}), "unpack to more than"),
    ],
    ids=range(13),
)
def test_a_damaged_archive_or_one_past_a_limit_is_refused(tmp_path, capsys, monkeypatch, content, message):
    monkeypatch.setattr(files, "MAX_ARCHIVE_ENTRIES", 10)
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 2**20)
    desk = Desk(tmp_path)
    assert desk.run(saved(tmp_path, content)) == 2
    assert message in capsys.readouterr().err
    assert not desk.out.exists()
