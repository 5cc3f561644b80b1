"""What changes between a run's two surveys."""

from dataclasses import replace

import pytest

from pytest_fabric.evidence import records
from pytest_fabric.report.grouping import alike, worst_of
from tests.support.hardware import scenarios
from tests.support.hardware.machine import Machine
from tests.support.hardware.parts import Fabric, Nic, Slot
from tests.support.hardware.surveying import NODE, judge_nodes

RAILS, LINKS = "nics: {rate: 400 Gb/s, errors: 0}", "nvlink: {errors: 0}"
OF_GPUS = "gpus: {ecc: true, remapped_rows: healthy}, nvlink: {errors: 0}"


@pytest.fixture(scope="module")
def with_port(survey):
    def with_port(state="4: ACTIVE", link_layer="InfiniBand", driver="mlx5_core", **counters):
        nic = Nic("mlx5_0", scenarios.bus_id(1), Slot(0, 0), state=state, link_layer=link_layer, driver=driver)
        return survey(Machine([], [replace(nic, counters=counters)], disks={}))

    return with_port


@pytest.fixture(scope="module")
def worn(with_port):
    return with_port(link_downed=3, symbol_error=900, port_xmit_data=1000)


def test_counters_that_have_run_since_boot_are_no_alarm(worn, with_port):
    result = worn.ending_as(with_port(link_downed=3, symbol_error=900, port_xmit_data=1000 + 2**28)).judge(RAILS)
    assert (result.outcome, result.value, result.limit, result.window) == ("pass", 0, 0, 90)
    assert "on 1 port was 0, over 90 s and 1 GiB of traffic" in result.statement


def test_a_flapping_link_fails_by_its_rise(worn, with_port):
    node = worn.ending_as(with_port(link_downed=5, symbol_error=900, port_xmit_data=1000))
    result = node.judge(RAILS)
    assert (result.outcome, result.value) == ("fail", 2)
    assert result.statement.startswith("mlx5_0:1 link_downed rose by 2, over 90 s")
    assert [node.judge(f"nics: {{errors: {limit}}}").outcome for limit in (1, 2)] == ["fail", "pass"]


def test_the_node_with_the_most_errors_stands_for_all_that_fail(worn, with_port):
    later = [with_port(link_downed=count, symbol_error=900, port_xmit_data=1000) for count in (5, 9, 4)]
    [group] = alike(judge_nodes(RAILS, *map(worn.ending_as, later)).results)
    assert (worst_of(group).check.node, worst_of(group).value) == ("n2", 6)


@pytest.mark.parametrize(
    ("counters", "reason"),
    [
        ({"symbol_error": 0}, "mlx5_0:1 symbol_error was reset"),
        ({"port_xmit_data": 10}, "the counters of mlx5_0:1 were reset"),
        ({"symbol_error": 65535}, "mlx5_0:1 symbol_error is saturated at 65535"),
        ({"port_rcv_errors": "N/A (no PMA)"}, "mlx5_0:1 port_rcv_errors cannot be read"),
    ],
)
def test_a_reset_saturated_or_unreadable_counter_is_unknown(worn, with_port, counters, reason):
    later = with_port(**{"link_downed": 3, "symbol_error": 900, "port_xmit_data": 1000} | counters)
    result = worn.ending_as(later).judge("nics: {errors: 100000}")
    assert (result.outcome, result.statement) == ("error", f"not observable: {reason}")


def test_a_port_that_ends_down_fails_any_limit(worn, with_port):
    result = worn.ending_as(with_port(state="1: DOWN")).judge("nics: {errors: 100}")
    assert (result.outcome, result.statement[:20]) == ("fail", "mlx5_0:1 is now DOWN")


@pytest.mark.parametrize(
    ("kind", "counter"),
    [({"link_layer": "Ethernet"}, "carrier_down_count"), ({"link_layer": "Unknown", "driver": "efa"}, "rx_drops")],
    ids=["RoCE", "EFA"],
)
def test_each_link_layer_has_its_own_counters(with_port, kind, counter):
    node = with_port(**kind)
    assert node.judge(RAILS).outcome == "pass"
    result = node.ending_as(with_port(**kind, **{counter: 1}, retrans_pkts=50)).judge(RAILS)
    assert (result.outcome, result.value) == ("fail", 1)
    assert result.statement.startswith(f"mlx5_0:1 {counter} rose by 1, over")


def test_errors_on_a_storage_port_are_no_alarm(h100, survey):
    machine = scenarios.hgx_h100()
    machine.nics[8].counters = {"carrier_down_count": 7}
    node = h100.ending_as(survey(machine))
    assert (node.judge(RAILS).outcome, node.judge("nics: {errors: 0}").outcome) == ("pass", "fail")


@pytest.mark.parametrize(
    ("fixture", "build", "counter"),
    [
        ("h100", scenarios.hgx_h100, "crc"),
        ("gb200", scenarios.gb200, "symbol_errors"),
        ("dgx1", scenarios.dgx1_v100, "data_crc"),
    ],
)
def test_nvlink_errors_are_read_where_each_generation_keeps_them(request, survey, fixture, build, counter):
    machine = build()
    machine.gpus[2].links[5].errors, machine.gpus[2].links[5].kibibytes = 2**33, 2**33
    before, after = request.getfixturevalue(fixture), survey(machine)
    result = before.ending_as(after).judge(LINKS)
    assert (result.outcome, result.value, result.gpu) == ("fail", 2**33, 2)
    assert f"link 5 {counter} rose by {2**33}, over 90 s and 16 TiB of traffic" in result.statement
    assert (after.judge(LINKS).outcome, after.ending_as(before).judge(LINKS).outcome) == ("pass", "error")


def test_what_breaks_during_the_run_fails(h100, survey):
    machine = scenarios.dead_link(gpu=3, link=7)
    machine.gpus[1].ecc_errors, machine.gpus[1].remapped_rows = {(1, 0): 1}, (0, 1, 1, 0)
    broken = survey(machine)
    ecc, rows, links = h100.ending_as(broken).results(OF_GPUS).values()
    assert [(each.outcome, each.gpu) for each in (ecc, rows, links)] == [("fail", 1), ("fail", 1), ("fail", 3)]
    assert ecc.statement.startswith("at the end of the run, GPU 1")
    assert "link 7 went down" in links.statement
    assert broken.ending_as(h100).judge("gpus: {ecc: true}").outcome == "fail", "a driver reload erases nothing"


@pytest.fixture(scope="module")
def with_dead_links(survey):
    machine = scenarios.dead_link(gpu=3, link=7)
    machine.gpus[3].fabric, machine.nics[3].state = Fabric(health=1), "1: DOWN"
    return survey(machine)


@pytest.mark.parametrize(
    ("limits", "key"),
    [
        ("gpu_links: NV18, nvlink: {errors: 0}", "gpu_links"),
        ("nvlink: {links: 18, errors: 0}", "nvlink.links"),
        ("nvlink: {fabric: true, errors: 0}", "nvlink.fabric"),
        ("nics: {rate: 400 Gb/s, count: 8, errors: 0}", "nics.count"),
        ("nics: {rate: 400 Gb/s, distance: SYS, errors: 0}", "nics.distance"),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_a_required_link_that_dies_in_the_run_rejects_though_counters_are_advisory(h100, with_dead_links, limits, key):
    def judged(node, *advisory):
        keys = ", ".join(("nvlink.errors", "nics.errors", *advisory))
        return node.judgement(f"gpus: {{count: 8}}, {limits}, advisory: [{keys}]")

    judgement = judged(h100.ending_as(with_dead_links))
    [finding] = judgement.findings
    assert (judgement.verdict, finding.kind, finding.nodes) == ("reject", "node", [NODE])
    assert "at the end of the run" in finding.message
    assert judged(h100).verdict == judged(h100.ending_as(with_dead_links), key).verdict == "accept"


def test_nothing_passes_without_a_whole_closing_survey(h100, survey):
    hung = records.ClosingSurvey(node=NODE, seconds=90, problem="no answer")
    for node in (replace(h100, closing=None), replace(h100, closing=None, others=(hung,))):
        assert set(node.outcomes(f"{OF_GPUS}, {RAILS}").values()) == {"error"}
    for result in h100.ending_as(survey(scenarios.lost_gpu())).results(OF_GPUS).values():
        assert result.outcome == "error"
        assert result.statement.startswith("not measured: at the end of the run, a GPU does not answer")
