"""Writes the part of /sys that describes a node's GPUs and RDMA devices."""

import os

_NVIDIA, _MELLANOX = "0x10de", "0x15b3"
_3D_CONTROLLER, _INFINIBAND_CONTROLLER, _PCI_BRIDGE, _OTHER_BRIDGE = "0x030200", "0x020700", "0x060400", "0x068000"


def write_sysfs(machine, root):
    tree = _Tree(root, machine.cpus, machine.root_port_vendor)
    for gpu in machine.gpus:
        tree.add_device(gpu.bus_id, gpu.slot, _NVIDIA, _3D_CONTROLLER)
    for bus_id, slot in machine.nvswitches.items():
        tree.add_device(bus_id, slot, _NVIDIA, _OTHER_BRIDGE)
    for nic in machine.nics:
        tree.add_nic(nic)
    last = len(machine.cpus) - 1
    write_files(root / "devices/system/node", {"online": f"0-{last}" if last else "0"})


def write_files(folder, contents):
    """A file whose content is None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        if content is not None:
            (folder / name).write_text(f"{content}\n")


def _link(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    target.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(os.path.relpath(target, link.parent))


class _Tree:
    def __init__(self, root, cpus, root_port_vendor):
        self._root, self._cpus, self._root_port_vendor = root, cpus, root_port_vendor
        self._bridges = {}

    def add_device(self, bus_id, slot, vendor, kind):
        folder = self._parent(slot) / bus_id
        cpus = self._cpus[slot.numa] if slot.numa >= 0 else ",".join(self._cpus)
        write_files(folder, {"vendor": vendor, "class": kind, "numa_node": slot.numa, "local_cpulist": cpus})
        _link(self._root / "bus/pci/devices" / bus_id, folder)
        return folder

    def add_nic(self, nic):
        if nic.bus_id is None:
            folder = self._root / "devices/virtual/infiniband" / nic.name
        else:
            device = self.add_device(nic.bus_id, nic.slot, _MELLANOX, _INFINIBAND_CONTROLLER)
            if nic.subfunction is not None:
                device /= f"mlx5_core.sf.{nic.subfunction}"
            folder = device / "infiniband" / nic.name
            _link(folder / "device", device)
            _link(device / "driver", self._root / "bus/pci/drivers" / nic.driver)
            if nic.physical_function:
                _link(device / "physfn", device.parent / nic.physical_function)
        for port in range(1, nic.ports + 1):
            write_files(folder / f"ports/{port}", {"state": nic.state, "rate": nic.rate, "link_layer": nic.link_layer})
        _link(self._root / "class/infiniband" / nic.name, folder)

    def _parent(self, slot):
        """A switch takes two levels of the path: its upstream port, then a downstream port."""
        folder = self._root / f"devices/pci0000:{slot.host_bridge:02x}"
        for depth, port in enumerate(slot.ports):
            if depth:
                folder /= self._bridge(folder, "upstream")
            folder /= self._bridge(folder, port)
            if not depth:
                write_files(folder, {"vendor": self._root_port_vendor, "class": _PCI_BRIDGE})
                _link(self._root / "bus/pci/devices" / folder.name, folder)
        return folder

    def _bridge(self, parent, port):
        return self._bridges.setdefault((parent, port), f"0000:{len(self._bridges):02x}:1f.0")
