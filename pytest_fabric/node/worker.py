"""One per device. It holds the device, its place in a group, and the probe that is being measured."""

import gc
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .devices.base import Device, NoPeerAccess
from .devices.cpu import CpuDevice
from .devices.cuda import CudaDevice
from .devices.nccl_logging import NcclLogFile
from .group import Group
from .nccl_log import Channel, NcclLog
from .network import reach
from .probes.base import Probe
from .probes.collectives import CollectiveProbe
from .probes.copies import CopyProbe
from .probes.training import TrainingProbe
from .protocol import Message
from .strain import strain


class Worker:
    _device: Device
    _probe: Probe
    _node: str

    def __init__(self) -> None:
        self._group = Group()
        self._log = NcclLog()
        self._log_file: NcclLogFile | None = None
        self._own_node: set[int] = set()
        """The group's ranks on this node. Empty outside an NCCL group."""
        self._spans_nodes = False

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
        return methods[call["method"]](**call["arguments"])

    def _open_device(self, kind: str, rank: int, gpus: list[Message], env: dict[str, str] | None = None) -> Message:
        os.environ.update(env or {})
        if kind == "cuda":
            self._log_file = NcclLogFile()
            self._device = CudaDevice(rank, gpus)
            # Host names can repeat. Pretend nodes share one GPU, and NCCL tells them apart by this variable.
            self._node = gpus[0]["uuid"] + os.environ.get("NCCL_HOSTID", "")
        else:
            self._device = CpuDevice(rank)
        return {"pid": os.getpid(), "torch": str(torch.__version__), **self._device.describe()}

    def _join(self, address: str, port: int, rank: int, size: int) -> None:
        self._read_log()
        self._log.forget_connections()
        self._group.join(self._device, address, port, rank, size)
        if self._log_file:
            self._own_node = self._group.ranks_sharing(self._device, self._node)
            self._spans_nodes = len(self._own_node) < size

    def _leave(self) -> None:
        self._drop_probe()
        self._own_node, self._spans_nodes = set(), False
        self._group.leave()

    def _prepare(self, probe: str, **parameters: Any) -> Message:
        """Set up, verify and warm up. Gives the faults found, or else a first idea of one operation's time."""
        probes: dict[str, Callable[..., Probe]] = {
            "copy": CopyProbe,
            "message": partial(CopyProbe, between_nodes=True),
            "collective": partial(CollectiveProbe, between_nodes=self._spans_nodes),
            "training": TrainingProbe,
        }
        self._drop_probe()
        try:
            self._probe = probes[probe](self._device, **parameters)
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
        return {"faults": faults, "channels": self._channels()}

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

    def _channels(self) -> list[Channel]:
        self._read_log()
        return self._log.channels(self._own_node) if self._own_node else []

    def _read_log(self) -> None:
        if self._log_file:
            self._log.feed(self._log_file.read())
