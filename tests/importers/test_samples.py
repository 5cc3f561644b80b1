"""Every reader, from a made-up sample to its values and its verdict. Nothing here needs the captures."""

import json
from itertools import permutations

import pytest

from pytest_fabric.evidence.inventory import Gpu, NvlinkFabric, Port
from pytest_fabric.importers.formats import FORMATS
from pytest_fabric.importers.formats.nccl_tests.run import Timing
from pytest_fabric.importers.inventory import merge
from pytest_fabric.importers.model import Unreadable
from tests.importers.outputs import (
    HOST_COPIES_ONLY,
    IBSTAT,
    MEGATRON,
    NCCL,
    NEMO,
    NVBANDWIDTH,
    PERFTEST,
    PERFTEST_LATENCY,
    SAMPLES,
    TOPO_MATRIX,
    ibstat_entry,
    nccl_json,
    nvbandwidth_json,
    read,
    smi_xml,
)
from tests.importers.test_import import Desk
from tests.importers.test_readers import changed, one
from tests.support.running import read_records

XML = smi_xml()


def test_every_format_has_a_sample():
    assert list(SAMPLES) == [each.title for each in FORMATS]
    assert all(len(read(text)) == 1 for texts in SAMPLES.values() for text in texts)


def test_nccl_tests():
    run = one(NCCL)
    assert [row.size for row in run.rows] == [1_000_000, 2_000_000, 4_000_000]
    assert run.rows[2].out_of_place == Timing(pytest.approx(100e-6), 40e9, 20e9, 0)
    assert run.rows[2].in_place == Timing(pytest.approx(125e-6), 32e9, 16e9, None)
    assert (run.average_busbw, run.problem, run.caveat) == (10.5e9, None, None)
    assert "removed or changed" in one(changed(NCCL, NCCL.splitlines(keepends=True)[7], "")).caveat
    assert one(nccl_json()).rows[0].out_of_place == Timing(pytest.approx(100e-6), 10e9, 15e9, 0)


def test_nvbandwidth():
    run = one(NVBANDWIDTH)
    assert (run.version, run.driver, run.problem) == ("v0.8", "570.1", None)
    assert [matrix.cells for matrix in run.matrices[:2]] == [[[55.25, 54.75]], [[None, 390], [391, None]]]


def test_perftest_latency():
    rows = [(row.size, row.rate, row.typical_seconds, row.mean_seconds) for row in one(PERFTEST_LATENCY).rows]
    assert rows == [(2, None, 3.25e-6, 3.5e-6), (4, None, 3.75e-6, 4e-6)]


def test_step_logs():
    seconds = {step.number: step.seconds for step in one(MEGATRON).steps}
    assert seconds == pytest.approx({1: 0.1015, 2: 0.1025, 3: 0.1035})
    assert {step.number: step.seconds for step in one(NEMO).steps} == pytest.approx({8: 47.18, 9: 47.19})
    assert (one(MEGATRON).format, one(NEMO).format) == ("megatron", "nemo")


@pytest.mark.parametrize(
    "text",
    [TOPO_MATRIX, TOPO_MATRIX.expandtabs(), changed(changed(TOPO_MATRIX, "GPU0", "\x1b[4mGPU0"), "\n", "\x1b[0m\n")],
    ids=["tabs", "spaces", "underlined"],
)
def test_topo_matrix(text):
    hardware = one(text)
    assert hardware.inventory.gpu_links == [[None, "NV12", "SYS"], ["NV12", None, "NV4"], ["SYS", "NV4", None]]
    distances = {port.name: port.distances for port in hardware.inventory.ports}
    assert distances == {"mlx5_4": ["PIX", "PXB", "SYS"], "mlx5_7": ["SYS", "SYS", "NODE"]}
    assert (len(hardware.inventory.gpus), hardware.inventory.ports_observed, hardware.notes) == (3, False, [])


def test_a_pair_has_the_worse_of_its_two_cells():
    links = one(changed(TOPO_MATRIX, "GPU1\tNV12", "GPU1\tNV11")).inventory.gpu_links
    assert (links[0][1], links[1][0]) == ("NV11", "NV11")


def test_a_matrix_without_its_legend_says_so():
    hardware = one(TOPO_MATRIX.partition("NIC Legend")[0])
    assert [port.name for port in hardware.inventory.ports] == ["NIC0", "NIC1"]
    assert "legend is missing" in hardware.notes[0]


def test_smi_xml():
    inventory = one(XML).inventory
    assert (len(inventory.gpus), inventory.driver, inventory.cuda, inventory.lost_gpus) == (3, "570.1", "12.8", [])
    assert inventory.gpus[1] == Gpu(
        uuid="GPU-sample-1",
        name="NVIDIA H200",
        bus_id="0000:2a:00.0",
        serial="771",
        memory=2**30,
        mig=False,
        virtualization="passthrough",
        ecc=True,
        ecc_errors=0,
        remap_pending=False,
        remap_failed=False,
        sram_threshold_exceeded=False,
        channel_repair_pending=False,
        tpc_repair_pending=False,
        unrepairable_memory=False,
        pcie_max_generation=5,
        pcie_generation=4,
        pcie_max_width=16,
        pcie_width=8,
        fabric=NvlinkFabric(state="completed", problem=None, degraded=False, cluster="rack-9", clique=6),
    )


@pytest.mark.parametrize(
    ("old", "new", "fact", "value"),
    [
        ("<dram_uncorrectable>0", "<dram_uncorrectable>3", "ecc_errors", 3),
        ("_parity>0", "_parity>N/A", "ecc_errors", None),
        ("<current_ecc>Enabled", "<current_ecc>Disabled", "ecc", False),
        ("<current_mig>Disabled", "<current_mig>Enabled", "mig", True),
        ("row_pending>No", "row_pending>Yes", "remap_pending", True),
        ("row_failure>No", "row_failure>Yes", "remap_failed", True),
        ("exceeded>No", "exceeded>Yes", "sram_threshold_exceeded", True),
        ("<channel_repair_pending>No", "<channel_repair_pending>Yes", "channel_repair_pending", True),
        ("<tpc_repair_pending>No", "<tpc_repair_pending>Yes", "tpc_repair_pending", True),
        ("<unrepairable_memory>No", "<unrepairable_memory>Yes", "unrepairable_memory", True),
        ("1024 MiB", "Insufficient Permissions", "memory", None),
    ],
)
def test_each_element_of_the_xml_changes_one_fact_of_one_gpu(old, new, fact, value):
    first, *others = one(XML).inventory.gpus
    assert one(changed(XML, old, new)).inventory.gpus == [first.model_copy(update={fact: value}), *others]


def test_a_faulty_fabric_and_a_lost_gpu_in_the_xml():
    def fabric(old, new):
        found = one(changed(XML, old, new)).inventory.gpus[0].fabric
        return found.problem, found.degraded

    assert fabric("Success", "Timeout") == ("Timeout", False)
    assert fabric("Healthy", "Unhealthy") == ("unhealthy", False)
    assert fabric("Full", "Degraded") == (None, True)
    assert one(changed(XML, "30 C", "GPU is lost")).inventory.lost_gpus == ["GPU 0: GPU is lost"]


def test_ibstat():
    inventory = one(IBSTAT).inventory
    up, down = inventory.ports
    assert up == Port(
        name="mlx5_4:1",
        physical="mlx5_4/1",
        model="MT4129",
        guid="0x00000000000000a1",
        state="ACTIVE",
        rate=50e9,
        link_layer="InfiniBand",
    )
    assert (down.name, down.state, down.rate, down.link_layer) == ("mlx5_7:1", "DOWN", 12.5e9, "Ethernet")
    assert (inventory.ports_observed, inventory.gpus_observed) == (True, False)


def test_ibstat_counts_only_real_ports_and_says_when_it_stopped_early():
    others = ibstat_entry("mlx5_5", 0xA0, model="MT4126") + ibstat_entry("rxe0", 0xC0, model="")
    hardware = one(IBSTAT + others + ibstat_entry("smi0", 0xD0))
    assert (hardware.inventory, len(hardware.notes)) == (one(IBSTAT).inventory, 3)
    stopped = one(IBSTAT + "ibpanic: [1] main: stat of IB device 'mlx5_8' failed\n")
    assert (len(stopped.inventory.ports), stopped.inventory.ports_observed) == (2, False)


@pytest.mark.parametrize(
    ("text", "old", "new", "line", "reason"),
    [
        (TOPO_MATRIX, "NV4", "NVX", 3, "`NVX` is not what"),
        (TOPO_MATRIX, "NV12", "OK", 1, "topo -p2p"),
        (TOPO_MATRIX, "GPU2\tSYS", "GPU1\tSYS", 4, "is repeated"),
        (TOPO_MATRIX, "NIC1\tSYS\tSYS\tNODE\tSYS\t X\n", "", 1, "has no row NIC1"),
        (TOPO_MATRIX, "mlx5_7", "mlx5_4", 1, "names a device twice"),
        (XML, "<attached_gpus>3", "<attached_gpus>4", 2, "4 GPUs are attached, and shows 3"),
        (XML, "NVIDIA H200", "&name;", 7, "undefined entity"),
        (XML, "</nvidia_smi_log>", "", XML.count("\n") - 1, "is cut off"),
        (IBSTAT, "\t\tRate: 100\n", "", 10, "mlx5_7 is cut off or damaged"),
        (IBSTAT, "CA 'mlx5_7'\n", "", 10, "name of this ibstat device is missing"),
        (IBSTAT, "Rate: 400", "State: Down", 7, "a second `State`"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_damaged_dump_is_refused_with_its_line(text, old, new, line, reason):
    with pytest.raises(Unreadable, match=reason) as refusal:
        read(changed(text, old, new))
    assert refusal.value.line == line


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("SwitchName=leaf1 Nodes=n[1-4]\n", "Slurm's topology.conf"),
        ('{"mlx5_4/ports/1/state": "4: ACTIVE"}\n', "a copy of /sys/class/infiniband"),
    ],
)
def test_a_file_imported_by_mistake_is_refused_by_name(text, what):
    with pytest.raises(Unreadable, match=what):
        read(text)


def test_three_dumps_merge_into_one_node_in_any_order():
    xml, matrix, ibstat = parts = read(XML + TOPO_MATRIX + IBSTAT)
    node = merge(parts)
    assert all(merge(order) == node for order in permutations(parts))
    assert (node.gpus, node.gpu_links) == (xml.inventory.gpus, matrix.inventory.gpu_links)
    assert [(port.state, port.distances[2]) for port in node.ports] == [("ACTIVE", "SYS"), ("DOWN", "NODE")]
    assert (node.ports_observed, merge([ibstat]).gpus_observed) == (True, False)
    assert not merge([matrix, one(ibstat_entry("mlx5_4", 0xA0))]).ports_observed


@pytest.mark.parametrize(
    ("texts", "reason"),
    [
        ([smi_xml(2), TOPO_MATRIX], "shows 3 GPUs and `nvidia-smi -q -x` shows 2"),
        ([XML, XML.replace("sample", "other")], "show different GPUs"),
        ([smi_xml(2), HOST_COPIES_ONLY], "shows H200 and nvbandwidth shows H100"),
        ([TOPO_MATRIX, ibstat_entry("mlx5_0", 0xA0)], "no NIC is in both"),
    ],
    ids=range(4),
)
def test_dumps_of_different_machines_are_refused(tmp_path, capsys, texts, reason):
    desk = Desk(tmp_path)
    assert desk.run(*map(desk.file, texts)) == 2
    assert reason in capsys.readouterr().err


COLLECTIVE = "collectives: {c: {op: %s, size: %d B, floor: {busbw: LIMIT GB/s}}}"
BOTH_WAYS = "bandwidth: {b: {between: peers, direction: both, floor: LIMIT GB/s}}"
JOB = "step_time: {job: {command: train, format: %s, warmup: 0, min_samples: 2, budget: {mean: LIMIT}}}"


@pytest.mark.parametrize(
    ("text", "name", "thresholds", "met", "missed"),
    [
        (NCCL, "nccl-tests", COLLECTIVE % ("all_to_all", 4_000_000), "19.9", "20.1"),
        (json.dumps(nccl_json()), "nccl-tests", COLLECTIVE % ("all_reduce", 1_000_000), "14.9", "15.1"),
        (NVBANDWIDTH, "nvbandwidth", BOTH_WAYS, "379", "381"),
        (json.dumps(nvbandwidth_json()), "nvbandwidth", BOTH_WAYS, "379", "381"),
        (MEGATRON, "megatron", "confidence: none\n" + JOB % "megatron", "103 ms", "102 ms"),
        (NEMO, "nemo", "confidence: none\n" + JOB % "nemo", "47.2 s", "47.1 s"),
        (TOPO_MATRIX, "nvidia-smi-topo", "topology: {gpus: {count: LIMIT}}", "3", "4"),
        (XML, "nvidia-smi-xml", "topology: {gpus: {count: LIMIT}}", "3", "4"),
        (IBSTAT, "ibstat", "topology: {nics: {count: 1, rate: LIMIT Gb/s}}", "400", "800"),
    ],
    ids=range(9),
)
def test_a_sample_is_imported_and_judged(tmp_path, text, name, thresholds, met, missed):
    desk = Desk(tmp_path)
    desk.take(desk.file(text))
    assert read_records(desk.out, "source")[0]["formats"] == [name]
    assert [desk.judge(thresholds.replace("LIMIT", limit)).verdict for limit in (met, missed)] == ["accept", "reject"]


def test_perftest_is_judged_once_both_directions_are_imported(tmp_path):
    desk = Desk(tmp_path)
    there, back = desk.file(PERFTEST, "a,b.log"), desk.file(PERFTEST, "b,a.log")
    thresholds = "bandwidth: {b: {between: nodes, size: 1 MiB, floor: 20 GB/s}}"
    assert desk.take(there, "--node={file}").judge(thresholds).verdict == "inconclusive"
    both = desk.take(there, back, "--node={file}").judge(thresholds)
    assert (both.verdict, both.results[-1].value) == ("accept", pytest.approx(20000 * 2**20))
