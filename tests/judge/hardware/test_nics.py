"""RDMA ports, and their distance to the GPUs."""

from dataclasses import replace

import pytest

from tests.support.hardware import scenarios
from tests.support.hardware.parts import Nic, Slot

FABRIC = "rate: 400 Gb/s, link_layer: InfiniBand"
QEMU = "0x1b36"


def test_storage_ports_that_are_slow_or_down_are_no_alarm(h100):
    count, distance = h100.results(f"nics: {{count: 8, {FABRIC}, distance: PXB}}").values()
    assert (count.outcome, count.value) == ("pass", 8)
    assert (distance.outcome, distance.value, distance.limit) == ("pass", "PIX", "PXB")


@pytest.mark.parametrize(
    ("selection", "found"),
    [
        ("", 9),
        ("rate: 200 Gb/s", 9),
        ("rate: 201 Gb/s", 8),
        ("rate: 50 GB/s", 8),
        ("rate: 401 Gb/s", 0),
        ("link_layer: InfiniBand", 8),
        ("link_layer: RoCE", 1),
        ("link_layer: EFA", 0),
    ],
)
def test_rate_and_link_layer_say_which_ports_count(h100, selection, found):
    result = h100.judge(f"nics: {{count: 8, {selection}}}")
    assert (result.outcome, result.value) == ("pass" if found >= 8 else "fail", found)


@pytest.mark.parametrize(
    ("change", "described"),
    [
        ({"state": "2: INIT"}, "mlx5_5:1 (INIT, 400 Gb/s, InfiniBand)"),
        ({"rate": "2.5 Gb/sec (1X SDR)"}, "mlx5_5:1 (ACTIVE, 2.5 Gb/s, InfiniBand)"),
        ({"link_layer": "Ethernet"}, "mlx5_5:1 (ACTIVE, 400 Gb/s, Ethernet)"),
    ],
)
def test_a_bad_rail_names_its_port_and_its_gpu(survey, change, described):
    machine = scenarios.hgx_h100()
    machine.nics[3] = replace(machine.nics[3], **change)
    count, distance = survey(machine).results(f"nics: {{count: 8, {FABRIC}, distance: PXB}}").values()
    assert (count.outcome, count.value) == ("fail", 7)
    assert count.statement.startswith("active InfiniBand ports of at least 400 Gb/s: 7; required at least 8")
    assert described in count.statement
    assert distance.outcome == "fail"
    assert "none is left for GPU 3 (0000:86:00.0); required one per GPU, PXB or nearer" in distance.statement


def test_the_gpu_that_is_left_out_is_the_one_whose_port_is_down(survey):
    machine = scenarios.hgx_h100()
    machine.nics[1].state = "1: DOWN"
    result = survey(machine).judge(f"nics: {{{FABRIC}, distance: SYS}}")
    assert result.outcome == "fail"
    assert "none is left for GPU 1 (0000:64:00.0);" in result.statement


@pytest.mark.parametrize("change", [{"state": None}, {"rate": None}, {"link_layer": "Unknown"}])
def test_a_port_that_cannot_be_read_is_neither_counted_nor_blamed(survey, change):
    machine = scenarios.hgx_h100()
    machine.nics[0] = replace(machine.nics[0], **change)
    node = survey(machine)
    assert node.outcomes(f"nics: {{count: 8, {FABRIC}, distance: PXB}}") == {
        "nics-count": "error",
        "nics-distance": "error",
    }
    assert [node.judge(f"nics: {{count: {count}, {FABRIC}}}").outcome for count in (7, 9)] == ["pass", "fail"]


def test_efa_is_known_by_its_driver(survey):
    machine = scenarios.hgx_h100()
    machine.nics = [
        replace(nic, name=f"rdmap{index}s0", driver="efa", link_layer="Unknown", rate="100 Gb/sec (4X EDR)")
        for index, nic in enumerate(machine.nics[:8])
    ]
    node = survey(machine)
    assert node.judgement("nics: {count: 8, rate: 100 Gb/s, link_layer: EFA, distance: PIX}").verdict == "accept"
    assert node.judge("nics: {count: 1, link_layer: InfiniBand}").outcome == "fail"


@pytest.mark.parametrize("kind", ["virtual function", "subfunction"])
def test_functions_of_one_port_count_once(survey, kind):
    machine = scenarios.hgx_h100(gpus=2)
    card = machine.nics[0]
    if kind == "subfunction":
        function = replace(card, name="mlx5_20", subfunction=1)
    else:
        function = replace(card, name="mlx5_20", bus_id=card.bus_id[:-1] + "2", physical_function=card.bus_id)
    machine.nics = [card, function]
    node = survey(machine)
    assert [port.distances for port in node.inventory.ports] == [["PIX", "NODE"]] * 2
    count, distance = node.results("nics: {count: 2, distance: SYS}").values()
    assert (count.outcome, count.value, distance.outcome) == ("fail", 1, "fail")


def test_both_ports_of_one_device_count_and_a_device_in_software_does_not(survey):
    machine = scenarios.hgx_h100(gpus=1)
    machine.nics = [replace(machine.nics[0], ports=2), Nic("rxe0", None, Slot(0, 0), link_layer="Ethernet")]
    node = survey(machine)
    assert [port.name for port in node.inventory.ports] == ["mlx5_0:1", "mlx5_0:2"]
    assert node.judge("nics: {count: 3}").value == 2


def test_two_gpus_cannot_share_their_nearest_port(dgx1):
    result = dgx1.judge("nics: {distance: PIX}")
    assert (result.outcome, result.value) == ("fail", "none")
    assert result.statement.count("(0000:") == 4


def test_ports_that_are_equally_near_two_gpus_are_matched_one_to_one(pcie_only):
    assert pcie_only.judge("nics: {distance: NODE}").outcome == "pass"
    result = pcie_only.judge("nics: {distance: PHB}")
    assert (result.outcome, result.value) == ("fail", "NODE")


def test_a_gpu_gives_up_its_nearest_port_where_that_serves_both(survey):
    machine = scenarios.hgx_h100(gpus=2)
    first, second = machine.gpus
    first.slot, second.slot = Slot(0, 0x10, (0, 0, 0)), Slot(0, 0x10, (0, 1, 0))
    machine.nics = [
        replace(machine.nics[0], slot=Slot(0, 0x10, (0, 0, 1))),
        replace(machine.nics[1], slot=Slot(0, 0x10, (1,))),
    ]
    node = survey(machine)
    assert [port.distances for port in node.inventory.ports] == [["PIX", "PXB"], ["PHB", "PHB"]]
    # Now the second GPU can use only the port that is nearest to the first.
    node.inventory.ports[1].distances = ["PXB", "PHB"]
    result = node.judge("nics: {distance: PXB}")
    assert (result.outcome, result.value) == ("pass", "PXB")


def virtual_machine(ports_of):
    machine = scenarios.hgx_h100()
    machine.root_port_vendor = QEMU
    for index, device in enumerate(machine.gpus + machine.nics):
        device.slot = Slot(-1, 0, ports_of(index))
    return machine


@pytest.mark.parametrize("ports_of", [lambda index: (), lambda index: (index,)], ids=["flat", "a root port each"])
def test_a_tree_that_a_hypervisor_made_up_is_not_observable(survey, ports_of):
    node = survey(virtual_machine(ports_of))
    for limit in ("PXB", "PHB"):
        result = node.judge(f"nics: {{distance: {limit}}}")
        assert result.outcome == "error"
        assert result.statement.startswith("not observable: the PCIe tree")
    limits = "nics: {count: 8, distance: PXB}"
    assert node.judgement(limits).verdict == "inconclusive"
    assert node.judgement(f"{limits}, advisory: [nics.distance]").verdict == "accept"


def test_too_few_ports_fail_in_any_tree_and_blame_only_as_many_gpus(survey):
    machine = virtual_machine(lambda index: ())
    machine.nics = machine.nics[:7]
    result = survey(machine).judge("nics: {distance: PXB}")
    assert (result.outcome, result.statement.count("(0000:")) == ("fail", 1)


def test_switches_that_a_hypervisor_passes_on_are_believed(survey):
    machine = scenarios.hgx_h100()
    machine.root_port_vendor = QEMU
    assert survey(machine).judge("nics: {distance: PIX}").outcome == "pass"


@pytest.mark.parametrize(("cpus", "distance"), [(("0-63",), "NODE"), (("0-31", "32-63"), None)])
def test_without_numa_numbers_only_one_socket_gives_a_distance(survey, cpus, distance):
    machine = scenarios.pcie_only()
    machine.cpus = cpus
    for device in machine.gpus + machine.nics:
        device.slot = device.slot._replace(numa=-1)
    assert survey(machine).inventory.ports[0].distances == [distance] * 4


@pytest.mark.parametrize(("has_sysfs", "outcome"), [(True, "fail"), (False, "error")])
def test_no_ports_fail_unless_sysfs_hides_the_gpus_too(survey, has_sysfs, outcome):
    machine = scenarios.hgx_h100()
    machine.nics, machine.has_sysfs = [], has_sysfs
    outcomes = survey(machine).outcomes("gpus: {count: 8}, nics: {count: 8, distance: PXB}")
    assert outcomes == {"gpus-count": "pass", "nics-count": outcome, "nics-distance": outcome}
