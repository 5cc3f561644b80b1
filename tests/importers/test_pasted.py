"""The output that people paste by hand: nvidia-smi in its forms, ibstatus and p2pBandwidthLatencyTest."""

import contextlib
import re

import pytest

from pytest_fabric.evidence.inventory import Gpu
from pytest_fabric.importers.inventory import merge
from pytest_fabric.importers.model import Unreadable
from pytest_fabric.run.stored import judge_folder
from tests.importers.logs import nccl_log
from tests.importers.outputs import IBSTAT, TOPO_MATRIX, read, smi_xml
from tests.importers.pasted import DCGM_FAILED, GPU_LIST, IBSTATUS, NVLINK, P2P, SMI_QUERY, UUIDS, smi_table, xid
from tests.importers.test_import import Desk, causes
from tests.importers.test_readers import changed, one
from tests.support.running import read_records

TABLE = smi_table()
PEERS = "bandwidth: {b: {between: peers, floor: 350 GB/s}}"


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def each_line(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


PASTINGS = {
    "fenced": lambda text: f"Here it is:\n\n```console\n{text}```\n",
    "prompt": lambda text: f"(base) me@n1:~/logs$ sudo ./collect\n{text}(base) me@n1:~/logs$ \n",
    "pdsh": each_line("n1: "),
    "srun": each_line(" 3: "),
    "indented": each_line("    "),
    "indented pdsh": each_line("    n1: "),
    "quoted": each_line("> "),
    "timestamps": each_line("2026-06-09T08:01:02Z "),
    "unindented": lambda text: re.sub(r"(?m)^[ \t]+", "", text),
    "single spaces": lambda text: re.sub(r"[ \t]+", " ", text),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize(
    "text", [TABLE, SMI_QUERY, NVLINK, GPU_LIST, IBSTATUS, P2P, DCGM_FAILED, xid(79)], ids=lambda text: text[:12]
)
def test_it_reads_the_same_however_it_was_pasted(desk, text):
    def evidence(pasted):
        records = read_records(desk.take(desk.file(pasted), "--node=n1").out)
        varying = ("time", "origin", "path", "sha256", "size", "notes")
        return [{key: value for key, value in record.items() if key not in varying} for record in records]

    clean = evidence(text)
    assert len(clean) > 3
    assert not [note for note in read_records(desk.out, "source")[0]["notes"] if "not read" in note]
    for name, paste in PASTINGS.items():
        assert evidence(paste(text)) == clean, name


def test_the_table_of_nvidia_smi():
    inventory = one(smi_table(ecc=("Off", "12", "N/A"))).inventory
    assert (inventory.driver, inventory.cuda, inventory.gpus_observed) == ("570.1", "12.8", True)
    assert inventory.gpus[1] == Gpu(
        name="NVIDIA H200", bus_id="0000:2a:00.0", memory=2**30, mig=False, ecc=True, ecc_errors=12
    )
    assert [(gpu.ecc, gpu.ecc_errors) for gpu in inventory.gpus[::2]] == [(False, None), (None, None)]
    newer = one(TABLE.replace("Driver Version", "KMD Version").replace("CUDA Version", "CUDA UMD Version")).inventory
    assert (newer.driver, newer.cuda) == ("570.1", "12.8")
    older = one(re.sub(r"\| +\| +\| +Disabled \|\n", "", TABLE)).inventory
    assert [(gpu.memory, gpu.mig) for gpu in older.gpus] == [(2**30, None)] * 3
    assert one(changed(TABLE, "Disabled", " Enabled")).inventory.gpus[0].mig
    assert one(smi_table("NVIDIA A100-SXM...")).inventory.gpus[0].name is None
    assert one(changed(TABLE, " N/A   29C", "ERR!   29C")).inventory.lost_gpus == []
    assert len(one(changed(TABLE, " N/A   29C    P0", "ERR!  ERR!  ERR!")).inventory.lost_gpus) == 1


def test_the_text_of_a_query_gives_the_facts_of_its_xml():
    xml = smi_xml()
    for index, uuid in enumerate(UUIDS):
        xml = xml.replace(f"GPU-sample-{index}", uuid)
    assert one(SMI_QUERY).inventory == one(xml).inventory


@pytest.mark.parametrize(
    ("old", "new", "errors"),
    [
        ("Uncorrectable  : 0", "Uncorrectable  : 3", 3),
        ("Parity : 0", "SEC-DED : 2", 2),
        ("            DRAM Uncorrectable  : 0\n", "", None),
        (
            SMI_QUERY[SMI_QUERY.index("SRAM Unc") : SMI_QUERY.index("Aggregate")],
            "Single Bit\nTotal : 7\nDouble Bit\nDevice Memory : 1\nTotal : 4\n",
            4,
        ),
    ],
    ids=range(4),
)
def test_the_uncorrected_errors_in_a_query(old, new, errors):
    assert [gpu.ecc_errors for gpu in one(changed(SMI_QUERY, old, new)).inventory.gpus] == [errors, 0, 0]


def test_nvlinks():
    def links(text):
        inventory = one(text).inventory
        return [(gpu.nvlinks, gpu.nvlinks_down) for gpu in inventory.gpus], inventory.gpus_observed

    dead = "NVML: Unable to retrieve NVLink information as all links are inActive\n"
    assert one(changed(NVLINK, "3: 26.562", "3: 13.281")).inventory.gpus[0].nvlink_speed == 13.281e9
    assert links(changed(NVLINK, "2: 26.562 GB/s", "2: <inactive>")) == ([(3, [2]), (4, []), (4, [])], True)
    assert links(changed(NVLINK, "\t Link 3: 26.562 GB/s\n", "")) == ([(3, []), (4, []), (4, [])], True)
    assert links(re.sub(r"(\t.*\n)+\Z", dead, NVLINK)) == ([(4, []), (4, []), (0, [])], True)
    assert links(NVLINK[NVLINK.index("GPU 1") :]) == ([(None, []), (4, []), (4, [])], False)
    assert links(GPU_LIST) == ([(None, [])] * 3, True)


def test_ibstatus_gives_the_ports_of_ibstat():
    def ports(text):
        return [port.model_dump(exclude={"model", "guid"}) for port in one(text).inventory.ports]

    assert ports(IBSTATUS + IBSTATUS.replace("mlx5_", "rxe")) == ports(IBSTAT)
    assert one(IBSTATUS).inventory.ports[0].guid == one(IBSTAT).inventory.ports[0].guid
    assert merge(read(IBSTATUS + IBSTAT)).ports == one(IBSTAT).inventory.ports


@pytest.mark.parametrize(
    ("text", "old", "new", "reason"),
    [
        (SMI_QUERY, "GPUs                   : 3", "GPUs : 8", "8 GPUs are attached, and shows 3"),
        (SMI_QUERY, "GPU 00000000:2A:00.0\n", "", "the `GPU` line"),
        (NVLINK, "GPU 1: NVIDIA H200 (UUID", "", "listed twice"),
        (NVLINK, "2: 26.562", "2: 26,562", "damaged line"),
        (TABLE, re.search(r"\+[-+]+\n\|   1 .*\n", TABLE)[0], "", "lacks the first line"),
        (IBSTATUS, "\tlink_layer:\t InfiniBand\n\nInfiniband", "", "a second `default gid`"),
        (P2P, "351.00", "351,00", "expected row 0"),
        (P2P, "Device: 1,", "", "device 2 where device 1"),
        (IBSTAT + IBSTATUS, "4: ACTIVE", "2: INIT", "differ in the state"),
        (SMI_QUERY + NVLINK, "6661", "6669", "GPU 1 is GPU-"),
    ],
    ids=range(10),
)
def test_damage_and_contradictions_are_refused(text, old, new, reason):
    with pytest.raises(Unreadable, match=reason):
        merge(read(changed(text, old, new)))


def test_the_dumps_of_one_node_join_and_the_worse_fact_counts():
    dumps = read(smi_table(ecc="050") + SMI_QUERY + NVLINK + GPU_LIST + TOPO_MATRIX)
    node = merge(dumps)
    assert node == merge(dumps[::-1])
    assert [(gpu.ecc_errors, gpu.nvlinks, gpu.remap_pending) for gpu in node.gpus] == [
        (errors, 4, False) for errors in (0, 5, 0)
    ]


@pytest.mark.parametrize(
    ("text", "thresholds"),
    [
        (TABLE, "topology: {gpus: {ecc: true, model: H200, memory: 1 GiB}}"),
        (SMI_QUERY, "topology: {gpus: {count: 3, ecc: true, model: H200, remapped_rows: healthy}}"),
        (NVLINK, "topology: {gpus: {model: H200}}"),
        (P2P, PEERS),
    ],
    ids=range(4),
)
def test_healthy_output_that_is_cut_off_blames_no_node(desk, text, thresholds):
    assert desk.take(desk.file(text)).judge(thresholds).verdict == "accept"
    for cut in range(7, len(text), len(text) // 23):
        if desk.run(desk.file(text[:cut])) == 0:
            assert desk.judge(thresholds).verdict != "reject", text[:cut]


def test_a_cut_never_gives_a_gpu_fewer_links_or_no_errors():
    for cut in range(NVLINK.index("GPU 2") - 30, len(NVLINK)):
        assert {gpu.nvlinks for gpu in one(NVLINK[:cut]).inventory.gpus} <= {4, None}
    faulty = "Uncorrectable  : 10".join(SMI_QUERY.rsplit("Uncorrectable  : 0", 1))
    for cut in range(faulty.rindex("SRAM Unc"), faulty.rindex("Aggregate")):
        with contextlib.suppress(Unreadable):
            assert one(faulty[:cut]).inventory.gpus[2].ecc_errors != 0


@pytest.mark.parametrize(
    ("command", "text", "thresholds"),
    [
        ("nvidia-smi -i 0,1,2", TABLE, "topology: {gpus: {count: 8}}"),
        ("nvidia-smi nvlink -s | head -15", NVLINK, "topology: {nvlink: {links: 4}}"),
        ("ibstatus mlx5_4 mlx5_7", IBSTATUS, "topology: {nics: {count: 8}}"),
    ],
    ids=range(3),
)
def test_a_command_that_selects_devices_does_not_speak_for_the_rest(desk, command, text, thresholds):
    assert desk.take(desk.file(text)).judge(thresholds).verdict != "inconclusive"
    assert desk.take(desk.file(f"$ {command}\n{text}")).judge(thresholds).verdict == "inconclusive"


def test_prompts_tell_the_nodes_of_a_transcript_apart(desk, capsys):
    ecc = "nodes: 2\ntopology: {gpus: {ecc: true}}"
    transcript = f"[me@n1 ~]$ nvidia-smi\n{TABLE}[me@n2 ~]$ sudo nvidia-smi\n{smi_table(ecc='100')}"
    assert causes(desk.take(desk.file(transcript)).judge(ecc)) == [("node", "n2")]
    for command in ("ssh n1 nvidia-smi", "sudo cat n1.txt", "timeout 9 srun -N1 nvidia-smi"):
        desk.take(desk.file(f"me@login:~$ {command}\n{TABLE}"))
        assert read_records(desk.out, "run")[0]["nodes"] == ["node"], command
    assert desk.run(desk.file(f"n2$ nvidia-smi\n{TABLE}"), desk.file(nccl_log(["n1"], ranks=2))) == 2
    assert "its prompt shows n2, and the logs name only n1" in capsys.readouterr().err


def test_the_headings_of_dshbak_name_the_nodes(desk, capsys):
    def under(hosts, text):
        return f"{'-' * 16}\n{hosts}\n{'-' * 16}\n{text}"

    desk.take(desk.file(under("n1", TABLE) + under("n2", smi_table(ecc="100"))))
    assert causes(desk.judge("nodes: 2\ntopology: {gpus: {ecc: true}}")) == [("node", "n2")]
    assert read_records(desk.out, "source")[0]["notes"] == []
    assert desk.run(desk.file(under("n1", TABLE) + under("n[2-3] (2)", xid(79)))) == 2
    assert "folded for several nodes" in capsys.readouterr().err


def test_peer_copies_count_one_way_with_p2p_enabled(desk):
    result = desk.take(desk.file(P2P)).one(PEERS)
    assert (result.outcome, result.value) == ("pass", pytest.approx(351e9))
    assert desk.one("topology: {gpus: {p2p: true}}").met
    assert desk.one(PEERS.replace("floor", "direction: both, floor")).outcome == "error"
    reads = P2P[P2P.index("Unidirectional P2P=En") : P2P.index("Bidir")].replace("Writes", "Reads")
    slow = desk.take(desk.file(changed(P2P, "Bidir", reads.replace("352.00", " 52.00") + "Bidir"))).one(PEERS)
    assert "52 GB/s from GPU 2 to GPU 0" in slow.message
    desk.take(desk.file(changed(P2P, "0 1 1 1", "0 1 0 1")))
    assert (desk.one(PEERS).outcome, desk.one("topology: {gpus: {p2p: true}}").outcome) == ("error", "fail")
    desk.take(desk.file(f"$ ./p2pBandwidthLatencyTest --numElems=256\n{P2P}"))
    assert [desk.one(PEERS.replace("floor", f"{size}floor")).outcome for size in ("", "size: 1 KiB, ")] == [
        "error",
        "pass",
    ]


PCI_ONLY = re.sub(r"NV\d+", "PXB", TOPO_MATRIX)
LEGEND = "Legend:\n  X    = Self\n  PIX  = Connection traversing at most a single PCIe bridge\n"


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (changed(PCI_ONLY, "Legend:\n", LEGEND), "inconclusive"),
        (f"n1$ nvidia-smi topo -mp\n{PCI_ONLY}", "inconclusive"),
        (
            changed(PCI_ONLY, "Legend:\n", f"{LEGEND}  NV#  = Connection traversing a bonded set of # NVLinks\n"),
            "reject",
        ),
        (
            changed(PCI_ONLY, "Legend:\n", LEGEND) + TOPO_MATRIX.replace("SYS", "NV4", 1).replace("2\tSYS", "2\tNV4"),
            "accept",
        ),
    ],
    ids=range(4),
)
def test_a_matrix_that_leaves_nvlink_out_blames_no_node(desk, text, verdict):
    assert desk.take(desk.file(text)).judge("topology: {gpu_links: NV4}").verdict == verdict


@pytest.mark.parametrize(("name", "profile"), [("NVIDIA A100-SXM-40GB", "hgx-a100"), ("NVIDIA H200", "hgx-h200")])
def test_a_run_on_some_of_the_gpus_chooses_the_profile(desk, name, profile):
    log = nccl_log(["n1"], ranks=2).replace("NVIDIA H200", name)
    assert judge_folder(desk.take(desk.file(log), desk.file(TOPO_MATRIX)).out).chosen.label == profile
    assert desk.one(f"topology: {{gpus: {{model: {name[7:11]}}}}}").outcome == "error"
