"""An RDMA port's error and traffic counters. Each link layer keeps them in another place."""

from pathlib import Path
from typing import Any

from . import netdevs, sysfs

_INFINIBAND_ERRORS = ("symbol_error", "link_downed", "link_error_recovery", "port_rcv_errors", "port_xmit_discards")
_WORD = 4


def counters(port: Path, link_layer: str | None, interfaces: list[Path]) -> dict[str, Any]:
    """`interfaces` are those that carry a RoCE port's traffic."""
    if link_layer == "EFA":
        # Older kernels keep them with the device.
        folder = port / "hw_counters" if sysfs.entries(port / "hw_counters") else port.parents[1] / "hw_counters"
        errors, traffic, unit = {"rx_drops": folder / "rx_drops"}, [folder / "tx_bytes", folder / "rx_bytes"], 1
    else:
        errors = {name: port / "counters" / name for name in _INFINIBAND_ERRORS}
        traffic, unit = [port / "counters/port_xmit_data", port / "counters/port_rcv_data"], _WORD
    if link_layer == "Ethernet":
        errors = _ethernet_errors(port, interfaces)
    moved = [sysfs.number(file) for file in traffic]
    return {
        "errors": {name: sysfs.number(file) for name, file in errors.items()},
        "traffic": None if None in moved else unit * sum(filter(None, moved)),
    }


def _ethernet_errors(port: Path, interfaces: list[Path]) -> dict[str, Path]:
    """The InfiniBand counters are there too, but the link is the network interface's."""
    errors = {}
    for interface in interfaces:
        # A macvlan loses its carrier with the wire, but never sees a damaged frame. The port's own CRC counter does.
        is_stacked = netdevs.is_stacked(interface)
        damaged = port / "hw_counters/rx_icrc_encapsulated" if is_stacked else interface / "statistics/rx_crc_errors"
        for file in (interface / "carrier_down_count", damaged):
            errors[f"{interface.name} {file.name}" if len(interfaces) > 1 else file.name] = file
    return errors
