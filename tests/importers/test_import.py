"""`pytest-fabric import`, and what the judge makes of its evidence."""

import hashlib
import json
import random
import re
from itertools import combinations, count

import pytest

from pytest_fabric.cli import main
from pytest_fabric.errors import InputError
from pytest_fabric.run.stored import judge_folder
from tests.importers.logs import nccl_log
from tests.importers.outputs import BOTH_WAYS, HOST_COPIES_ONLY
from tests.support.running import read_records

GIB = 2**30
SCAN = "collectives: {scan: {op: sendrecv, size: 1 GiB, scope: pairs, floor: {busbw: 10 GB/s}}}"


class Desk:
    def __init__(self, path):
        self.path, self._numbers = path, count()

    def file(self, text, name=None):
        path = self.path / (name or f"{next(self._numbers):04}.log")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def run(self, *arguments):
        self.out = self.path / f"out{next(self._numbers)}"
        return main(["import", *map(str, arguments), f"--out={self.out}"])

    def take(self, *arguments):
        assert self.run(*arguments) == 0
        return self

    def judge(self, thresholds):
        return judge_folder(self.out, self.file(thresholds)).judgement

    def one(self, thresholds):
        [result] = self.judge(thresholds).results
        return result


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def causes(judgement):
    return sorted((finding.kind, *finding.nodes) for finding in judgement.findings)


def collective(limits, op="all_reduce", size="8 GiB"):
    return f"collectives: {{c: {{op: {op}, size: {size}, {limits}}}}}"


def test_a_waived_copy_test_is_not_measured_and_not_called_unfinished(desk):
    desk.take(desk.file(HOST_COPIES_ONLY + f"Waiving {BOTH_WAYS}.\n"))
    result = desk.one("bandwidth: {duplex: {between: peers, direction: both, floor: 1 GB/s}}")
    assert (result.outcome, "passed over" in result.advice) == ("error", True), result.message


def test_the_faulty_scan_is_rejected_with_its_pairs_and_no_node(desk, captures, project):
    manifest = json.loads((captures / "manifest.json").read_text())
    [expected] = [entry["expect"] for entry in manifest if entry["file"].startswith("pair-scan-17")]
    desk.take(captures / "pair-scan-17-nodes-faulty")
    run = project.fabric(f"--fabric-evidence={desk.out}", thresholds=SCAN.replace("1 GiB", "16 GiB"))
    assert (run.status, run.verdict, run.summary["source"]) == (1, "reject", "import")
    slow, silent = expected["sendrecv_16GiB_below_10GBps"], expected["sendrecv_16GiB_no_figure"]
    assert (len(slow), len(silent)) == (8, 5)
    found = sorted((finding["kind"], finding["nodes"]) for finding in run.summary["findings"])
    assert found == sorted([("pair", pair) for pair in slow] + [("unmeasured", pair) for pair in silent])
    assert run.summary["bad_nodes"] == ""
    assert "Judged from 136 imported files: nothing was measured here" in run.last_line


def test_the_healthy_scan_is_accepted(desk, captures):
    desk.take(captures / "pair-scan-10-nodes-healthy")
    limits = "nodes: 10\n" + SCAN.replace("1 GiB", "16 GiB")
    judgement = desk.judge(limits.replace("10 GB/s", "38 GB/s"))
    assert (judgement.verdict, judgement.findings) == ("accept", [])
    assert judgement.results[-1].value == pytest.approx(41.26e9, rel=1e-3)
    assert desk.judge(limits.replace("10 GB/s", "42 GB/s")).verdict == "reject"
    assert desk.judge(limits.replace("nodes: 10", "nodes: 11")).verdict == "reject"


def test_every_collective_in_the_manifest_reaches_the_judge_with_its_figure(desk, captures):
    unnamed = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all", "old-reduce": "reduce"}
    unnamed |= {"broadcast": "broadcast", "b200": "all_gather", "srun": "all_gather"}
    entries = [each for each in json.loads((captures / "manifest.json").read_text()) if each["kind"] == "nccl-tests"]
    judged = 0
    for entry in (entry for entry in entries if "runs" in entry["expect"]):
        guess = next((op for sign, op in unnamed.items() if sign in entry["file"]), "all_reduce")
        desk.take(captures / entry["file"], f"--op={guess}")
        for run in entry["expect"]["runs"]:
            limits = collective("floor: {busbw: 1 MB/s}", run["collective"] or guess, f"{run['largest_bytes']} B")
            result = desk.one(limits)
            assert (result.outcome, result.value) == ("pass", pytest.approx(run["busbw"] * 1e9, abs=0.03e9)), entry
            judged += 1
    assert judged >= 20


def test_a_single_figure_meets_floors_and_means_and_proves_no_percentile(desk, captures):
    desk.take(captures / "nccl-tests/old-allreduce-a100x8.log", "--op=all_reduce", "--node=a100")
    limits = "floor: {busbw: 235 GB/s, algbw: 135 GB/s}, ceiling: {mean: 64 ms, p50: 1 s, p95: 1 s, max: 1 s}"
    for head in ("", "confidence: none\n"):
        results = {each.check.statistic: each for each in desk.judge(head + collective(limits)).results}
        undecided = dict.fromkeys(("p50", "p95", "max"), "inconclusive")
        outcomes = {name: each.outcome for name, each in results.items()}
        assert outcomes == {"busbw": "pass", "algbw": "fail", "mean": "pass", **undecided}
    assert (results["mean"].value, results["mean"].confidence) == (pytest.approx(0.063896), None)
    assert "the single figure in" in results["busbw"].message
    assert "no confidence bound; the data was not checked" in results["busbw"].message
    assert "a mean cannot prove p95" in results["p95"].message
    assert desk.one(collective("floor: {busbw: 1 GB/s}, min_samples: 8")).outcome == "inconclusive"
    assert desk.one(collective("floor: {busbw: 1 GB/s}, scope: node")).check.node == "a100"


@pytest.mark.parametrize(
    ("thresholds", "reason"),
    [
        (collective("floor: {busbw: 1 GB/s}", size="2 GiB"), "They have 1 GiB, on 2 nodes x 4 ranks"),
        (collective("floor: {busbw: 1 GB/s}", "reduce", "1 GiB"), "not in the imported logs"),
        ("ranks_per_node: 8\n" + collective("floor: {busbw: 1 GB/s}", size="1 GiB"), "with 8 ranks a node"),
        ("topology: {gpus: {count: 8}}\n" + collective("floor: {busbw: 1 GB/s}", size="1 GiB"), "with 8 ranks"),
        (collective("floor: {busbw: 1 GB/s}, scope: node", size="1 GiB"), "at scope node"),
        (collective("floor: {busbw: 1 GB/s}, scope: rail", size="1 GiB"), "at scope rail"),
        (collective("floor: {busbw: 1 GB/s}, soak: 1 min", size="1 GiB"), "neither a load nor a soak"),
        (collective("floor: {busbw: 1 GB/s}, transport: IB", size="1 GiB"), "none of NCCL's lines about this node"),
        (
            "contention: {busy: {external: true}}\n" + collective("floor: {busbw: 1 GB/s}, under: busy", size="1 GiB"),
            "neither a load nor a soak",
        ),
        ("env: {NCCL_ALGO: Ring}\n" + collective("floor: {busbw: 1 GB/s}", size="1 GiB"), "NCCL_ALGO=Ring"),
        ("device: cpu\n" + collective("floor: {busbw: 1 GB/s}", size="1 GiB"), "is from cuda"),
    ],
)
def test_what_a_log_does_not_show_is_an_error(desk, thresholds, reason):
    judgement = desk.take(desk.file(nccl_log(["a", "b"], "all_reduce", ranks=4))).judge(thresholds)
    assert (judgement.verdict, judgement.results[-1].outcome) == ("inconclusive", "error")
    assert reason in judgement.results[-1].message


def test_a_log_of_some_gpus_does_not_speak_for_a_node_that_lists_more(desk, captures):
    some = desk.file(nccl_log(["n"], "all_reduce", ranks=2))
    limits = collective("floor: {busbw: 1 GB/s}", size="1 GiB")
    assert desk.take(some).one(limits).outcome == "pass"
    assert desk.take(some, captures / "nvidia-smi-topo/x8-nv18-no-nics-spaces.txt").one(limits).outcome == "error"


def test_a_log_of_some_nodes_does_not_speak_for_the_cluster(desk):
    desk.take(*(desk.file(nccl_log(hosts, "all_reduce")) for hosts in (["a", "b", "c"], ["c", "d"])))
    assert desk.one(collective("floor: {busbw: 1 GB/s}", size="1 GiB")).outcome == "error"


def test_a_size_that_the_rank_count_rounded_is_found(desk, captures):
    desk.take(captures / "nccl-tests/new-five-collectives-10node-80gpu.log")
    assert desk.one(collective("floor: {busbw: 324 GB/s}", "all_gather", "16 GiB")).outcome == "pass"
    assert desk.one(collective("floor: {busbw: 1 GB/s}", "all_gather", f"{16 * GIB + 4096} B")).outcome == "error"


def test_the_out_of_place_columns_count_unless_the_check_says_otherwise(desk):
    desk.take(desk.file(nccl_log(["a", "b"], in_place=0.5)))
    floor = "floor: {busbw: 30 GB/s}"
    assert desk.one(collective(floor, "sendrecv", "1 GiB")).value == pytest.approx(40e9)
    assert desk.one(collective(f"{floor}, columns: in-place", "sendrecv", "1 GiB")).value == pytest.approx(20e9)


@pytest.mark.parametrize("order", [1, -1])
def test_a_good_repeat_erases_neither_a_miss_nor_a_run_that_broke_off(desk, order):
    good, slow = nccl_log(["a", "b"]), nccl_log(["a", "b"], rates={GIB: 5})
    broken = nccl_log(["a", "b"], rates={GIB // 2: 40}, is_whole=False)
    assert desk.take(desk.file("".join([good, slow][::order]))).judge(SCAN).verdict == "reject"
    desk.take(*[desk.file(text) for text in [good, broken][::order]])
    assert desk.judge(SCAN).verdict == "inconclusive"
    finished = desk.judge(SCAN.replace("1 GiB", "512 MiB"))
    assert finished.verdict == "accept"
    assert "the run is cut off after" in finished.results[-1].message


def test_wrong_data_rejects_even_where_no_limit_names_the_operation(desk):
    wrong = desk.file(nccl_log(["a", "b"], "all_reduce", wrong=3))
    judgement = desk.take(wrong).judge(collective("floor: {busbw: 1 GB/s}", size="1 GiB"))
    assert [result.outcome for result in judgement.results] == ["fail", "fail"]
    assert "#wrong is 3" in judgement.results[0].message
    judgement = desk.take(wrong, desk.file(nccl_log(["a", "b"]))).judge(SCAN)
    assert judgement.verdict == "reject"
    assert [result.check.name for result in judgement.results if not result.met] == ["logs"]


@pytest.mark.parametrize("ending", ["4096", "4096\nb: Test NCCL failure common.cu:1 'internal error'\n", "0 1 1 1 40"])
def test_wrong_data_counts_in_a_row_that_is_cut_off(desk, ending):
    log = nccl_log(["a", "b"], is_whole=False) + f"  2147483648 536870912 float sum -1 53687.09 40.00 40.00 {ending}"
    assert desk.take(desk.file(log)).judge(SCAN).verdict == "reject"


def test_a_run_that_failed_at_its_start_is_not_lost_and_blames_nobody(desk, captures):
    good, failure = nccl_log(["a", "b"]), "c: Test CUDA failure common.cu:891 'system not yet initialized'\n"
    copies = (captures / "nvbandwidth/h800x8-v0.2-one-test.txt").read_text().partition("Device 5")[0]
    for broken in (nccl_log(["c", "d"], ranks=2).partition("#  Rank 3")[0], failure, copies):
        judgement = desk.take(desk.file(good + broken)).judge(SCAN)
        assert (judgement.verdict, judgement.findings) == ("inconclusive", [])
        assert [result.check.name for result in judgement.results if not result.met] == ["logs"]


def test_a_log_whose_rows_do_not_give_its_average_says_so(desk, captures):
    desk.take(captures / "nccl-tests/gb300-alltoall-rows-elided.log")
    assert (
        "some were removed or changed" in desk.one(collective("floor: {busbw: 1 GB/s}", "alltoall", "16 GiB")).message
    )


def test_a_good_run_of_nvbandwidth_does_not_cover_for_a_bad_one(desk, captures):
    good = (captures / "nvbandwidth/h800x8-v0.2-one-test.txt").read_text()
    crashed = good + "Running device_to_device_memcpy_write_ce.\n[CUDA_ERROR_NVLINK_UNCORRECTABLE] in expression\n"
    for bad, reason in {
        crashed: "NVLINK_UNC",
        good.partition("SUM")[0].replace("171.88", "0.00"): "peer access",
    }.items():
        result = desk.take(desk.file(good), desk.file(bad)).one("bandwidth: {b: {between: peers, floor: 1 GB/s}}")
        assert result.outcome == "error"
        assert reason in result.message


@pytest.mark.parametrize("name", ["nvidia-smi-xml/h100x8.xml", "ibstat/ibstat-h100-all-active.txt"])
def test_one_machine_does_not_count_as_two(desk, captures, capsys, name):
    twins = [desk.file((captures / name).read_text(), f"{node}.txt") for node in "ab"]
    assert desk.run(*twins, "--node={file}") == 2
    assert "the two are one machine" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(4))
def test_a_scan_blames_the_same_whatever_the_order_of_its_logs(desk, seed):
    pairs = [pair for pair in combinations("abcdefg", 2) if pair != ("e", "f")]
    random.Random(seed).shuffle(pairs)

    def log(pair):
        if "g" in pair:
            return nccl_log(pair, rates={}, is_whole=False)
        return nccl_log(pair, rates={GIB: 2 if "a" in pair or pair in (("b", "c"), ("b", "d")) else 40})

    judgement = desk.take(*(desk.file(log(pair)) for pair in pairs)).judge(SCAN)
    slow = [("node", "a"), ("pair", "b", "c"), ("pair", "b", "d")]
    assert causes(judgement) == [*slow, ("unmeasured", "e", "f"), ("unmeasured", "g")]


def test_nvbandwidth_gives_each_kind_of_copy_its_worst_flow(desk, captures):
    desk.take(captures / "nvbandwidth/h800x8-v0.2-all-tests.txt")
    worst = {
        "between: peers": 171.88,
        "between: peers, direction: both": 170.38,
        "between: host": 55.09,
        "between: host, direction: both": 34.29,
        "between: host, at_once: true": 44.41,
        "between: host, at_once: true, direction: both": 22.22,
    }
    for kind, rate in worst.items():
        result = desk.one(f"bandwidth: {{b: {{{kind}, floor: 50 GB/s}}}}")
        assert (result.value, result.met, result.coverage) == (pytest.approx(rate * 1e9), rate > 50, 1), kind
    for kind in ("between: peers, at_once: true", "between: peers, size: 4 KiB"):
        assert desk.one(f"bandwidth: {{b: {{{kind}, floor: 1 GB/s}}}}").outcome == "error"


@pytest.mark.parametrize(
    ("file", "outcomes"),
    [
        ("rtx5090x4-v0.8-no-p2p.json", ["error"]),
        ("h100x8-v0.10-error.json", ["error"]),
        ("gb200-2node-v0.7-multinode.txt", ["pass", "pass"]),
    ],
)
def test_peer_copies_count_only_where_nvbandwidth_made_them(desk, captures, file, outcomes):
    judgement = desk.take(captures / "nvbandwidth" / file).judge("bandwidth: {b: {between: peers, floor: 700 GB/s}}")
    assert [result.outcome for result in judgement.results] == outcomes


def test_perftest_needs_both_directions_and_two_machines(desk, captures):
    text = (captures / "perftest/write-bw-gpudirect-gbits.log").read_text()
    there, back = desk.file(text, "a,b.log"), desk.file(text, "b,a.log")
    limits = "bandwidth: {b: {between: nodes, size: 8 MiB, floor: 90 Gb/s}}"
    one_way = desk.take(there, "--node={file}").judge(limits)
    assert one_way.verdict == "inconclusive"
    assert "not measured (b -> a)" in one_way.results[-1].message
    assert desk.judge(limits.replace("90", "95")).verdict == "reject"
    both = desk.take(there, back, "--node={file}").judge(limits)
    assert (both.verdict, both.results[-1].value) == ("accept", pytest.approx(92.39e9 / 8))
    for spoilt in (
        text.rpartition("8388608")[0] + "Completion with error at client\n",
        re.sub(r"(8388608 +\d+) .*", r"\1 0.00 0.00 0.000000", text),
    ):
        assert (
            desk.take(there, back, desk.file(spoilt, "again/a,b.log"), "--node={file}").judge(limits).verdict
            == "inconclusive"
        )
    desk.take(captures / "perftest/write-bw-loopback-8m-MBps.log")
    assert desk.judge(limits).verdict == "inconclusive"


def megatron(steps, milliseconds):
    line = " iteration {}/ 9000 | elapsed time per iteration (ms): {:.1f} | lm loss: 1.0E+01 |\n"
    return "".join(line.format(step, milliseconds(step)) for step in steps)


def test_a_step_log_is_judged_as_samples_after_the_warm_up(desk):
    draw = random.Random(0)
    limits = "step_time: {job: {command: train, format: megatron, budget: {p95: 200 ms, mean: 200 ms}}}"

    def outcomes(steps, thresholds=limits):
        desk.take(desk.file(megatron(steps, lambda step: 9000 if step <= 10 else draw.uniform(90, 110))))
        return [(result.outcome, result.samples) for result in desk.judge(thresholds).results]

    assert outcomes(range(1, 311)) == [("pass", 300), ("pass", 300)]
    assert outcomes(range(1, 311), limits.replace("budget", "warmup: 0, budget"))[1] == ("fail", 310)
    assert outcomes(range(10, 3010, 10)) == [("inconclusive", 299), ("pass", 299)]
    assert outcomes(range(1, 9)) == [("error", None)] * 2
    assert outcomes(range(1, 311), limits.replace("megatron", "nemo")) == [("error", None)] * 2


def test_each_files_hash_is_kept_and_its_environment_is_not(desk, captures):
    written = json.loads((captures / "nccl-tests/json-all-reduce-h100x8.json").read_text())
    written["env"] += ["HF_TOKEN=hunter2", "NCCL_ALGO=Ring"]
    path = desk.file(json.dumps(written))
    [source] = read_records(desk.take(path).out, "source")
    assert (source["sha256"], source["formats"]) == (hashlib.sha256(path.read_bytes()).hexdigest(), ["nccl-tests"])
    assert "hunter2" not in (desk.out / "evidence.jsonl").read_text()
    assert desk.one("env: {NCCL_ALGO: Ring}\n" + collective("floor: {busbw: 480 GB/s}", size="16 GiB")).met


def test_without_thresholds_the_profile_of_the_gpus_is_used(desk, captures):
    judged = judge_folder(desk.take(captures / "nvidia-smi-xml/h100x8.xml").out)
    assert (judged.chosen.label, judged.judgement.verdict) == ("hgx-h100", "inconclusive")
    judged = judge_folder(desk.take(captures / "nvbandwidth/h800x8-v0.2-all-tests.txt").out)
    assert (judged.chosen.label, judged.judgement.verdict) == ("generic limits", "smoke")
    with pytest.raises(InputError, match=r"H800.*pytest-fabric init"):
        judge_folder(desk.take(desk.file(nccl_log(["a", "b"]).replace("H200", "H800"))).out)


@pytest.mark.parametrize(
    ("sound", "unsound"), [("<summary>Healthy", "<summary>Unhealthy"), ("unhealthy>False", "unhealthy>True")]
)
def test_a_fabric_that_the_driver_calls_unhealthy_fails(desk, captures, sound, unsound):
    dump, limits = (captures / "nvidia-smi-xml/gb200x4.xml").read_text(), "topology: {nvlink: {fabric: true}}"
    assert desk.take(desk.file(dump)).one(limits).outcome == "pass"
    assert desk.take(desk.file(dump.replace(sound, unsound, 1))).one(limits).outcome == "fail"


def test_a_folder_for_each_node_names_them(desk, captures):
    for node, name in {"n1": "x8-nv18-no-nics-spaces.txt", "n2": "a800x8-nv8-crlf.txt"}.items():
        desk.file((captures / "nvidia-smi-topo" / name).read_text(), f"{node}/topo.txt")
    judgement = desk.take(desk.path / "n1", desk.path / "n2", "--node={folder}").judge("topology: {gpu_links: NV18}")
    assert causes(judgement) == [("node", "n2")]
    assert desk.run(desk.path / "n1", desk.path / "n2") == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            nccl_log("ab", "all_gather", is_named=False, wrong="N/A").partition("# Out")[0],
            [],
            "bad.log:1: the log does not name its collective. Add --op",
        ),
        (
            nccl_log("ab", "all_gather", is_named=False),
            ["--op=reduce"],
            "not those of reduce on 2 ranks. They fit all_gather",
        ),
        (nccl_log("abc", "all_reduce").replace("Rank 2", "Tank 2"), [], "not those of all_reduce on 2 ranks"),
        (nccl_log("aab"), [], "lists 2 on a, 1 on b"),
        (nccl_log(["localhost"], ranks=2), [], "does not name its node, and the other files name 2"),
        (nccl_log("ab"), ["--op=allreduse"], "Did you mean `all_reduce`?"),
        (nccl_log("ab"), ["--node="], "--node is empty"),
        (nccl_log("ab"), ["absent.log"], "absent.log: it cannot be read"),
        (nccl_log("ab", is_named=False), ["--op=broadcast"], "They fit all_reduce"),
        (nccl_log(["localhost"] * 2), ["--node=a"], "two ranks are on one GPU, or on two nodes of one name"),
        (nccl_log(["localhost"], ranks=2), ["--node=a,b"], "it is about one node, and --node names 2"),
        ("Dear customer,\n", [], "bad.log:1: nothing in it is recognised"),
    ],
    ids=range(12),
)
def test_one_bad_file_is_named_and_nothing_is_imported(desk, capsys, text, options, message):
    assert desk.run(desk.file(nccl_log("ab")), desk.file(text, "bad.log"), *options) == 2
    assert message in capsys.readouterr().err
    assert not desk.out.exists()


def test_an_import_never_overwrites_a_run(desk, capsys):
    log = desk.file(nccl_log("ab"))
    before = (desk.take(log).out / "evidence.jsonl").read_bytes()
    assert main(["import", str(log), f"--out={desk.out}"]) == 2
    assert "never overwrites" in capsys.readouterr().err
    assert (desk.out / "evidence.jsonl").read_bytes() == before
