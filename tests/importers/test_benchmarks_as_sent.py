"""Benchmarks' output as it is really sent: unnamed, trimmed, tagged, or from a run that was set up wrongly."""

import re

import pytest

from tests.importers.logs import nccl_log
from tests.importers.outputs import NCCL, NVBANDWIDTH, PERFTEST, figures, read
from tests.importers.test_import import SCAN, Desk, causes, collective
from tests.importers.test_readers import changed
from tests.support.running import read_records

FLOOR = "floor: {busbw: 1 GB/s}"
ALL_REDUCE = collective(FLOOR, size="1 GiB")


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def unnamed(op, *, is_checked=True):
    log = nccl_log("ab", op, ranks=2, is_named=False)
    if not is_checked:
        return re.sub(r"(?m)(\.\d\d) 0( |$)", r"\1 N/A\2", log)
    return re.sub(r"(?m)(\.\d\d) 0$", r"\1 N/A", log) if op in ("all_to_all", "sendrecv") else log


def operations(desk):
    return list(dict.fromkeys(each["measurement"]["op"] for each in read_records(desk.out, "measurement")))


def nodes(desk):
    return read_records(desk.out, "run")[0]["nodes"]


@pytest.mark.parametrize("options", [[], ["--op=broadcast"]])
def test_the_columns_tell_every_collective_from_the_others(desk, options):
    ops = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "sendrecv"]
    assert operations(desk.take(desk.file("".join(map(unnamed, ops))), *options)) == ops


def test_without_validation_the_command_line_or_the_files_name_tells(desk, capsys):
    log = unnamed("all_gather", is_checked=False)
    assert desk.run(desk.file(log)) == 2
    assert "Add --op=all_gather or --op=all_to_all" in capsys.readouterr().err
    assert operations(desk.take(desk.file(log), "--op=alltoall")) == ["all_to_all"]
    assert operations(desk.take(desk.file(log, "AllToAll_2n.txt"))) == ["all_to_all"]
    command = "+ srun -N2 \\\n    /opt/build/all_gather_perf -c 0\n"
    assert operations(desk.take(desk.file(command + log, "alltoall.log"))) == ["all_gather"]
    both = desk.file(log, "allgather.log"), desk.file(log + "\n", "alltoall.log")
    assert operations(desk.take(*both, "--op=all_gather")) == ["all_gather", "all_to_all"]


@pytest.mark.parametrize(
    ("text", "name", "op", "message"),
    [
        (unnamed("all_gather"), "x.log", "all_to_all", "not those of all_to_all on 4 ranks. They fit all_gather"),
        (unnamed("all_to_all"), "allgather.log", "all_gather", "They fit all_to_all"),
        (unnamed("all_gather", is_checked=False), "allgather.log", "all_to_all", "it is all_gather, by its file's"),
    ],
    ids=range(3),
)
def test_an_op_that_no_log_has_is_refused(desk, capsys, text, name, op, message):
    assert desk.run(desk.file(text, name), f"--op={op}") == 2
    assert message in capsys.readouterr().err


def test_a_gather_is_not_taken_for_an_all_gather(desk):
    log = unnamed("all_gather").replace("none -1", "none 0")
    assert desk.run(desk.file(log)) == 2
    assert desk.take(desk.file(log, "gather.log")).one(collective(FLOOR, "all_gather", "1 GiB")).outcome == "error"


WHOLE = unnamed("all_reduce")
TABLE = WHOLE[WHOLE.index("#  size") :]
ROW = TABLE.splitlines(keepends=True)[2]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (TABLE, ["--node=a,b", "--ranks-per-node=2"], (["a", "b"], 2)),
        (TABLE, ["--node=a,b"], (["a", "b"], 2)),
        (ROW, ["--node=a,b,c,d"], (["a", "b", "c", "d"], 1)),
        (f"mpirun --host a,b -np 2 all_reduce_perf -g2\n{TABLE}", [], (["a", "b"], 2)),
        (f"me@a:~$ NCCL_ALGO=Ring ./all_reduce_perf --ngpus=4\n{TABLE}", [], (["a"], 4)),
        (TABLE, [], "the `Rank` lines above the table are missing"),
        (f"mpirun -H a:4,b:4 -np 4 all_reduce_perf\n{TABLE}", [], "the `Rank` lines above the table are missing"),
        (TABLE, ["--node=a,b,c"], "add --ranks-per-node=N"),
        (TABLE, ["--node=a,b", "--ranks-per-node=8"], "not those of any collective on 16 ranks"),
        (TABLE, ["--node=a,b", "--ranks-per-node=0"], "must be from 1"),
        (WHOLE + ROW, ["--node=a,b"], "outside any table"),
    ],
    ids=range(11),
)
def test_a_table_without_its_ranks(desk, capsys, text, options, expected):
    if isinstance(expected, str):
        assert desk.run(desk.file(text), *options) == 2
        assert expected in capsys.readouterr().err
    else:
        result = desk.take(desk.file(text), *options).one(ALL_REDUCE)
        assert (nodes(desk), read_records(desk.out, "measurement")[0]["ranks"]) == expected
        assert (result.outcome, result.value) == ("pass", pytest.approx(60e9))
        assert "the log has no `Rank` lines" in result.message


@pytest.mark.parametrize(
    "text",
    [
        re.sub(r"(?m)^#", "", NCCL),
        NCCL.replace("#", ""),
        NCCL.replace("#", "\\#"),
        NCCL.replace("#  Rank  1", "Rank 1").replace("#       size", "size"),
        re.sub(r"(?m)^|(?<=-1)|(?<=  0)(?=   1)|(?<=N/A)$", "[12] ", NCCL),
    ],
    ids=range(5),
)
def test_lost_hashes_and_tags_inside_rows_change_nothing(text):
    assert figures(read(text)) == figures(read(NCCL))
    assert read(text)[0].problem is None


def test_the_sum_of_floats_is_judged_and_another_reduction_is_named(desk):
    slow = nccl_log("ab", "all_reduce", {2**30: 4}, ranks=2).splitlines(keepends=True)[-4]
    others = slow.replace("sum", "prod") + slow.replace("float", "int8")
    assert desk.take(desk.file(changed(WHOLE, ROW, others + ROW))).one(ALL_REDUCE).value == pytest.approx(60e9)
    assert "the run used `float prod`" in desk.take(desk.file(WHOLE.replace("sum", "prod"))).one(ALL_REDUCE).message
    wrong = changed(WHOLE, ROW, ROW + others.replace(" 0\n", " 7\n"))
    assert desk.take(desk.file(wrong)).judge(ALL_REDUCE).verdict == "reject"


def test_processes_that_ran_alone(desk, capsys):
    first, second = (nccl_log(host, "all_reduce", is_named=False) for host in "ab")
    by_line = [line for both in zip(first.splitlines(True), second.splitlines(True), strict=True) for line in both]
    at = first.index("#   ")
    for mixed in ("".join(by_line), first[:at] + second[:at] + first[at:] + second[at:]):
        assert desk.run(desk.file(mixed)) == 2
        assert re.search("each process ran alone.*MPI=1", capsys.readouterr().err)
    for text in (first, first + second):
        result = desk.take(desk.file(text)).one(ALL_REDUCE)
        assert re.search(r"has one rank.*MPI=1.*\nTry: ask for a run whose ranks met", result.message)


def with_paths(via, op="all_reduce", *, ranks=range(4)):
    """Ranks 0 and 2 use the network. As under srun, every rank has its own prefix."""
    log = "".join(f"0: {line}" for line in nccl_log("ab", op, ranks=2).splitlines(keepends=True))
    lines = [
        f"{rank}: {'ab'[rank // 2]}:1:9 [{rank % 2}] NCCL INFO Channel 00/0 : {rank}[{rank % 2}] -> "
        + (f"{rank - 1}[0] via P2P/CUMEM\n" if rank % 2 else f"{2 - rank}[0] [send] via NET/{via}\n")
        for rank in ranks
    ]
    return changed(log, "0: # Using", "".join(lines) + "0: # Using")


@pytest.mark.parametrize(
    ("text", "verdict", "words"),
    [
        (with_paths("IB/0/GDRDMA"), "accept", "NCCL used IB"),
        (with_paths("IBext_v8/3(1)/GDRDMA"), "accept", "NCCL used IBext_v8"),
        (with_paths("IB/0"), "reject", "without GPUDirect"),
        (with_paths("Socket/0", ranks=[2]), "reject", "GPU 0 used Socket"),
        (with_paths("IB/0/GDRDMA", ranks=[0, 1, 2]), "inconclusive", "only 1 of 2 ranks"),
        (with_paths("IB/0/GDRDMA") + with_paths("", ranks=[]), "inconclusive", "only 2 of 4 ranks"),
        (with_paths("Socket/0", "all_gather") + with_paths("IB/0/GDRDMA"), "accept", "NCCL used IB"),
        (with_paths("IB/0/GDRDMA", "all_gather") + with_paths("", ranks=[]), "inconclusive", "NCCL_DEBUG=INFO"),
    ],
    ids=range(8),
)
def test_the_path_comes_from_each_runs_own_debug_lines(desk, text, verdict, words):
    judgement = desk.take(desk.file(text)).judge(collective(f"{FLOOR}, transport: IB, gpudirect: true", size="1 GiB"))
    assert (judgement.verdict, words in judgement.results[-1].message) == (verdict, True), judgement.results[-1].message


def test_a_fall_back_to_tcp_is_mentioned_without_a_limit_on_the_path(desk):
    assert "TCP sockets" in desk.take(desk.file(with_paths("Socket/0"))).one(ALL_REDUCE).message


def test_a_debug_line_inside_a_row_and_a_process_with_several_gpus(desk):
    message = "{}:1:9 [{}] NCCL INFO Channel 00/0 : {}[0] -> {}[0] [send] via NET/{}/0\n"
    lines = [message.format(*each) for each in [("a", 0, 0, 2, "IB"), ("a", 1, 1, 3, "Socket"), ("b", 0, 2, 0, "IB")]]
    log = changed(WHOLE, "sum -1", "sum -1" + lines[1]) + lines[0] + lines[2]
    results = desk.take(desk.file(log)).judge(collective(f"{FLOOR}, transport: IB", size="1 GiB")).results
    assert [(each.outcome, each.wrong_paths) for each in results[1:]] == [
        ("fail", ["GPU 1 used Socket"]),
        ("inconclusive", []),
    ]


def test_the_paths_of_real_logs(desk, captures):
    desk.take(captures / "nccl-tests/mpirun-tag-output-nccl-info-p4d-2node.log")
    for transport, verdict in {"EFA": "accept", "IB": "reject"}.items():
        assert desk.judge(collective(f"{FLOOR}, transport: {transport}", size="1 GiB")).verdict == verdict


@pytest.mark.parametrize("other", ["N1", "n1.example.org", "N1.Example.Org."])
def test_two_spellings_of_a_host_are_one_node(desk, other):
    for logs in ([nccl_log([host], ranks=2) for host in (other, "n1")], [nccl_log(["n1", other])]):
        assert nodes(desk.take(*map(desk.file, logs))) == ["n1"]
        assert desk.judge(f"nodes: 2\n{SCAN}").verdict == "reject"


def test_hosts_in_different_domains_stay_apart(desk, capsys):
    for hosts in (["n1.east", "n1.west"], ["10.0.0.1", "10.0.0.2"], ["n1", "n10"]):
        assert nodes(desk.take(desk.file(nccl_log(hosts)))) == hosts
    assert desk.run(desk.file(nccl_log(["n1.east", "n1.west"])), desk.file(nccl_log(["n1"], ranks=2))) == 2
    assert "n1 could be n1.east or n1.west" in capsys.readouterr().err


def test_nvbandwidth_without_its_list_of_devices(desk):
    desk.take(desk.file(re.sub(r"n1\n|Device .*\n", "", NVBANDWIDTH)), "--node=n1")
    thresholds = "topology: {gpus: {count: 2}}\nbandwidth: {b: {between: peers, direction: both, floor: 380 GB/s}}"
    assert desk.judge(thresholds).verdict == "accept"
    wrong = "nvbandwidth Version: v0.10.0\nRunning host_to_device_memcpy_ce.\nInvalid value when checking the pattern\n"
    assert desk.take(desk.file(wrong)).judge(thresholds).verdict == "reject"


RAIL = "bandwidth: {b: {between: nodes, size: 1 MiB, floor: 20 GB/s}}"
BARE = PERFTEST[PERFTEST.index(" #bytes") :]
ENDLESS = changed(PERFTEST, "524288     5000             10001.00            10000", "1048576 5000 0.00 20000").rstrip(
    "-\n"
)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (BARE, "inconclusive"),
        (f"$ ib_write_bw -d mlx5_4 peer | tail -4\n{BARE}", "accept"),
        (f"$ ib_write_bw -Fb -d mlx5_4 peer | tail -4\n{BARE}", "inconclusive"),
        (f"$ ib_write_bw --bidirectional peer\n{BARE}", "inconclusive"),
        (f"$ ib_write_bw -dib0 peer\n{BARE}".replace("#", ""), "accept"),
        (re.sub(r" 1048576.*\n", "", PERFTEST) + BARE, "inconclusive"),
        ("$ ib_write_bw peer\n" + re.sub(r" 1048576.*\n", "", PERFTEST) + BARE, "inconclusive"),
        (f"{ENDLESS}\n^C\n", "accept"),
        (ENDLESS[:-5], "accept"),
        (f"{ENDLESS}\n 1048576 0 0.00 0.00 0.000000\n", "inconclusive"),
        (f"{ENDLESS}\n Completion with error at client\n", "inconclusive"),
        (
            changed(PERFTEST, " 524288", " 262144 5000 5001.00 5000.00 0.020000\n 524288").partition(" 1048576")[0]
            + PERFTEST,
            "inconclusive",
        ),
    ],
    ids=range(12),
)
def test_a_table_of_perftest_counts_only_if_it_is_shown_to_be_one_way_and_unbroken(desk, text, verdict):
    assert (
        desk.take(desk.file(text, "a,b.txt"), desk.file(text, "b,a.txt"), "--node={file}").judge(RAIL).verdict
        == verdict
    )


def test_the_command_line_of_perftest_names_its_ends(desk):
    def sent(client, arguments):
        return desk.file(f"me@{client}:~$ ib_write_bw {arguments}\n{PERFTEST}")

    assert desk.take(sent("a", "-s 1048576 b"), sent("b", "a --ib-dev mlx5_4")).judge(RAIL).verdict == "accept"
    assert desk.take(sent("a", "b"), sent("b", "--reversed a")).judge(RAIL).verdict == "inconclusive"
    for own in ("localhost", "127.0.0.1", "A.example.org", "$(hostname)"):
        judgement = desk.take(sent("a", own)).judge(RAIL.replace("20 GB", "90 GB"))
        assert (nodes(desk), judgement.verdict, causes(judgement)) == (["a"], "inconclusive", []), own
    assert nodes(desk.take(sent("a", "10.0.0.2"))) == ["client", "server"]
    assert "assumed to be two machines" in read_records(desk.out, "source")[0]["notes"][0]
