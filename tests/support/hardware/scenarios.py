"""Nodes to test on. Names, sizes and wiring follow what nvidia-smi printed on real ones; the PCI trees are made up."""

import uuid

import pynvml

from tests.support.hardware.machine import Machine
from tests.support.hardware.parts import BLACKWELL_ERRORS, EVERY_CALL, INACTIVE, SWITCH, Fabric, Gpu, Link, Nic, Slot

_H100_BUSES = (0x53, 0x64, 0x75, 0x86, 0x97, 0xA8, 0xB9, 0xCA)
_RAIL_NAMES = ("mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5", "mlx5_6", "mlx5_7", "mlx5_8", "mlx5_9")
_CUBE_MESH = {
    1: [(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)],
    2: [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)],
}
"""The pairs that are joined by one link, and by two."""
HEALTHY_FABRIC = 0b10_10_10_10
"""As captured on a GB200: `false` for a recovery from a timeout, an unhealthy route, a route recovery and degrading."""


def bus_id(bus, function=0):
    return f"0000:{bus:02x}:00.{function}"


def new_gpu(name, bus, slot, mebibytes, generation):
    identity = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, bus_id(bus))}"
    return Gpu(name, identity, bus_id(bus), slot, mebibytes, (generation, 16), (generation, 16))


def hgx_h100(gpus=8):
    """Each GPU shares a PCIe switch with a 400G InfiniBand port. Of two storage ports, one is slow and one is down."""
    machine = Machine([], nvswitches={bus_id(0x07 + index): Slot(0, 0x01, (0, index)) for index in range(4)})
    for index, (bus, nic_name) in enumerate(zip(_H100_BUSES, _RAIL_NAMES, strict=True)):
        machine.nics.append(Nic(nic_name, bus_id(bus + 1), Slot(index // 4, bus - 4, (0, 1))))
        if index < gpus:
            gpu = new_gpu("NVIDIA H100 80GB HBM3", bus, Slot(index // 4, bus - 4, (0, 0)), 81559, 5)
            gpu.links, gpu.mig = [Link(SWITCH) for _ in range(18)], (0, 0)
            gpu.fabric = Fabric()
            machine.gpus.append(gpu)
    storage = Slot(0, 0x20)
    machine.nics += [
        Nic("mlx5_2", bus_id(0x22), storage, rate="200 Gb/sec (2X NDR)", link_layer="Ethernet"),
        Nic("mlx5_3", bus_id(0x22, 1), storage, state="1: DOWN"),
    ]
    return machine


def gb200(clique=2):
    """One tray of a rack. Its NVSwitches are in other trays, and its GPUs' memory shows as the host's."""
    machine = Machine([], gibibytes=478, gpu_numa_gibibytes=4 * 184, driver="580.173.02")
    for index in range(4):
        gpu = new_gpu("NVIDIA GB200", 0x29 + 0x20 * index, Slot(index // 2, 0x28 + 0x20 * index), 189471, 5)
        gpu.links, gpu.mig, gpu.c2c = [Link(SWITCH, megabytes=50000) for _ in range(18)], (0, 0), [1] * 5
        gpu.fabric = Fabric(cluster="00000001000000000000000000000001", clique=clique, health=HEALTHY_FABRIC)
        gpu.error_fields, gpu.compute_capability = BLACKWELL_ERRORS, (10, 0)
        machine.gpus.append(gpu)
    return machine


def dgx1_v100():
    """A hybrid cube mesh, where some pairs have no NVLink. Two GPUs and one port share each PCIe switch."""
    machine = Machine([], cpus=("0-19,40-59", "20-39,60-79"))
    for index in range(8):
        slot = Slot(index // 4, 0x80 * (index // 4), (index // 2, index % 2))
        gpu = new_gpu("Tesla V100-SXM2-32GB", 0x06 + 0x20 * index, slot, 32768, 3)
        gpu.has_link_state_field, gpu.error_fields, gpu.remapped_rows = False, (), None
        gpu.compute_capability = (7, 0)
        gpu.sram_threshold_exceeded = gpu.repairs = gpu.unrepairable_memory = None
        machine.gpus.append(gpu)
        if index % 2:
            slot = slot._replace(ports=(index // 2, 2))
            machine.nics.append(Nic(f"mlx5_{index // 2}", bus_id(0x07 + 0x20 * index), slot, "100 Gb/sec (4X EDR)"))
    for count, pairs in _CUBE_MESH.items():
        for pair in pairs:
            for near, far in (pair, pair[::-1]):
                machine.gpus[near].links += [Link(machine.gpus[far].bus_id) for _ in range(count)]
    return machine


def pcie_only():
    """Four GPUs on host bridges of their own, and a card with two ports on each of two sockets."""
    machine = Machine([], cpus=("0-31", "32-63"), driver="595.91.07")
    for index in range(4):
        bus, numa = 0x30 + 0x20 * index, index // 2
        machine.gpus.append(new_gpu("NVIDIA L40S", bus, Slot(numa, bus - 1), 46068, 4))
        machine.nics.append(Nic(f"mlx5_{index}", bus_id(0xC1 + 2 * numa, index % 2), Slot(numa, 0xC0 + 2 * numa)))
    return machine


def dead_link(gpu=3, link=7):
    machine = hgx_h100()
    machine.gpus[gpu].links[link].state = INACTIVE
    return machine


def lost_gpu(gpu=5):
    """It has fallen off the bus. NVML still counts it, and sysfs still lists it."""
    machine = hgx_h100()
    machine.gpus[gpu].failures[EVERY_CALL] = pynvml.NVML_ERROR_GPU_IS_LOST
    return machine


def older_driver(machine=None):
    """The library lacks the calls that tell a link's far end by kind, read fields, or know of MIG."""
    machine = machine or hgx_h100()
    machine.absent_symbols = {"nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetFieldValues", "nvmlDeviceGetMigMode"}
    return machine


def dead_driver():
    machine = hgx_h100()
    machine.failures["Init"] = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    return machine


def no_gpu():
    return Machine([], failures={"Init": pynvml.NVML_ERROR_DRIVER_NOT_LOADED})
