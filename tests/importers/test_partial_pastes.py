"""Pastes that leave something out: lines that someone removed, a node that failed, or the name of the node."""

import pytest

from tests.importers.logs import nccl_log
from tests.importers.outputs import ibstat_entry
from tests.importers.pasted import DCGM_FAILED, GPU_LIST, IBSTATUS, NVLINK, P2P, SMI_QUERY, dcgm_table, smi_table, xid
from tests.importers.test_faults import GOOD, LIMIT
from tests.importers.test_import import Desk, causes

TABLE = smi_table()
ECC = "topology: {gpus: {ecc: true}}"
LINKS = "topology: {nvlink: {links: 4}}"
EIGHT_GPUS = "topology: {gpus: {count: 8}}"
FABRIC = "topology: {nvlink: {fabric: true}}"


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def outcome(desk, thresholds, *files):
    """Returns the verdict and the nodes that are blamed."""
    if desk.run(*files) != 0:
        return "refused", []
    judgement = desk.judge(thresholds)
    return judgement.verdict, [node for kind, *nodes in causes(judgement) if kind == "node" for node in nodes]


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def until_last(text, word):
    return text[: text.rindex(word)]


BAD_NEWS = {
    "no driver under pdsh": "n2: NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n",
    "no GPUs after a query": SMI_QUERY + "No devices were found\n",
    "unreachable node": "pdsh@login: n2: ssh exited with exit code 255\n",
    "unreachable in a loop": "ssh: connect to host n2 port 22: No route to host\n",
    "run that never started": "n2: Test CUDA failure common.cu:900 'system not yet initialized'\n",
    "wrong data under an unknown prefix": "n2.log:# Out of bounds values : 6 FAILED\n",
    "diagnostic under an unknown prefix": prefixed("[n2] ", DCGM_FAILED),
    "one row of a diagnostic": "| Page Retirement/Row Remap | Fail                    |\n",
    "diagnostic that could not start": "$ dcgmi diag -r 3\nError: unable to establish a connection to the host\n",
    "diagnostic without output": "$ dcgmi diag -r 3\n^C\n$ \n",
    "health report after a table": TABLE + "| Overall Health | Failure |\n",
    "lost GPU in a list": "index, name, temperature.gpu\n0, NVIDIA H200, [GPU requires reset]\n",
    "lost GPU under an unknown prefix": "n2 | Unable to determine the device handle for GPU1: Unknown Error\n",
    "dead link from grep": "$ nvidia-smi nvlink -s | grep inactive\n\t Link 3: <inactive>\n",
    "driver that asks for a reset": "[ 4.100000] NVRM: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED]\n",
    "Xid in another tool's words": "GPU 3 reported XID 79 at 08:01\n",
    "warning below a table": TABLE + "WARNING: infoROM is corrupted at gpu 0000:2A:00.0\n",
    "memory error in a job": "RuntimeError: CUDA error: uncorrectable ECC error encountered\n",
}


@pytest.mark.parametrize("text", BAD_NEWS.values(), ids=BAD_NEWS)
def test_bad_news_that_is_not_read_prevents_a_pass(desk, text):
    for pasted in (text + GOOD, GOOD + text):
        assert outcome(desk, LIMIT, desk.file(pasted)) == ("inconclusive", [])


@pytest.mark.parametrize(
    "text",
    [
        "$ dmesg | grep -i 'fallen off the bus'\n$ nvidia-smi nvlink -s | grep '<inactive>'\n",
        "We saw no Xid errors, and no test failed.\nnpm ERR! missing script\n",
        f"$ dcgmi diag -r 2\nSome warning\n{dcgm_table()}",
        "$ dcgmi diag -r 2 > diag.txt\n",
        "$ dcgmi diag -r 2 | grep Fail\n",
        NVLINK.replace("3: 26.562 GB/s", "3: <inactive>"),
    ],
    ids=range(6),
)
def test_other_text_does_not(desk, text):
    assert outcome(desk, LIMIT, desk.file(text + GOOD)) == ("accept", [])


TWO_GPUS = until_last(NVLINK, "GPU 2")
MIDDLE_LINKS = "\t Link 1: 26.562 GB/s\n\t Link 2: 26.562 GB/s\n"
SHORTENED = {
    "links of the other GPUs": (TWO_GPUS + "{}\n", LINKS),
    "the other GPUs": (GPU_LIST + "{}\n", EIGHT_GPUS),
    "middle links": (NVLINK.replace(MIDDLE_LINKS, "\t {}\n", 1), LINKS),
    "last links of each GPU": (NVLINK.replace("Link 3: 26.562 GB/s", "{}"), LINKS),
    "rest of a table": (until_last(TABLE, "|   2") + "{}\n", ECC),
    "ibstatus": (IBSTATUS + "{}\n", "topology: {nics: {count: 8}}"),
    "ibstat": (ibstat_entry("mlx5_0", 16) + "{}\n", "topology: {nics: {count: 8}}"),
}


@pytest.mark.parametrize(("text", "thresholds"), SHORTENED.values(), ids=SHORTENED)
def test_a_list_that_was_shortened_neither_passes_nor_blames(desk, text, thresholds):
    for mark in ("...", "......", "[...]", "<snip>", "... (the same for the rest)", "\N{HORIZONTAL ELLIPSIS}"):
        assert outcome(desk, thresholds, desk.file(text.replace("{}", mark))) == ("inconclusive", []), mark


def test_a_shortened_list_still_shows_a_dead_link_and_a_whole_one_still_passes(desk):
    dead = TWO_GPUS.replace("2: 26.562 GB/s", "2: <inactive>", 1)
    assert outcome(desk, LINKS, desk.file(dead + "...\n"), "--node=n1") == ("reject", ["n1"])
    assert outcome(desk, LINKS, desk.file(f"...\n{NVLINK}$ make\n...\n")) == ("accept", [])
    assert outcome(desk, ECC, desk.file(f"{TABLE}...\n")) == ("accept", [])


def test_a_shortened_list_of_ranks_is_not_a_smaller_run(desk, capsys):
    lines = nccl_log(["n1", "n2"], ranks=2).splitlines(keepends=True)
    log = "".join("...\n" if " on n2 " in line else line for line in lines)
    assert desk.run(desk.file(log)) == 2
    assert "list of ranks was shortened" in capsys.readouterr().err


CUT_OFF = {
    "in the first GPU's links": (NVLINK[: NVLINK.index("\t Link 2")], LINKS),
    "before the fabric's status": (until_last(SMI_QUERY, "Status"), FABRIC),
    "inside the fabric's status": (until_last(SMI_QUERY, "cess"), FABRIC),
    "before the fabric's health": (until_last(SMI_QUERY, "Bandwidth"), FABRIC),
    "before the SRAM threshold": (until_last(SMI_QUERY, "SRAM Threshold"), ECC),
    "in the list of devices": (until_last(P2P, "Device: 2"), EIGHT_GPUS),
    "by CUDA_VISIBLE_DEVICES": (f"$ CUDA_VISIBLE_DEVICES=0,1,2 ./p2pBandwidthLatencyTest\n{P2P}", EIGHT_GPUS),
}


@pytest.mark.parametrize(("text", "thresholds"), CUT_OFF.values(), ids=CUT_OFF)
def test_output_that_is_cut_off_neither_passes_nor_blames(desk, text, thresholds):
    assert outcome(desk, thresholds, desk.file(text)) == ("inconclusive", [])


@pytest.mark.parametrize(
    ("above", "name"),
    [
        ("me@login:~$ ssh {} sudo dmesg\n", None),
        ("$ srun -w {} dmesg\n", None),
        ("root@{}:~# ./collect.sh\n", None),
        ("===== {} =====\n", None),
        ("root@n1:~# dmesg\n" + xid(13) + "And on {}:\n", None),
        ("{}.log:", None),
        ("", "{}/dmesg.txt"),
        ("", "dmesg-{}.txt"),
    ],
    ids=range(8),
)
def test_a_fault_under_another_nodes_name_does_not_blame_the_only_known_node(desk, above, name):
    for node, blamed in (("n1", ["n1"]), ("n2", [])):
        log = desk.file(above.format(node) + xid(79), name and name.format(node))
        assert outcome(desk, LIMIT, desk.file(GOOD), log) == ("reject", blamed)


def test_hardware_under_another_nodes_name_does_not_count_for_the_only_known_node(desk, capsys):
    files = desk.file(GOOD), desk.file(f"$ ssh n2 nvidia-smi\n{TABLE}")
    assert outcome(desk, ECC, *files) == ("refused", [])
    assert "may be from n2" in capsys.readouterr().err
    assert outcome(desk, ECC, *files, "--node=n1") == ("accept", [])
    both = f"== n1 ==\n{TABLE}{GOOD}== n2 ==\n{smi_table(ecc='040')}"
    assert outcome(desk, ECC, desk.file(both)) == ("inconclusive", [])


def test_a_failure_on_another_host_counts_though_this_hosts_run_finishes(desk):
    lines = prefixed("n1: ", GOOD).splitlines(keepends=True)
    lines.insert(2, "n2: n2: Test CUDA failure common.cu:900 'system not yet initialized'\n")
    assert outcome(desk, LIMIT, desk.file("".join(lines))) == ("inconclusive", [])


@pytest.mark.parametrize("node", ["n[1-2]", "{name}"])
def test_a_range_or_an_unknown_placeholder_is_no_nodes_name(desk, capsys, node):
    assert desk.run(desk.file(TABLE), f"--node={node}") == 2
    assert f"--node={node} is not understood" in capsys.readouterr().err


def test_a_port_that_one_node_lacks_is_not_taken_from_the_next_nodes_list(desk):
    first, second = ibstat_entry("mlx5_1", 16), ibstat_entry("mlx5_0", 32) + ibstat_entry("mlx5_1", 48)
    transcript = desk.file(f"root@n1:~# ibstat\n{first}root@n2:~# ibstat\n{second}")
    assert outcome(desk, "topology: {nics: {count: 2}}", transcript) == ("reject", ["n1"])
