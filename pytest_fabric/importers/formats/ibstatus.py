"""The output of `ibstatus`, which prints each port's files in /sys/class/infiniband."""

import re
from dataclasses import dataclass, field

from pytest_fabric.evidence.inventory import Inventory, Port
from pytest_fabric.importers.formats.base import Format, Reader, TextOutput
from pytest_fabric.importers.model import Content, Hardware, Unreadable

NAME = "ibstatus"

_OPENING = r"\s*Infiniband device '"
_HEADING = re.compile(rf"{_OPENING}([^'\s:]+)' port (\d{{1,3}}) status:")
_FACT = re.compile(r"\s*(default gid|base lid|sm lid|state|phys state|rate|link_layer):\s*(.*?)\s*$")
_STATE = re.compile(r"\d: (DOWN|INIT|ARMED|ACTIVE|ACTIVE_DEFER)")
_RATE = re.compile(r"([0-9]{1,5}(?:\.[0-9]{1,3})?) Gb/sec")
_GID = re.compile(r"(?:[0-9a-f]{4}:){4}((?:[0-9a-f]{4}:){3}[0-9a-f]{4})")
_LINK_LAYERS = {"InfiniBand": "InfiniBand", "IB": "InfiniBand", "Ethernet": "Ethernet"}
_CARRIES_NO_DATA = re.compile(r"smi\d+|(?:rxe|siw)\w*").fullmatch


@dataclass
class _Dump:
    line: int
    ports: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    """By device and port number."""
    is_shortened: bool = False


class IbstatusReader(Reader):
    def __init__(self, notes: list[str] | None = None) -> None:
        super().__init__(notes)
        self._dumps: list[_Dump] = []
        self._facts: dict[str, str] | None = None

    def feed(self, number: int, line: str, is_whole: bool = True) -> bool:
        if "Infiniband device" in line and (heading := _HEADING.match(line)):
            if not self._dumps or (heading[1], heading[2]) in self._dumps[-1].ports:
                self._dumps.append(_Dump(number))
            self._facts = self._dumps[-1].ports[heading[1], heading[2]] = {}
            return True
        if self._facts is None or not line.strip():
            return False
        if not (fact := _FACT.match(line)):
            if "link_layer" in self._facts:
                self._facts = None
            return False
        if fact[1] in self._facts:
            raise Unreadable(
                f"a second `{fact[1]}` in one ibstatus entry: lines are missing, or nodes are mixed", number
            )
        self._facts[fact[1]] = fact[2]
        return True

    def feed_omission(self, number: int) -> None:
        self._dumps[-1].is_shortened = True

    def finish(self) -> list[Content]:
        return [_hardware(dump) for dump in self._dumps]


def _hardware(dump: _Dump) -> Hardware:
    ports, notes = [], []
    for (device, number), facts in dump.ports.items():
        if _CARRIES_NO_DATA(device):
            notes.append(f"{device} is not counted: it is not RDMA hardware that carries data")
        else:
            ports.append(_port(device, number, facts))
    is_whole = not dump.is_shortened and all(port.state and "rate" in dump.ports[_key(port)] for port in ports)
    if not is_whole:
        notes.append("some entries of ibstatus are cut off, so the node may have more ports")
    inventory = Inventory(ports=ports, gpus_observed=False, ports_observed=is_whole)
    return Hardware(dump.line, NAME, inventory, notes, has_last_line=False)


def _key(port: Port) -> tuple[str, str]:
    device, _, number = port.name.partition(":")
    return device, number


def _port(device: str, number: str, facts: dict[str, str]) -> Port:
    state, gigabits = _STATE.fullmatch(facts.get("state", "")), _RATE.match(facts.get("rate", ""))
    link_layer = _LINK_LAYERS.get(facts.get("link_layer", ""))
    # On InfiniBand the second half of the default GID is the port's GUID.
    gid = _GID.fullmatch(facts.get("default gid", "")) if link_layer == "InfiniBand" else None
    return Port(
        name=f"{device}:{number}",
        physical=f"{device}/{number}",
        guid=f"0x{gid[1].replace(':', '')}" if gid and gid[1].strip("0:") else None,
        state=state[1] if state else None,
        rate=float(gigabits[1]) * 1e9 / 8 if gigabits else None,
        link_layer=link_layer,
    )


FORMAT = Format("ibstatus", text=TextOutput(IbstatusReader, _OPENING))
