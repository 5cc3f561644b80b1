"""RoCE bonds, ports in pods, and RDMA devices that carry no data."""

from dataclasses import replace

import pytest

from pytest_fabric.importers.formats.ibstat import IbstatReader
from pytest_fabric.judge.hardware.ports import fastest_ports
from tests.support.hardware import scenarios
from tests.support.hardware.parts import Member, Nic, Slot
from tests.support.hardware.surveying import survey_with
from tests.support.hardware.sysfs import write_files

HEALTHY = Member()
ROCE_200G = {"link_layer": "Ethernet", "rate": "200 Gb/sec (2X NDR)"}


def layer(gigabits):
    return f"nics: {{rate: {gigabits} Gb/s, distance: SYS, errors: 0}}, advisory: [nics.errors]"


def roce(**second):
    """Two GPUs with a 200G RoCE port each."""
    machine = scenarios.hgx_h100(gpus=2)
    machine.nics = [replace(machine.nics[0], **ROCE_200G), replace(machine.nics[1], **ROCE_200G, **second)]
    return machine


def bonded(last=HEALTHY, **both):
    machine = roce()
    for index, nic in enumerate(machine.nics):
        members = (Member(), last if index else Member())
        machine.nics[index] = replace(nic, name=f"mlx5_bond_{index}", members=members, **both)
    return machine


def test_a_bond_has_the_rate_of_its_members_together(survey):
    node = survey(bonded())
    assert set(node.outcomes(layer(400)).values()) == {"pass"}
    assert node.judgement(layer(401)).verdict == "reject"


@pytest.mark.parametrize("member", [Member(is_up=False), Member(state="backup")], ids=["no link", "left out by LACP"])
def test_a_bond_that_has_lost_a_member_rejects_at_either_rate(survey, member):
    node = survey(bonded(member))
    for gigabits in (200, 400):
        distance = node.results(layer(gigabits))["nics-distance"]
        assert distance.outcome == "fail"
        assert (
            "mlx5_bond_1:1 (ACTIVE, 200 Gb/s, Ethernet, bond member net-mlx5_bond_1-p1 is down)" in distance.statement
        )
    assert survey(bonded()).ending_as(node).judgement(layer(200)).verdict == "reject"


def test_a_standby_member_is_healthy_and_adds_no_rate(survey):
    node = survey(bonded(Member(state="backup"), bond_mode="active-backup 1"))
    assert [node.judgement(layer(gigabits)).verdict for gigabits in (200, 400)] == ["accept", "reject"]


def test_each_member_s_counters_are_watched(survey):
    result = survey(bonded()).ending_as(survey(bonded(Member(rx_crc_errors=4)))).judge("nics: {errors: 0}")
    assert result.statement.startswith("mlx5_bond_1:1 net-mlx5_bond_1-p1 rx_crc_errors rose by 4")


@pytest.mark.process
def test_a_member_that_has_its_own_rdma_device_adds_no_rate(tmp_path):
    variables = roce(members=(Member(), Member())).install(tmp_path)
    write_files(tmp_path / "sys/class/net/net-mlx5_1-p1/device/infiniband/mlx5_7", {})
    assert [port.rate for port in survey_with(variables, tmp_path).inventory.ports] == [25e9, 25e9]


@pytest.mark.process
def test_a_vlan_is_followed_down_to_its_bond(tmp_path):
    variables = bonded().install(tmp_path)
    write_files(tmp_path / "sys/class/infiniband/mlx5_bond_1/ports/1/gid_attrs/ndevs", {"0": "vlan7"})
    write_files(tmp_path / "sys/class/net/vlan7/lower_net-mlx5_bond_1", {})
    assert [port.rate for port in survey_with(variables, tmp_path).inventory.ports] == [50e9, 50e9]


def test_bonds_whose_members_are_not_shown_are_not_called_slow(survey):
    machine = bonded()
    for nic in machine.nics:
        nic.members = ()
    node = survey(machine)
    assert [node.judgement(layer(gigabits)).verdict for gigabits in (200, 400)] == ["accept", "inconclusive"]


def test_a_storage_bond_is_not_taken_for_the_fastest_kind_of_port(survey):
    machine = roce()
    machine.nics.append(Nic("mlx5_bond_0", scenarios.bus_id(0x22), Slot(0, 0x20), members=(Member(),) * 2, **ROCE_200G))
    assert fastest_ports(survey(machine).inventory.ports) == (25e9, 2, "Ethernet")


def test_a_pod_s_macvlan_has_a_guid_and_the_wire_s_counters(survey):
    node = survey(roce(macvlan_gid=12))
    assert node.inventory.ports[1].guid.startswith("0xa088c203")
    assert node.judge("nics: {errors: 0}").outcome == "pass"
    later = survey(roce(macvlan_gid=12, counters={"rx_icrc_encapsulated": 3}))
    assert (
        node.ending_as(later).judge("nics: {errors: 0}").statement.startswith("mlx5_1:1 rx_icrc_encapsulated rose by 3")
    )


def test_devices_that_carry_no_data_are_no_ports(survey):
    machine = scenarios.hgx_h100(gpus=1)
    rail = machine.nics[0]
    managing = [Nic(f"mlx5_{10 + number}", scenarios.bus_id(0x30, number), Slot(0, 0x2F)) for number in range(4)]
    managing[0].files = {"device/vpd": "VAMLX:MN=MLNX:SMDL=SW_MNG"}
    soft_roce = replace(rail, name="rxe0", link_layer="Ethernet", files={"parent": "eth0"})
    machine.nics = [rail, *managing, replace(rail, name="smi0", ports=4), soft_roce]
    assert [port.name for port in survey(machine).inventory.ports] == ["mlx5_0:1"]


def test_ibstat_s_subnet_management_device_is_left_out():
    def device(name):
        return [f"CA '{name}'", "CA type: MT4131", "Number of ports: 1", "Port 1:", "State: Active"]

    reader = IbstatReader()
    for number, line in enumerate([*device("mlx5_0"), "Rate: 800", "Link layer: InfiniBand", *device("smi0")]):
        reader.feed(number, line)
    [hardware] = reader.finish()
    assert [(port.name, port.model) for port in hardware.inventory.ports] == [("mlx5_0:1", "MT4131")]


@pytest.mark.parametrize(("root_port", "distance"), [("0x3420", None), ("0x352a", "NODE")])
def test_qemu_s_intel_root_port_is_not_believed(survey, root_port, distance):
    machine = replace(scenarios.pcie_only(), root_port_device=root_port)
    assert survey(machine).inventory.ports[0].distances[0] == distance
