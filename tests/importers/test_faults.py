"""Failed diagnostics and Xids in an import, and the parts of a file that are not read."""

import json

import pytest

from pytest_fabric.cli import main
from pytest_fabric.importers.unread import UNREAD_FORMATS
from pytest_fabric.run.stored import judge_folder
from tests.importers.logs import nccl_log
from tests.importers.pasted import DCGM_FAILED, SMI_QUERY, dcgm_json, dcgm_table, smi_table, xid
from tests.importers.test_import import SCAN, Desk, causes, collective
from tests.support.running import read_records

GOOD = nccl_log(["n1"], "all_reduce", ranks=3)
LIMIT = collective("floor: {busbw: 1 GB/s}", size="1 GiB")
OSU = "# OSU MPI Bandwidth Test v7.4\n# Size      Bandwidth (MB/s)\n1     3.10\n"


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def notes(desk):
    return [note for source in read_records(desk.out, "source") for note in source["notes"]]


def blamed(judgement):
    return judgement.verdict, [(each.kind, *each.nodes, each.gpu) for each in judgement.findings]


@pytest.mark.parametrize(
    ("verdict", "codes"),
    [
        ("reject", [48, 62, 64, 74, 79, 95, 119, 120, 140, 143, 171, 172]),
        ("inconclusive", [144, 145, 149, 61, 999]),
        ("accept", [13, 31, 43, 45, 63, 92, 94, 109]),
    ],
)
def test_an_xid_counts_by_its_code(desk, verdict, codes):
    for code in codes:
        judgement = desk.take(desk.file(xid(code) + smi_table() + GOOD)).judge(LIMIT)
        assert blamed(judgement) == (verdict, [("node", "n1", 1)] if verdict == "reject" else []), code
        assert [note for note in notes(desk) if note.startswith("line 1: ") and f"Xid {code} " in note]


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (xid(154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"), "reject"),
        (xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"), "accept"),
        (xid(154, "GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)"), "inconclusive"),
        ("NVRM: Xid (0000:2a:00): 48, An uncorrectable double bit error\n", "reject"),
        ("[ 4.100000] NVRM: Xid (PCI:0000:2a:00 GPU-I:03): 95, pid=9, Uncontained\n", "reject"),
        (xid(79, stamp="/var/log/kern.log:Jun  9 08:01:02 n1 kernel: [  9.100000] "), "reject"),
        (xid(79, stamp="kern  :warn  : [Tue Jun  9 08:01:02 2026] "), "reject"),
        (xid(79, stamp="kernel: "), "reject"),
        ("[ 4.100000] NVRM: GPU 0000:2a:00.0: GPU has fallen off the bus.\n", "reject"),
        ("[ 4.100000] NVRM: GPU 0000:2a:00.0: RmInitAdapter failed! (0x62:0x40:1860)\n", "inconclusive"),
        ("nvidia-nvswitch2: SXid (PCI:0000:07:00.0): 20034, Fatal, Link 3 LTSSM Fault Up\n", "reject"),
        ("[ 4.100000] nvidia-nvswitch2: SXid (PCI:0000:07:00.0): 22013, Non-fatal, Link 3\n", "accept"),
        ("[ 4.100000] usb 1-1: new device\n", "accept"),
        ("Unable to determine the device handle for GPU2: 0000:3A:00.0: Unknown Error\n", "reject"),
        (smi_table(ecc=("0", "ERR!", "0")), "reject"),
        (SMI_QUERY.replace("    PCI\n", "    GPU Recovery Action : Reset\n    PCI\n", 1), "reject"),
        (SMI_QUERY.replace("    PCI\n", "    GPU Recovery Action : None\n    PCI\n"), "accept"),
        ("6,812,4100000,-;usb 1-1: new device\n", "accept"),
    ],
    ids=range(18),
)
def test_the_drivers_other_reports(desk, text, verdict):
    judgement = desk.take(desk.file(text), desk.file(GOOD)).judge(LIMIT)
    assert (judgement.verdict, causes(judgement)) == (verdict, [("node", "n1")] if verdict == "reject" else [])


def test_an_xid_that_is_cut_off_is_not_read_as_another(desk, capsys):
    assert desk.run(desk.file(GOOD + xid(13) + xid(134).partition("4,")[0])) == 2
    assert "cut off before its code" in capsys.readouterr().err


def test_a_fault_blames_the_node_whose_log_has_it_even_if_all_have_one(desk):
    def syslog(**codes):
        return "".join(xid(code, stamp=f"Jun  9 08:01:02 {host} kernel: ") * 2 for host, code in codes.items())

    scan = desk.file(nccl_log("ab"))
    assert causes(desk.take(scan, desk.file(syslog(a=31, b=79, c=13))).judge(SCAN)) == [("node", "b")]
    assert read_records(desk.out, "run")[0]["nodes"] == ["a", "b"]
    assert causes(desk.take(scan, desk.file(syslog(a=48, b=48))).judge(SCAN)) == [("node", "a"), ("node", "b")]
    assert "2 times" in notes(desk)[0]
    transcript = f"root@a:~# dmesg | grep Xid\n{xid(13)}root@b:~# dmesg | grep Xid\n{xid(79)}"
    assert causes(desk.take(scan, desk.file(transcript)).judge(SCAN)) == [("node", "b")]
    elsewhere = desk.take(desk.file(GOOD), desk.file(f"n2$ dmesg\n{xid(79)}")).judge(LIMIT)
    assert causes(elsewhere) == [("node", "n2")]


def test_a_fault_on_an_unknown_node_rejects_and_blames_none(desk):
    judgement = desk.take(desk.file(DCGM_FAILED + nccl_log("ab"))).judge(SCAN)
    assert blamed(judgement) == ("reject", [])
    assert "do not show on which node" in judgement.results[-1].message


def test_a_dump_of_an_unknown_node_in_a_jobs_log_matters_only_if_it_shows_errors(desk):
    assert desk.take(desk.file(smi_table() + nccl_log("ab"))).judge(SCAN).verdict == "accept"
    assert "does not name its node" in notes(desk)[0]
    assert blamed(desk.take(desk.file(smi_table(ecc="004") + nccl_log("ab"))).judge(SCAN)) == ("inconclusive", [])


PERSISTENCE = "Persistence Mode: Persistence mode for GPU 1 is disabled."
OLD_JSON = {"name": "PCIe", "results": [{"gpu_id": "2", "status": "Fail", "warnings": [{"warning": "Too slow"}]}]}


@pytest.mark.parametrize(
    ("text", "verdict", "findings"),
    [
        (DCGM_FAILED, "reject", [("node", "n1", 2)]),
        (DCGM_FAILED[DCGM_FAILED.index("| GPU Memory") :], "reject", [("node", "n1", 2)]),
        (dcgm_table(("Targeted Power", "Fail - All")), "reject", [("node", "n1", None)]),
        (dcgm_table(("Page Retirement", "Fail"), ("Error", "GPU 1 has bad rows")), "reject", [("node", "n1", 1)]),
        (dcgm_table(("pcie", "Fail"), ("", "GPU0: Fail"), ("", "GPU1: Pass")), "reject", [("node", "n1", 0)]),
        (
            dcgm_table(("software", "Fail"), ("", "GPU1: Fail"), ("Warning: GPU1", PERSISTENCE[:45])),
            "reject",
            [("environment", "n1", 1)],
        ),
        (dcgm_json("Fail"), "reject", [("node", "n1", 1)]),
        (
            json.dumps({"DCGM GPU Diagnostic": {"test_categories": [{"tests": [OLD_JSON]}]}}),
            "reject",
            [("node", "n1", 2)],
        ),
        (dcgm_table(("software", "Warn"), ("", "GPU0: Fail")), "accept", []),
        (dcgm_table(("PCIe", "Pass - All"), ("Info", "Fail - GPU: 1 is"), ("EUD", "Skip - All")), "accept", []),
        (dcgm_json(), "accept", []),
        (dcgm_table(("PCIe", "Aborted")), "inconclusive", []),
        (DCGM_FAILED[: DCGM_FAILED.index("| GPU Memory")], "inconclusive", []),
        (dcgm_table() + "Successfully ran diagnostic for group.\n" + DCGM_FAILED, "reject", [("node", "n1", 2)]),
        ("Error: Unable to complete diagnostic for group 3. Return: (-11) Timeout.\n", "inconclusive", []),
        (json.dumps({"DCGM Diagnostic": {"runtime_error": "No GPUs"}}), "inconclusive", []),
    ],
    ids=range(16),
)
def test_dcgmi_diag(desk, text, verdict, findings):
    assert blamed(desk.take(desk.file(text + "\n"), desk.file(GOOD)).judge(LIMIT)) == (verdict, findings)


def test_a_message_that_the_table_breaks_is_joined(desk):
    text = "GPU 2 was too slow in copying from the host to the device, twice"
    table = dcgm_table(("PCIe", "Fail - GPU: 2"), ("Warning", text[:45]), ("", text[45:]))
    assert f"PCIe test failed on GPU 2 ({text})" in desk.take(desk.file(table)).judge(LIMIT).results[-1].message


def test_good_news_alone_meets_no_limit(desk):
    desk.take(desk.file(dcgm_table(("PCIe", "Pass - All"))), desk.file("[ 4.100000] usb 1-1: new device\n"))
    assert desk.judge("topology: {gpus: {ecc: true}}").verdict == "inconclusive"


def test_a_fault_fails_its_own_test_and_lists_the_node(desk, project):
    desk.take(desk.file(DCGM_FAILED + GOOD))
    run = project.fabric(f"--fabric-evidence={desk.out}", thresholds=LIMIT)
    assert (run.status, run.verdict, run.summary["bad_nodes"]) == (1, "reject", "n1")


@pytest.mark.parametrize("text", [xid(79), DCGM_FAILED, xid(79) + smi_table("NVIDIA H800")], ids=range(3))
def test_a_fault_rejects_without_thresholds(desk, text):
    judgement = judge_folder(desk.take(desk.file(text), "--node=n1").out).judgement
    assert (judgement.verdict, causes(judgement)) == ("reject", [("node", "n1")])


def test_an_import_with_a_fault_is_no_baseline(desk, capsys):
    desk.take(desk.file(xid(79) + GOOD))
    assert main(["init", str(desk.out), f"--out={desk.path}/fabric.yaml"]) == 2
    assert "n1 reports a fault: Xid 79" in capsys.readouterr().err


def test_each_part_that_is_not_read_gets_a_note_with_its_line(desk):
    before = "Hello,\n\n```text\n$ HF_TOKEN=hunter2 ./prepare\nready\n$ lscpu\nArchitecture: x86_64\nCPU(s): 96\n"
    desk.take(desk.file(f"{before}{GOOD}```\n{OSU}"))
    assert notes(desk)[:3] == [
        "line 1: this line was not read",
        "line 5: this line was not read",
        "line 7: from here to line 8, the file was not read (the output of `lscpu`)",
    ]
    assert notes(desk)[3].startswith(f"line {(before + GOOD).count(chr(10)) + 2}: the OSU benchmark")
    assert desk.judge(LIMIT).verdict == "accept"
    assert "hunter2" not in (desk.out / "evidence.jsonl").read_text()


def test_many_unread_parts_are_counted_and_do_not_hide_a_diagnostic(desk):
    desk.take(desk.file(f"chatter\n{xid(13)}" * 300 + GOOD + "Tested 3 GPUs:\n\tGPU 0: FAULTY\n"))
    assert [note for note in notes(desk) if "290 more parts" in note]
    assert blamed(desk.judge(LIMIT)) == ("inconclusive", [])


UNREAD = [
    OSU,
    "#    Intel(R) MPI Benchmarks 2021.7, MPI-1 part\n",
    "[ ID] Interval           Transfer     Bitrate\n",
    "[CUDA Bandwidth Test] - Starting...\n",
    " CUDA Device Query (Runtime API) version (CUDART static linking)\n",
    "index, name, memory.total [MiB]\n0, NVIDIA H200, 1024 MiB\n",
    "1a:00.0 3D controller: NVIDIA Corporation Device 2335 (rev a1)\n",
    "hca_id:\tmlx5_4\n\ttransport:\tInfiniBand (0)\n",
    "mlx5_4 port 1 ==> ib4 (Up)\n",
    "\t Link 0: Replay Errors: 0\n",
    "| GPU ID | Device Information        |\n",
    "======= ROCm System Management Interface =======\n",
    "| Overall Health | Failure |\n",
    "Burning for 60 seconds.\n",
    "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n",
]


@pytest.mark.parametrize(("text", "known"), [*zip(UNREAD, UNREAD_FORMATS, strict=True)], ids=range(len(UNREAD)))
def test_a_known_format_that_is_not_read_is_named_with_what_to_ask_for(desk, capsys, text, known):
    assert desk.run(desk.file(text)) == 2
    assert f":1: {known.title} is not read. Ask for the output of {known.instead}" in capsys.readouterr().err
    judgement = desk.take(desk.file(GOOD), desk.file(text)).judge(LIMIT)
    assert blamed(judgement) == ("inconclusive", [])
    assert str(judgement.results[-1].shortfalls[0]) == "1 of 2 files"
