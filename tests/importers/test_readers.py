"""The benchmark readers on made-up output: layouts, failures, damage, and what launchers and editors do to a log."""

import gzip
import hashlib
import json
import os
import re
import tracemalloc

import pytest

from pytest_fabric.importers.formats.nccl_tests.run import CollectiveRun
from pytest_fabric.importers.model import Hardware, LoggedDevice, Unreadable
from pytest_fabric.importers.reading import read_file, read_lines
from tests.importers.outputs import (
    BOTH_WAYS,
    HOST_COPIES_ONLY,
    MEGATRON,
    NCCL,
    NVBANDWIDTH,
    PERFTEST,
    figures,
    nccl_json,
    nvbandwidth_json,
    read,
    smi_xml,
)

TOPO = "\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV18\t0-7\nGPU1\tNV18\t X \t0-7\n\nLegend:\n"
EVERYTHING = TOPO + NCCL + MEGATRON + PERFTEST + NVBANDWIDTH + json.dumps(nccl_json(), indent=2) + "\n"
INFO = "7a:11:11 [0] NCCL INFO Connected 2 rings\n"


def prefixed(prefix, text):
    return [prefix + line for line in text.splitlines(keepends=True)]


def changed(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def one(text):
    (content,) = read(text)
    return content


def test_several_tools_in_one_file():
    kinds = [type(each).__name__ for each in read(EVERYTHING)]
    assert kinds == ["TopoMatrix", "CollectiveRun", "StepLog", "PerftestRun", "CopyRun", "CollectiveRun"]


@pytest.mark.parametrize(
    "prefix",
    [
        "[1,0]<stdout>:",
        "[1,0]<stdout>: ",
        "[prterun-n1-41@1,0]<stdout>: ",
        " 0: ",
        "gpu-01.site: ",
        "10.0.0.7: ",
        "gpu-01: [1,0]<stdout>:",
        "\x1b[36m(Worker pid=41, ip=10.0.0.7)\x1b[0m ",
        "[pod/launcher/main] 2026-01-02T03:04:05.123456789Z ",
        "2026-01-02T03:04:05.1+01:00 stdout F ",
        "[2026-01-02 03:04:05] ",
        "Jan  2 03:04:05 ",
        "Fri Jan  2 03:04:05 2026[1,0]<stdout>:",
        "[default0]:",
        "[0] ",
        "[0]<stdout>:",
    ],
)
def test_a_launchers_prefix_changes_nothing(prefix):
    contents = read_lines(prefixed(prefix, EVERYTHING))
    assert figures(contents) == figures(read(EVERYTHING))
    assert contents[0].inventory == read(TOPO)[0].inventory
    assert not any(getattr(each, "problem", None) for each in contents)


def test_hosts_that_write_at_once_are_kept_apart():
    fast = TOPO + changed(NVBANDWIDTH, "n1\n", "\n")
    slow = changed(changed(fast, "55.25", "25.25"), "110.00", "80.00")
    contents = read_lines(
        line for two in zip(prefixed("a: ", fast), prefixed("b: ", slow), strict=True) for line in two
    )
    assert [each.host for each in contents[:2]] == ["a", "b"]
    assert [(run.devices[0].host, run.matrices[0].cells[0][0]) for run in contents[2:]] == [("a", 55.25), ("b", 25.25)]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("  ", " \N{NO-BREAK SPACE}").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: b"\xff\x00 caf\xe9\n" + text.encode(),
    ],
)
def test_however_it_was_saved(tmp_path, encode):
    (path := tmp_path / "log").write_bytes(data := encode(EVERYTHING))
    file = read_file(path)
    assert figures(file.contents) == figures(read(EVERYTHING))
    assert (file.sha256, file.size) == (hashlib.sha256(data).hexdigest(), len(data))


def test_files_that_cannot_be_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(gzip.compress(NCCL.encode())[:-20])
    for name, reason in {"pipe": "not a plain", "gone": "No such", "empty": "expected the", "cut": "ended"}.items():
        with pytest.raises(Unreadable, match=reason):
            read_file(tmp_path / name)


def test_a_long_log_is_not_held_in_memory(tmp_path):
    noise = f"{INFO[:-1]} {'x' * 2000}\n" * 3000
    (path := tmp_path / "log").write_text(changed(NCCL, "# Out", noise + "# Out"))
    tracemalloc.start()
    try:
        contents = read_file(path).contents
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert figures(contents) == figures(read(NCCL))
    assert peak < len(noise) / 5


def test_xml_among_other_lines():
    xml = smi_xml()
    run, node = read_lines(prefixed("n1: ", NCCL + xml))
    assert isinstance(run, CollectiveRun)
    assert isinstance(node, Hardware)
    assert (node.host, node.line, node.inventory.gpus[0].name) == ("n1", 14, "NVIDIA H200")


def test_what_a_run_of_nccl_tests_says_of_itself():
    run = one(changed(NCCL, "# Using", "7a:11:11 [0] NCCL INFO NCCL_ALGO set by environment to Ring\n# Using"))
    assert (run.op, run.iterations, run.nccl, run.variables) == ("all_to_all", 20, "2.29.2", {"NCCL_ALGO": "Ring"})
    assert run.ranks[1] == LoggedDevice("n2", 3, "NVIDIA H100", "0000:43:00")
    assert (run.rows[0].out_of_place.wrong, run.rows[0].in_place.wrong) == (0, None)
    assert one(NCCL.replace("alltoall", "hypercube")).op == "hypercube"


@pytest.mark.parametrize(
    "message", [INFO, "NCCL version 2.29.2+cuda13.0\n", "\n[2026-01-02 03:04:05] 7a:11:11 [0] ib.cc:9 NCCL WARN 1 2\n"]
)
def test_nccl_may_break_into_a_row_between_any_two_cells(message):
    row = NCCL.splitlines()[8]
    for cell in re.finditer(r"\S+", row):
        broken = row[: cell.end()] + message + INFO + row[cell.end() :]
        assert figures(read(changed(NCCL, row, broken))) == figures(read(NCCL)), broken


def test_a_message_from_another_host_is_not_read_as_wrong_elements():
    text = changed(NCCL, " n2 ", " 9b ")
    assert figures(read(changed(text, "5.00      0", "5.00      0" + INFO.replace("7a", "9b")))) == figures(read(text))


def test_mpirun_tags_each_part_of_a_row():
    tag = "[1,0]<stdout>:"
    assert figures(read_lines(prefixed(tag, NCCL.replace("-1 ", f"-1{tag} ")))) == figures(read(NCCL))


def test_per_iteration_and_timestamp_columns():
    text = NCCL.replace("#wrong", "#wrong i_min i_max i_p99 i_cv%").replace("%\n", "% timestamp\n")
    text = text.replace("      0 ", "      0 1.0 2.0 3.0 4.0 ").replace("N/A\n", "N/A 1 2 3 4  2026-01-02 03:04:05\n")
    assert figures(read(text)) == figures(read(NCCL))


def test_each_data_type_keeps_its_row():
    row = NCCL.splitlines(keepends=True)[7]
    run = one(changed(NCCL, row, row + row.replace("float", "bfloat16")))
    assert [row.variant for row in run.rows if row.size == 1000000] == ["float none -1", "bfloat16 none -1"]


def test_the_first_release_printed_milliseconds():
    run = one(
        "# Using devices\n#   Rank  0 on  n1 device  0 [0x06] Tesla P100\n"
        "#  bytes  N  type  op  time  algbw  busbw  res  time  algbw  busbw  res\n"
        "  1000000  250000  float  sum  0.100  10.00  10.00  1e-07  0.100  10.00  10.00  1e-07\n"
        " Out of bounds values : 0 OK\n"
    )
    assert (run.rows[0].out_of_place.seconds, run.problem) == (pytest.approx(1e-4), None)


def test_an_algbw_without_the_ranks_own_share_is_put_on_the_usual_footing():
    text = re.sub(r"(\d+\.00) +(\d+\.00)(?= +(?:0|N/A))", r"\2 \2", NCCL)
    assert one(text.replace("alltoall", "all_gather")).rows[0].out_of_place.algbw == pytest.approx(10e9)
    with pytest.raises(Unreadable, match="algbw"):
        read(text)


def test_wrong_data_in_nccl_tests():
    assert one(changed(NCCL, "5.00      0", "5.00 1.2e+06")).rows[0].out_of_place.wrong == 1200000
    old = NCCL.replace("#wrong", "error").replace("      0 ", "  2e-07 ")
    assert (one(old).rows[0].out_of_place.wrong, one(old).wrong_data) == (None, None)
    assert one(changed(old, "0 OK", "3 FAILED")).wrong_data == "Out of bounds values : 3 FAILED"
    assert one(changed(old, "2e-07", "nan")).wrong_data == "the error at 1000000 bytes is nan"
    assert "2 FAILED" in one(nccl_json(out_of_bounds={"count": 2})).wrong_data


def test_a_run_that_stops_keeps_its_whole_rows():
    start = NCCL[: NCCL.index("40.00")]
    failure = "n2: Test NCCL failure common.cu:9 'remote process exited'\n"
    stopped, whole = read(start + failure + NCCL)
    assert (len(stopped.rows), len(whole.rows), whole.problem) == (2, 3, None)
    assert "remote process exited" in stopped.problem
    (run,) = read_lines([*prefixed(" 0: ", start + "\n"), f" 1: {failure}"])
    assert re.match("the run is cut off after the row for 2000000 bytes.*remote process exited", run.problem)


def test_a_count_of_wrong_elements_may_be_cut_short():
    assert one(NCCL[: NCCL.index("N/A")] + "1").rows == []


def test_nccl_tests_json():
    run = one(json.dumps(nccl_json()))
    assert [(rank.host, rank.index) for rank in run.ranks] == [("n0", 0), ("n0", 1), ("n1", 0), ("n1", 1)]
    assert (run.op, run.average_busbw, run.variables) == ("all_reduce", 15e9, {"NCCL_ALGO": "Ring"})
    assert "hunter2" not in repr(run)
    assert "cut off" in one(nccl_json(out_of_bounds=None)).problem


def test_other_programs_json_is_passed_over():
    assert figures(read('{\n  "version": 2,\n  "lr": 0.1\n}\n{\nsettings: {\n' + MEGATRON)) == figures(read(MEGATRON))


def test_both_ways_in_nvbandwidth():
    text, document = one(NVBANDWIDTH), one(nvbandwidth_json())
    assert [(each.part, each.cells[0][1]) for each in document.matrices] == [
        ("one_way", 390),
        ("one_way", 380),
        ("total", 770),
    ]
    assert figures([document]) == figures([text])[1:]
    assert text.devices[1] == LoggedDevice("n1", 1, "NVIDIA H100", "00000000:43:00")


@pytest.mark.parametrize(
    ("ending", "why"),
    [
        (f"Waiving {BOTH_WAYS}.\n", "waived"),
        (f"Running {BOTH_WAYS}.\nERROR: no peer access\n", "failed: ERROR: no peer access"),
        (f"Running {BOTH_WAYS}.\n[CUDA_ERROR_UNKNOWN] lost\n", "failed: [CUDA_ERROR_UNKNOWN] lost"),
        (NVBANDWIDTH[NVBANDWIDTH.index("Running device") : NVBANDWIDTH.index("Read2")], "cut off"),
    ],
)
def test_a_copy_test_without_figures(ending, why):
    run = one(HOST_COPIES_ONLY + ending)
    assert (len(run.matrices), run.without_figures) == (1, {BOTH_WAYS: why})


def test_wrong_data_in_nvbandwidth():
    assert "Invalid value" in one(NVBANDWIDTH + " Invalid value when checking the pattern at 0x7f\n").wrong_data
    assert "errorFlag" in one(nvbandwidth_json(error="ASSERT in expression errorFlag == 0")).wrong_data


def test_perftest():
    run = one(PERFTEST)
    assert (run.rows[1].rate, run.is_bidirectional, run.is_loopback) == (20000 * 2**20, False, False)
    assert one(PERFTEST.replace("Write BW", "Write Bidirectional BW")).is_bidirectional
    assert one(PERFTEST.replace("0x02", "0x01")).is_loopback
    assert not one(re.sub("0x0[12] ", "0000 ", PERFTEST)).is_loopback
    server = " local address: LID 0x02 QPN 0x1\n remote address: LID 0x01 QPN 0x2\n"
    assert not one(changed(PERFTEST, " #bytes", server + " #bytes")).is_loopback
    assert "Couldn't connect" in one(" RDMA_Write BW Test\nCouldn't connect to n2:18515\n").problem
    assert (run.is_cut_off, one(PERFTEST.rstrip("-\n")).is_cut_off) == (False, True)


def test_what_follows_a_finished_table_of_perftest(tmp_path):
    latency = " #bytes #iterations t_avg[usec] tps average\n 2 1000 1.50 333333.33\n-----\n"
    (path := tmp_path / "log").write_text(f"{PERFTEST} Failed to exchange data\n{latency}")
    file = read_file(path)
    assert [(run.test, run.problem) for run in file.contents] == [("RDMA_Write BW Test", None), (None, None)]
    assert file.contents[1].rows[0].mean_seconds == 1.5e-6
    assert file.notes == ["line 8: after a finished table of perftest: Failed to exchange data"]
    assert one(PERFTEST + PERFTEST.splitlines(keepends=True)[-2]).is_cut_off


@pytest.mark.parametrize(("old", "new"), [("1.0E+01", "NAN"), ("iterations:   0", "iterations:   1")])
def test_a_loss_that_is_not_a_number(old, new):
    assert one(changed(MEGATRON, old, new)).wrong_data.startswith("at step 1")


def test_a_job_that_fails_after_its_steps():
    traceback = "Traceback (most recent call last):\n"
    assert one(MEGATRON + traceback).problem.endswith("after step 3: Traceback (most recent call last)")
    assert read_lines([*prefixed("7: ", MEGATRON), "3: {\n", f"3: [rank3]: {traceback}"])[0].problem
    assert read_lines([*prefixed("7: ", MEGATRON), "3: {\n", f"3: {traceback}"])[0].problem
    assert "return code = 1" in one(MEGATRON + "['--key=hunter2'] exits with return code = 1\n").problem
    assert one(changed(MEGATRON, "|\n", f"|\n{traceback}")).problem is None


def test_a_restart_is_another_log_and_an_echo_is_not():
    assert [len(log.steps) for log in read(MEGATRON * 2)] == [3, 3]
    assert len(one("".join(line * 2 for line in MEGATRON.splitlines(keepends=True))).steps) == 3


@pytest.mark.parametrize(
    ("text", "old", "new", "line", "reason"),
    [
        (NCCL, "20.00   10.00", "40.00   20.00", 9, "size and time give 20.00"),
        (NCCL, "20.00   10.00", "20.00   19.00", 9, "busbw is 19.00"),
        (NCCL, "20.00   10.00", "20,00   10,00", 9, "damaged row"),
        (NCCL, "20.00   10.00", "20.00", 9, "damaged row"),
        (NCCL, "     2000000", "x    2000000", 9, "damaged row"),
        (NCCL, "32.00   16.00    N/A", "32.0", 10, "damaged row"),
        (NCCL, "100.00   10.00", "0.00   10.00", 8, "no time"),
        (NCCL, "#       size", "#", 8, "before its table's heading"),
        (NCCL, "  time", " cputime", 7, "-C 1"),
        (NCCL, "algbw   busbw", "busbw   algbw", 7, "expected the columns"),
        (NCCL, "redop", "colour", 7, "not `colour`"),
        (NCCL, "1 Group  0", "1 Group  1", 7, "NCCL_TESTS_SPLIT"),
        (NCCL, "Rank  1", "Rank  7", 7, "rank 7 where rank 1"),
        (NCCL, "device  3", "dev", 6, "list of ranks"),
        (NVBANDWIDTH, "55.25", "95.25", 13, "add up to 150.00"),
        (NVBANDWIDTH, "55.25", "55,25", 11, "not a number"),
        (NVBANDWIDTH, "55.25", "", 11, "with 2 cells"),
        (NVBANDWIDTH, " 1    391.00       N/A\n", "", 20, "lacks row 1"),
        (NVBANDWIDTH, "Device 1", "", 9, "2 columns, but 1 GPUs"),
        (NVBANDWIDTH, "Running device", "", 16, "no `Running"),
        (NVBANDWIDTH, "(GB/s)", "", 13, "is missing"),
        (PERFTEST, "10000.00", "30000.00", 5, "does not agree with the size and MsgRate"),
        (PERFTEST, "10000.00", "", 5, "damaged row"),
        (PERFTEST, "average[MiB", "average[kB", 4, "expected a column"),
        (MEGATRON, "102.5", "102,5", 2, "damaged step"),
        (MEGATRON, "102.5", "nan", 2, "damaged step"),
        (json.dumps(nccl_json()), '"time"', '"cpu_time"', 1, "-C 1"),
        (json.dumps(nccl_json()), '"alg_bw": 10', '"alg_bw": 11', 1, "algbw is 11"),
        (json.dumps(nccl_json()), '"group": 0', '"group": 1', 1, "NCCL_TESTS_SPLIT"),
        (json.dumps(nccl_json(), indent=1), '"HF_TOKEN', "HF_TOKEN", 8, "JSON is damaged"),
        (json.dumps(nvbandwidth_json()), '["N/A", "390"], ', "", 1, "has 5 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_damage_is_refused_with_its_line(text, old, new, line, reason):
    with pytest.raises(Unreadable, match=reason) as refusal:
        read(changed(text, old, new))
    assert refusal.value.line == line
    assert "hunter2" not in str(refusal.value)
