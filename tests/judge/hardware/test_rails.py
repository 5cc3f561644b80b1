"""Telling a dead rail from a port that is down by design, and a rail from a storage port."""

from dataclasses import replace

import pytest

from tests.support.hardware import scenarios
from tests.support.hardware.parts import Nic, Slot
from tests.support.hardware.surveying import judge_nodes

LAYER = "nics: {rate: 400 Gb/s, distance: SYS, errors: 0}, advisory: [nics.errors]"
"""As in network-400g."""
DOWN = {"state": "1: DOWN", "rate": "40 Gb/sec (4X QDR)"}
STORAGE_MODEL, STORAGE_SLOT = "MT_0000000884", Slot(0, 0x20)


def counting(count):
    return LAYER.replace("{", f"{{count: {count}, ")


def two_ports_a_gpu(down=(), ports=(0, 1)):
    """A GB200 tray with a card of two 400G RoCE ports beside each GPU. `ports` is the cards' place in the PCI tree."""
    machine = scenarios.gb200()
    for index, gpu in enumerate(machine.gpus):
        gpu.slot = gpu.slot._replace(ports=(0, 0))
        for function in (0, 1):
            name, bus_id = f"mlx5_{2 * index + function}", scenarios.bus_id(0x2A + 0x20 * index, function)
            nic = Nic(name, bus_id, gpu.slot._replace(ports=ports), link_layer="Ethernet")
            machine.nics.append(replace(nic, **DOWN) if 2 * index + function in down else nic)
    return machine


def with_fast_storage(model=STORAGE_MODEL, slot=STORAGE_SLOT):
    """As a DGX H100: beside its 8 rails, a 400G InfiniBand storage port, and another that is down."""
    machine = scenarios.hgx_h100()
    machine.nics[8:] = [replace(machine.nics[9], model=model, slot=slot) for _ in range(2)]
    machine.nics[8] = replace(machine.nics[8], name="mlx5_2", bus_id=scenarios.bus_id(0x22), state="4: ACTIVE")
    return machine


def hidden_tree(machine):
    for device in machine.gpus + machine.nics:
        device.slot = Slot(-1, 0, ())
    return machine


@pytest.fixture(scope="module")
def whole(survey):
    return survey(two_ports_a_gpu())


@pytest.fixture(scope="module")
def halved(survey):
    return survey(two_ports_a_gpu(down=(1, 3, 5, 7)))


@pytest.mark.parametrize("arrange", [lambda machine: machine, hidden_tree], ids=["shown", "hidden"])
@pytest.mark.parametrize("ports", [(0, 1), (1,)], ids=["switch", "host bridge"])
def test_half_of_the_ports_down_is_not_accepted_and_they_are_named(survey, arrange, ports):
    assert survey(arrange(two_ports_a_gpu(ports=ports))).judgement(LAYER).verdict == "accept"
    judgement = survey(arrange(two_ports_a_gpu(down=(1, 3, 5, 7), ports=ports))).judgement(LAYER)
    assert (judgement.verdict, judgement.findings) == ("inconclusive", []), "they may never have been cabled"
    for result in judgement.results:
        assert result.outcome == "error"
        assert [number for number in range(8) if f"mlx5_{number}:1 (DOWN" in result.statement] == [1, 3, 5, 7]
        assert "topology.nics.count" in result.advice


def test_a_stated_count_says_whether_second_ports_should_be_up(halved):
    assert (halved.judgement(counting(4)).verdict, halved.judgement(counting(8)).verdict) == ("accept", "reject")


def test_a_run_of_format_1_keeps_its_verdict_where_only_a_doubt_would_change_it(halved):
    assert replace(halved, format=1).judgement(LAYER).verdict == "accept"


def test_ports_that_the_other_nodes_have_up_reject_their_node(whole, halved):
    for nodes in ([whole, halved], [whole, halved, whole]):
        judgement = judge_nodes(LAYER, *nodes)
        [finding] = judgement.findings
        assert (judgement.verdict, finding.kind, finding.nodes) == ("reject", "node", ["n2"])
        assert "4 working rails, where other nodes have 8" in finding.message
        assert "mlx5_7:1 (DOWN" in finding.message


def test_one_node_with_more_cables_blames_none_of_the_rest(whole, halved):
    judgement = judge_nodes(LAYER, whole, halved, halved)
    assert (judgement.verdict, judgement.findings) == ("inconclusive", [])


def test_a_port_that_has_left_the_bus_shows_against_the_other_nodes(whole, survey):
    machine = two_ports_a_gpu()
    del machine.nics[3]
    assert judge_nodes(LAYER, whole, survey(machine), whole).verdict == "inconclusive"


def test_a_gpu_with_both_ports_down_rejects_though_its_neighbour_has_two(survey):
    node = survey(two_ports_a_gpu(down=(2, 3)))
    assert node.judgement(LAYER).verdict == "reject"
    assert node.results(LAYER)["nics-distance"].outcome == "fail"


def test_a_second_port_that_dies_in_the_run_rejects(whole, survey):
    node = whole.ending_as(survey(two_ports_a_gpu(down=(5,))))
    assert node.judgement(LAYER).verdict == "reject"
    assert node.results(LAYER)["nics-errors"].statement.startswith(
        "at the end of the run, the GPUs had lost 1 rail: mlx5_5"
    )
    assert node.judgement(counting(4)).verdict == "accept"


STORAGE = {
    "far": {},
    "far, same model": {"model": Nic.model},
    "on GPU 0's switch": {"slot": Slot(0, 0x4F, (0, 2))},
    "on GPU 0's switch, same model": {"slot": Slot(0, 0x4F, (0, 2)), "model": Nic.model},
}


@pytest.mark.parametrize("storage", STORAGE.values(), ids=STORAGE)
@pytest.mark.parametrize("fault", [DOWN, {"rate": "200 Gb/sec (2X NDR)"}], ids=["down", "slow"])
def test_a_storage_port_does_not_stand_in_for_a_dead_rail(survey, storage, fault):
    machine = with_fast_storage(**storage)
    healthy = survey(machine)
    assert healthy.judgement(LAYER).verdict == healthy.judgement(counting(8)).verdict == "accept"
    machine.nics[3] = replace(machine.nics[3], **fault)
    node = survey(machine)
    assert node.outcomes(counting(8)) == {"nics-count": "fail", "nics-distance": "fail", "nics-errors": "error"}
    [finding] = node.judgement(LAYER).findings
    assert (finding.kind, "mlx5_5:1 (" in finding.message) == ("node", True)


def test_front_end_ports_do_not_stand_in_when_every_rail_is_down(survey):
    machine = two_ports_a_gpu()
    for index, nic in enumerate(machine.nics):
        if index % 2:
            nic.model, nic.slot = STORAGE_MODEL, nic.slot._replace(ports=(1,))
        else:
            nic.state, nic.link_layer = DOWN["state"], "InfiniBand"
    node = survey(machine)
    assert node.judgement(LAYER).verdict == "reject"
    assert node.judgement(LAYER.replace("{", "{link_layer: RoCE, ")).verdict == "accept"


@pytest.mark.parametrize("change", [{"model": "MT_0000000970"}, {"link_layer": "Ethernet"}], ids=str)
def test_a_dead_rail_need_not_look_like_the_others(survey, change):
    machine = with_fast_storage()
    machine.nics[3] = replace(machine.nics[3], **DOWN, **change)
    assert survey(machine).judgement(LAYER).verdict == "reject"


def test_one_more_cable_on_one_of_two_nodes_does_not_fail_the_other(halved, survey):
    assert judge_nodes(LAYER, survey(two_ports_a_gpu(down=(3, 5, 7))), halved).verdict == "inconclusive"


def test_nor_does_it_where_the_tree_is_hidden(survey):
    machine = hidden_tree(with_fast_storage())
    healthy = survey(machine)
    machine.nics[3] = replace(machine.nics[3], **DOWN)
    node = survey(machine)
    assert [each.judgement(LAYER).verdict for each in (healthy, node)] == ["accept", "inconclusive"]
    assert judge_nodes(LAYER, healthy, node).verdict == "reject"


def test_nor_for_a_rail_that_has_left_the_bus(survey):
    machine = with_fast_storage()
    del machine.nics[3]
    assert set(survey(machine).outcomes(counting(8)).values()) == {"error"}


def test_a_replaced_card_of_another_model_is_a_rail_like_the_rest(survey):
    machine = with_fast_storage()
    machine.nics[3].model = "MT_0000000970"
    assert survey(machine).judgement(LAYER).verdict == "accept"


def test_front_end_ports_as_near_as_the_rails_may_be_down(survey):
    """On a Grace host every card is behind a host bridge, so only the model tells them apart."""
    machine = two_ports_a_gpu(ports=(1,))
    for nic in machine.nics[1::2]:
        nic.model = STORAGE_MODEL
    machine.nics[1], machine.nics[5] = (replace(machine.nics[index], **DOWN) for index in (1, 5))
    assert survey(machine).judgement(LAYER).verdict == "accept"


def test_rails_that_the_job_cannot_open_neither_pass_nor_blame_the_node(survey):
    for closed in (range(10), [3]):
        machine = with_fast_storage()
        for index in closed:
            machine.nics[index].is_given = False
        judgement = survey(machine).judgement(counting(8).replace("errors: 0", "errors: 0, mtu: 4096 B"))
        assert (judgement.verdict, judgement.findings) == ("inconclusive", [])
        for result in judgement.results:
            assert (result.outcome, "mlx5_5:1" in result.statement) == ("error", True), result.message
            assert "--device=/dev/infiniband" in result.advice


def test_a_storage_port_that_the_job_was_not_given_is_no_alarm(survey):
    machine = with_fast_storage()
    machine.nics[8].is_given = False
    assert set(survey(machine).outcomes(counting(8)).values()) == {"pass"}


def test_a_port_that_is_down_fails_even_where_none_can_be_opened(survey):
    machine = scenarios.hgx_h100()
    machine.nics[3].state = "1: DOWN"
    for nic in machine.nics:
        nic.is_given = False
    assert survey(machine).judgement(counting(8)).verdict == "reject"
