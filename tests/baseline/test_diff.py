"""`pytest-fabric diff`, on simulated clusters and real captures."""

import re

import pytest

from tests.support.simulator.model import Model

LIMITS = """
    bandwidth:
      peers: {between: peers, floor: 40 GB/s}
    collectives:
      big: {op: all_reduce, size: 1 GiB, floor: {busbw: 1 GB/s}}
"""


@pytest.fixture
def diff(record, command):
    def diff(before, after, *options, limits=LIMITS):
        record("a", before, LIMITS)
        record("b", after, limits)
        return command("diff", "a", "b", *options)

    return diff


def cluster(nodes=3, **faults):
    return Model([nodes], rails=2, **{"noise": 0} | faults)


def test_noise_is_no_change(diff):
    done = diff(cluster(noise=0.01), cluster(noise=0.01, seed=1))
    assert (done.status, "Nothing of note changed" in done.output) == (0, True), done.output


@pytest.mark.parametrize(("options", "status"), [([], 1), (["--tolerance=6%"], 0)])
def test_the_tolerance_decides(diff, options, status):
    assert diff(cluster(), cluster(slow={("n2", "inside"): 0.94}), *options).status == status


def test_outcomes_and_figures_come_with_their_place_and_the_largest_first(diff):
    done = diff(cluster(), cluster(slow={("n2", "inside"): 0.7}).slow_node("n1", 0.5))
    assert "  verdict: accept to reject\n  bandwidth.peers-quiet: pass to fail, on n2\n" in done.output
    first, second = re.findall(r"[-+]\S+% worse .*", done.output)
    assert re.match(r"-50.0% worse +1 GiB all_reduce busbw on 3 nodes", first)
    assert re.match(r"-30.0% worse +512 MiB between peers.* n2 GPU 0 -> GPU 1: 50 GB/s to 35 GB/s. 2 of 6 ch", second)


def test_a_slow_node_that_joins_shows(diff):
    done = diff(cluster(), cluster(4, slow={("n4", "inside"): 0.9}))
    assert "added: n4\n" in done.output
    assert "the worst of all: 50 GB/s to 45 GB/s" in done.output


def test_a_figure_that_is_lost_shows(diff):
    output = diff(cluster(), cluster(corrupting={"n2"})).output
    assert re.search(r"first run only\n.*between peers.*: n2 GPU 0 -> GPU 1, n2 GPU 1 -> GPU 0\n", output)


def test_swapped_parts_versions_settings_and_thresholds(diff):
    def node(*gpus, guid, **rest):
        listed = [{"uuid": uuid, "serial": serial, "bus_id": str(slot)} for slot, (uuid, serial) in enumerate(gpus)]
        return {"n1": {"gpus": listed, "ports": [{"name": "mlx5_0", "physical": "0", "guid": guid}], **rest}}

    before = node(("GPU-a", "1"), ("GPU-b", "2"), guid="0x1")
    after = node(("GPU-a", None), ("GPU-c", "3"), guid="0x2", driver="590\nThresholds", variables={"NCCL_ALGO": "Ring"})
    done = diff(cluster(inventories=before), cluster(inventories=after), limits=LIMITS.replace("40 GB", "41 GB"))
    assert done.status == 1
    assert done.output.splitlines()[3:] == [
        "GPUs and ports",
        "  n1: GPU at 1 was swapped: GPU-b, serial 2 to GPU-c, serial 3",
        "  n1: port mlx5_0: GUID 0x1 to 0x2",
        "",
        "Versions and settings",
        "  driver: 580.1 to 590\\nThresholds, on n1",
        "  NCCL_ALGO: unset to 'Ring', on n1",
        "",
        "Thresholds",
        "  bandwidth.peers.floor: 40 GB/s to 41 GB/s",
    ]


def test_a_change_on_every_node_stays_short(diff, command):
    nodes = [f"n{number}" for number in range(1, 41)]
    gpus = {node: [{"uuid": f"GPU-new-{node}-{slot}", "bus_id": str(slot)} for slot in range(2)] for node in nodes}
    changed = {node: {"driver": "590", "gpus": gpus[node]} for node in nodes}
    done = diff(cluster(40), cluster(40, inventories=changed, slow={(node, "inside"): 0.5 for node in nodes}))
    assert len(done.output.splitlines()) < 35
    assert "driver: 580.1 to 590, on 40 nodes (n1, n2, n3 ...)" in done.output
    assert "and 65 more" in done.output
    assert command("diff", "a", "b", "--all").output.count("was swapped") == 80


def test_real_logs_need_no_thresholds(captures, command):
    for speed in ("fast", "slow"):
        log = captures / f"nccl-tests/gh200-2node-alps-{speed}.log"
        assert command("import", log, "--op=all_reduce", f"--out={speed}").status == 0
    assert command("diff", "fast", "fast").status == 0
    done = command("diff", "fast", "slow")
    shares = [abs(float(share)) for share in re.findall(r"(\S+)% (?:worse|better)", done.output)]
    assert (done.status, shares) == (1, sorted(shares, reverse=True))
    assert shares[0] > 50


def test_a_live_run_is_compared_with_a_log(captures, record, command):
    command("import", captures / "nccl-tests/gh200-2node-alps-fast.log", "--op=all_reduce", "--out=log")
    record("live", Model([2], rails=4, noise=0), LIMITS.replace("1 GiB", "64 MiB"))
    output = command("diff", "log", "live").output
    assert re.search(r"% \w+ +64 MiB all_reduce busbw on 2 nodes x 4 ranks: \S+ GB/s to 87.5 GB/s\n", output), output


def test_bad_input(record, command):
    record("a", cluster(1), LIMITS)
    assert command("diff", "a", "nowhere").status == 2
    done = command("diff", "a", "a", "--tolerance=5")
    assert (done.status, "--tolerance: `5` has no unit" in done.output) == (2, True)


def test_a_tail_is_compared_whatever_its_entry_is_called(record, command):
    limits = "collectives: {%s: {op: all_reduce, size: 1 GiB, ceiling: {p95: 1 s}}}"
    record("a", cluster(1), limits % "old")
    record("b", cluster(1, noise=0.1), limits % "new")
    # The slower of two noisy ranks also lifts the median, by 6%.
    output = command("diff", "a", "b", "--tolerance=10%").output
    assert re.findall(r"worse +(\S+ \S+ \S+)", output) == ["p95 of 1"], output
    assert "run only" not in output
