"""One per device. It holds the device, its place in a group, and the probe that is being measured."""

import gc
import os
from collections.abc import Callable
from typing import Any

import torch

from .devices import open_device
from .devices.base import Device, NoPeerAccess
from .gpu_stress import strain
from .group import Group
from .network import reach
from .probes import make_probe
from .probes.base import Probe
from .probes.training import TrainingProbe
from .protocol import Message, look_up


class Worker:
    _device: Device
    _probe: Probe

    def __init__(self) -> None:
        self._group = Group()

    def handle(self, call: Message) -> object:
        methods: dict[str, Callable[..., object]] = {
            "open_device": self._open_device,
            "host_store": self._group.host_store,
            "reach": reach,
            "join": self._join,
            "leave": self._leave,
            "prepare": self._prepare,
            "sample": self._sample,
            "profile": self._profile,
            "finish": self._finish,
            "strain": self._strain,
        }
        return look_up(methods, call["method"], "method")(**call["arguments"])

    def _open_device(self, kind: str, rank: int, gpus: list[Message], env: dict[str, str] | None = None) -> Message:
        os.environ.update(env or {})
        self._device = open_device(kind, rank, gpus)
        return {"pid": os.getpid(), "torch": str(torch.__version__), **self._device.describe()}

    def _join(self, address: str, port: int, rank: int, size: int) -> None:
        self._device.before_group()
        self._group.join(self._device, address, port, rank, size)
        self._device.group_joined()

    def _leave(self) -> None:
        self._drop_probe()
        self._device.group_left()
        self._group.leave()

    def _prepare(self, probe: str, **parameters: Any) -> Message:
        """Set up, verify and warm up. Gives the faults found, or else a first idea of one operation's time."""
        self._drop_probe()
        try:
            self._probe = make_probe(probe, self._device, parameters)
        except NoPeerAccess as error:
            faults = dict.fromkeys(error.flows, "no peer access")
            return {"faults": faults, "fault_kind": "no_peer_access", "seconds": None}
        return {"faults": self._probe.verify(), "seconds": self._probe.warm_up()}

    def _sample(self, count: int, repeats: int) -> dict[str, list[float]]:
        return self._probe.sample(count, repeats)

    def _profile(self, count: int) -> Message:
        if not isinstance(self._probe, TrainingProbe):
            raise TypeError("only a training probe has a profile")
        return self._probe.profile(count)

    def _finish(self) -> Message:
        faults = self._probe.verify() if hasattr(self, "_probe") else {}
        self._drop_probe()
        return {"faults": faults, "channels": self._device.network_paths()}

    def _strain(self, rank: int, uuid: str, seconds: float) -> list[Message]:
        readings = strain(self._device, rank, uuid, seconds)
        self._device.release_memory()
        return readings

    def _drop_probe(self) -> None:
        # Graphs and DDP hold on to the communicator, and must go before the group does.
        if hasattr(self, "_probe"):
            if isinstance(self._probe, TrainingProbe):
                self._probe.close()
            del self._probe
            gc.collect()
            self._device.release_memory()
