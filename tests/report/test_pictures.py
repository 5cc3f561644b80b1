"""The pictures carry the right data, and none is drawn of what was not measured."""

import re

import pytest

from pytest_fabric.checks.checks import Limit
from pytest_fabric.checks.units import RATE
from pytest_fabric.report.html.heat_map import MAX_SIDE, Cell, HeatMap
from tests.report.reading import Page, Picture, simulated
from tests.support.simulator.job_model import JobModel, steps_between
from tests.support.simulator.model import Model
from tests.support.simulator.simulation import judge

SHARED = "\ncontention: {busy: {pattern: all_to_all, share_gpus: true, duty: 10%}}"
UNDER_LOAD = "bandwidth: {a: {between: nodes, floor: 25 GB/s, under: busy, slowdown: 20%}}" + SHARED


def near(value):
    return pytest.approx(value, rel=0.01)


def test_a_node_that_sends_slowly_is_a_row_and_not_a_column(faulty):
    picture = Page.of(faulty).figure("bandwidth.rails")
    assert picture.cells("fail") == {("n3", other) for other in ("n1", "n2", "n4", "n5", "n6")}
    assert picture.cells("error") == {("n1", "n6"), ("n6", "n1")}
    assert "15 pairs: 5 missed, 1 not measured, 9 met" in picture.caption


def test_the_real_scan_has_a_mark_for_each_finding(real_scan):
    picture = Page.of(real_scan).figure("collectives.scan")
    for kind, outcome, count in (("pair", "fail", 8), ("unmeasured", "error", 5)):
        pairs = {tuple(finding.nodes) for finding in real_scan.judgement.findings if finding.kind == kind}
        assert (len(pairs), picture.cells(outcome)) == (count, pairs | {pair[::-1] for pair in pairs})


def test_a_cut_is_not_excused_for_being_fine_alone(tmp_path):
    limits = "bandwidth: {scan: {between: nodes, floor: 40 GB/s}, cut: {between: halves, floor: 40 GB/s}}"
    page = Page.of(simulated(Model([2, 2], uplink=1), limits, tmp_path))
    assert not page.figure("bandwidth.scan").marks("fail")
    assert {(row < "n3") == (column < "n3") for row, column in page.figure("bandwidth.cut").cells("fail")} == {False}


def test_a_located_link_is_drawn_on_the_first_screen_with_its_nodes(tmp_path):
    page = Page.of(simulated(Model([2, 3], uplink=1), "bandwidth: {cut: {between: halves, floor: 300 Gb/s}}", tmp_path))
    picture = page.figure("Weak links")
    assert [each.text for each in picture.all("gpu", "text")] == ["n1", "n2", "n3", "n4", "n5"]
    assert [each.text for each in picture.all("title")] == ["2 nodes behind it", "The other 3 nodes"]
    assert (len(picture.all("weak")), "needs 600 Gb/s" in page.first_screen) == (1, True)


def test_one_bad_pair_among_many_nodes_keeps_its_mark():
    names, limit = [f"n{number}" for number in range(1024)], Limit("p50", RATE.parse("1 GB/s"), True, None)
    cells = {(row, (row + shift) % 1024): Cell("pass", 2e9, "") for row in range(1024) for shift in (1, 40, 900)}
    cells |= {
        (70, 970): Cell("fail", 1e8, "slow"),
        (71, 971): Cell("error", None, ""),
        (500, 540): Cell("error", None, ""),
    }
    picture = Picture(HeatMap(names, names, cells, limit).__html__())
    side, corner = float(picture.all("cell")[0].get("width")), picture.all("blank")[0].attrib
    [(x, y)] = picture.marks("fail")
    assert ((y - float(corner["y"])) // side, (x - float(corner["x"])) // side) == (70 // 32, 970 // 32)
    assert (len(picture.marks("error")), len(picture.all("cell")) <= MAX_SIDE**2) == (1, True)


def test_the_node_with_slow_copies_gets_the_map_of_gpus(faulty):
    picture = Page.of(faulty).figure("bandwidth.nvlink")
    assert picture.cells("fail") == {("GPU 0", "GPU 1"), ("GPU 1", "GPU 0")}
    assert re.search("n5: missed.*5 of 6 nodes met it", picture.caption)
    assert [float(each.text) for each in picture.all("figure")] == pytest.approx([25, 25], rel=0.03)


def test_a_logs_sweep_is_drawn_with_its_limits(imported, captures):
    log = "nccl-tests/old-allreduce-a100x8.log"
    rows = [
        line.split()
        for line in (captures / log).read_text().splitlines()
        if re.match(r"\s*[1-9]\d*\s+\d+\s+float", line)
    ]
    sizes, times = [int(row[0]) for row in rows], [float(row[-8]) * 1e-6 for row in rows]
    limits = f"""collectives:
      large: {{op: all_reduce, size: {sizes[-1]} B, floor: {{busbw: 300 GB/s}}}}
      small: {{op: all_reduce, size: {sizes[2]} B, ceiling: {{mean: 5 ms}}}}"""
    page = Page.of(imported(log, limits, "--op=all_reduce"))

    bandwidth, latency = page.figure("Bandwidth of all_reduce"), page.figure("Latency of all_reduce")
    assert [latency.across(dot.get("cx")) for dot in latency.all("curve", "circle")] == near(sizes)
    assert [latency.up(dot.get("cy")) for dot in latency.all("curve", "circle")] == near(times)
    assert [latency.up(line.get("y1")) for line in latency.all("limit")] == near([5e-3])
    assert [bandwidth.up(line.get("y1")) for line in bandwidth.all("limit")] == near([300e9])
    [(x, y)] = bandwidth.marks("fail")
    assert (bandwidth.across(x), bandwidth.up(y)) == near((sizes[-1], float(rows[-1][-6]) * 1e9))
    assert bandwidth.up(bandwidth.all("curve", "circle")[-1].get("cy")) == near(bandwidth.up(y))


def test_distant_sizes_are_not_joined_and_one_size_is_no_curve(tmp_path):
    limits = """collectives:
      a: {op: reduce, size: [1 MiB, 2 MiB, 1 GiB], floor: {busbw: 80 Gb/s}}
      b: {op: broadcast, size: 1 MiB, floor: {busbw: 1 GB/s}}"""
    page = Page.of(simulated(Model([2]), limits, tmp_path))
    picture = page.figure("Bandwidth of")
    [line] = picture.all("curve", "line")
    assert (picture.across(line.get("x1")), picture.across(line.get("x2"))) == near((2**20, 2**21))
    assert [picture.up(line.get("y1")) for line in picture.all("limit")] == near([10e9] * 3)


def test_a_stall_shows_in_the_distribution_over_time_and_in_its_window(tmp_path):
    def output(node, start, end):
        return [(number, 0.3 if 251 <= number <= 280 else 0.1) for number, _ in steps_between(start, end)], None

    job = "command: x, pattern: '(?P<step>.) (?P<s>.)', warmup: 0"
    limits = f"step_time: {{a: {{{job}, budget: {{max: 0.2 s}}, soak: 100 s, min_samples: 9}}}}"
    page = Page.of(simulated(JobModel([2], output=output), limits, tmp_path))
    histogram, course, soak = (page.figure(title) for title in ("distribution", "over time", "of the soak"))
    bars = {round(histogram.across(bar.get("x")), 1): bar.findtext("title") for bar in histogram.all("bar")}
    assert (sorted(bars), bars[0.3]) == ([0.1, 0.3], "30 samples")
    assert [histogram.across(line.get("x1")) for line in histogram.all("limit")] == near([0.2])
    for picture in (course, soak):
        assert [picture.up(line.get("y1")) for line in picture.all("limit")] == near([0.2])
    strokes = re.findall(r"M(\S+) \S+?V([\d.]+)", course.all("samples")[0].get("d"))
    slow = [course.across(x) for x, top in strokes if course.up(top) > 0.2]
    assert (min(slow), max(slow)) == pytest.approx((25, 28), abs=1)
    assert [(soak.across(x), soak.up(y)) for x, y in soak.marks("fail")] == [near((25, 0.3))]


def test_quiet_stands_beside_contended_on_the_first_screen(tmp_path):
    model = JobModel([3], noise=0, when_loaded=lambda model: model.slow_pair("n2", "n3", 0.6))
    page = Page.of(simulated(model, UNDER_LOAD, tmp_path))
    picture = page.figure("Slowdown")
    ends = [picture.across(float(bar.get("x")) + float(bar.get("width"))) for bar in picture.all("bar")]
    assert (ends, picture.across(picture.all("limit")[0].get("x1"))) == (near([50e9, 30e9]), near(25e9))
    assert picture.caption in page.first_screen
    assert ["missed", "66.7%", "-46.7 points"] in [[row[0], row[4], row[7]] for row in page.rows if len(row) > 2]


def test_samples_that_the_judge_refused_are_not_drawn(tmp_path):
    limits = """
bandwidth: {a: {between: nodes, floor: 25 GB/s, under: busy}}
collectives: {b: {op: reduce, size: [1 MiB, 2 MiB], floor: {busbw: 1 GB/s}, under: busy}}
step_time: {c: {workload: ddp-v1, budget: {p50: 1 s}, under: busy}}"""
    report = simulated(JobModel([2]), limits + SHARED, tmp_path)
    assert sum("under busy" in figure.caption for figure in Page.of(report).figures) == 9
    for loaded in report.evidence.loads.values():
        loaded.problem = "it crashed"
    page = Page.of(judge(tmp_path, report.evidence).report)
    assert [figure.caption for figure in page.figures if "under busy" in figure.caption] == []


def test_the_cube_mesh_has_its_links_and_its_nics(imported):
    capture = "nvidia-smi-topo/dgx1-v100-cube-mesh-mlx5-columns.txt"
    picture = Page.of(imported(capture, "topology: {gpus: {count: 8}}", "--node=dgx")).figure("dgx")
    gpus = {label.get("y"): label.text for label in picture.all("gpu", "text")}
    wires = {(gpus[wire.get("y1")], wire.findtext("title").split()[0]) for wire in picture.all("wire")}
    assert wires == {(f"GPU {gpu}", f"mlx5_{gpu // 2}") for gpu in range(8)}
    assert (len(picture.all("nvlink")), len(picture.all("nvlink fewer"))) == (16, 8)


def test_nodes_that_are_alike_are_drawn_once(tmp_path):
    def node(state):
        port = {"name": "mlx5_0", "physical": "0", "state": state, "distances": ["PIX", "SYS"]}
        return {"ports": [port], "gpu_links": [[None, "NV18"], ["NV18", None]]}

    model = Model(
        [4], rails=2, inventories={f"n{each}": node("DOWN" if each == 2 else "ACTIVE") for each in range(1, 5)}
    )
    usual, odd = Page.of(simulated(model, "topology: {gpus: {count: 2}}", tmp_path)).figures
    assert (usual.caption.split(" 2 GPUs")[0], len(usual.all("nic down"))) == ("3 nodes alike: n[1,3-4]", 0)
    assert (odd.caption.split()[0], len(odd.all("nic down"))) == ("n2", 1)


def test_a_spread_without_a_floor_gets_the_map_of_node_pairs(tmp_path):
    model = Model([4]).slow_node("n3", 0.5, ["out"])
    picture = Page.of(simulated(model, "bandwidth: {a: {between: nodes, spread: 25%}}", tmp_path)).figure("bandwidth.a")
    assert picture.cells("fail") == {("n3", other) for other in ("n1", "n2", "n4")}
    assert "25% below the median" in picture.caption
