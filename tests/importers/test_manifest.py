"""Every capture of a benchmark gives the figures that the manifest expects."""

import hashlib
import json
import statistics
from collections import Counter

import pytest

from pytest_fabric.importers.model import Unreadable
from pytest_fabric.importers.reading import read_file

READ_HERE = {"nccl-tests", "nvbandwidth", "perftest", "step-logs"}
HARDWARE = {"nvidia-smi-topo", "nvidia-smi-xml", "ibstat"}
REFUSED = {"slurm": "Slurm's topology.conf", "sysfs-infiniband": "a copy of /sys/class/infiniband"}


@pytest.fixture(scope="module")
def manifest(captures):
    return json.loads((captures / "manifest.json").read_text())


@pytest.fixture
def entries(captures, manifest):
    def of(kind, *, folders=False):
        found = [each for each in manifest if each["kind"] == kind and each["file"].endswith("/") == folders]
        assert found
        return [(captures / each["file"], each["expect"]) for each in found]

    return of


def test_every_kind_is_accounted_for(manifest):
    assert {each["kind"] for each in manifest} == READ_HERE | HARDWARE | set(REFUSED)
    assert {each["kind"] for each in manifest if each["file"].endswith("/")} == {"nccl-tests"}


def test_nccl_tests(entries):
    for path, expect in entries("nccl-tests"):
        file = read_file(path)
        assert (file.sha256, file.size) == (hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_size)
        for run, expected in zip(file.contents, expect["runs"], strict=True):
            largest = max(run.rows, key=lambda row: row.size)
            assert {
                "collective": {"all_to_all": "alltoall"}.get(run.op, run.op),
                "ranks": len(run.ranks),
                "hosts": len({rank.host for rank in run.ranks}),
                "rows": len(run.rows),
                "largest_bytes": largest.size,
                "time_us": round(largest.out_of_place.seconds * 1e6, 6),
                "busbw": round(largest.out_of_place.busbw / 1e9, 6),
                "avg_busbw": round(run.average_busbw / 1e9, 6),
                "failed": bool(run.problem or run.wrong_data),
                "rows_reproduce_avg": not file.notes,
            } == {"rows_reproduce_avg": True} | expected, path.name
            assert run.op != "alltoall"


def test_pair_scans(entries):
    for folder, expect in entries("nccl-tests", folders=True):
        rates = {}
        for path in sorted(folder.iterdir()):
            runs = read_file(path).contents
            pair = tuple(sorted({rank.host for run in runs for rank in run.ranks}))
            rows = [row for run in runs if run.op == "sendrecv" for row in run.rows if row.size == 2**34]
            rates[pair] = rows[0].out_of_place.busbw if rows else None
            assert any(run.problem for run in runs) == (not rows), path.name
        assert {
            "nodes": len({host for pair in rates for host in pair}),
            "pairs": len(rates),
            "sendrecv_16GiB_below_10GBps": [list(pair) for pair, rate in rates.items() if rate and rate < 10e9],
            "sendrecv_16GiB_no_figure": [list(pair) for pair, rate in rates.items() if rate is None],
        } == expect


def summary(matrix):
    found = {"test": matrix.test, "description": matrix.description, "size": [len(matrix.cells), len(matrix.cells[0])]}
    if len(matrix.cells) == 1:
        return found | {"min": min(matrix.cells[0])}
    others = [cell for i, row in enumerate(matrix.cells) for j, cell in enumerate(row) if i != j]
    return found | {"min_off_diagonal": min(others), "max_off_diagonal": max(others)}


def test_nvbandwidth(entries):
    for path, expect in entries("nvbandwidth"):
        (run,) = read_file(path).contents
        found = {"devices": len(run.devices), "matrices": [summary(matrix) for matrix in run.matrices]}
        if path.suffix == ".json":
            statuses = [{"waived": "Waived", "failed: ERROR": "ERROR"}[why] for why in run.without_figures.values()]
            found["statuses"] = Counter(statuses + ["Passed"] * len(run.matrices))
        else:
            found["waived_lines"] = len(run.without_figures)
        assert found == expect, path.name
        assert (run.problem, run.wrong_data) == (None, None)


def test_perftest(entries):
    for path, expect in entries("perftest"):
        runs = read_file(path).contents
        rows = [row for run in runs for row in run.rows]
        largest = max(rows, key=lambda row: row.size)
        found = {
            "test": runs[0].test,
            "tables": sum(run.headings for run in runs),
            "rows": len(rows),
            "largest_bytes": largest.size,
            "failed": any(run.problem for run in runs),
        }
        if unit := expect.get("unit"):
            found |= {"unit": unit, "bw_average": round(largest.rate / {"MB/sec": 2**20, "Gb/sec": 125e6}[unit], 6)}
        else:
            found |= {
                "t_typical_us": round(largest.typical_seconds * 1e6, 6),
                "t_avg_us": round(largest.mean_seconds * 1e6, 6),
            }
        assert found == expect, path.name
        assert {run.is_loopback for run in runs} == {"loopback" in path.name}


def test_step_logs(entries):
    for path, expect in entries("step-logs"):
        (log,) = (each for each in read_file(path).contents if path.name.startswith(each.format))
        median = statistics.median(step.seconds for step in log.steps)
        assert {"steps": len(log.steps), "median_ms": round(median * 1000, 6)} == expect, path.name
        assert (log.problem, log.wrong_data) == (None, None)


@pytest.mark.parametrize("kind", REFUSED)
def test_what_no_tool_printed_is_refused_by_name(entries, kind):
    for path, _ in entries(kind):
        with pytest.raises(Unreadable, match=f"{REFUSED[kind]}.*expected the output of nccl-tests") as refusal:
            read_file(path)
        assert refusal.value.line
