"""The network between made-up nodes: who is where, how fast a message goes, and what NCCL would log of it."""

import json
import os
import re
import socket
from pathlib import Path

import torch.distributed as dist

from tests.support.cuda.node import Node


def nccl_error(warning):
    """As torch raises it: lines that say little, and then NCCL's last warning."""
    return dist.DistBackendError(f"NCCL error in: NCCLUtils.cpp:94, NCCL version 0.0.0\nLast error:\n{warning}")


class Network:
    def __init__(self, cuda):
        self._cuda, self._node = cuda, cuda.node
        self._path = self._rank = None
        self._members, self._connected = [], set()
        self._started = False
        self._communicators = 0
        self._was_finalized = False

    def open_communicator(self):
        node = self._node
        if not node.driver_runs(node.nccl_cuda or node.torch_cuda):
            raise nccl_error("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'")
        if not self._started:
            self._start_log()
        if os.environ.get("NCCL_NET", node.network).lower() not in (node.network.lower(), "socket"):
            raise nccl_error("Failed to initialize any NET plugin")
        if self._was_finalized and node.plugin_starts_once and node.transport != "Socket":
            node.transport, node.gpudirect = "Socket", False
            self._list_nics()
        self._communicators += 1
        self._log(f"Using network {node.network}")

    def close_communicator(self):
        """From 2.28 on, NCCL finalizes the network plugin with its last communicator."""
        self._communicators -= 1
        self._was_finalized |= self._communicators == 0

    def join(self, store, rank, size):
        """Each rank tells the others of its node, as it is at this moment."""
        self.open_communicator()
        place = None if self._cuda.chosen_gpu is None else self._cuda.places[self._cuda.chosen_gpu]
        store.set(f"stand-in/{rank}", json.dumps([vars(self._node), place]))
        told = [json.loads(store.get(f"stand-in/{each}")) for each in range(size)]
        self._members = [(Node(**node), place) for node, place in told]
        self._rank, self._connected = rank, set()

    def is_remote(self, rank):
        return self._members[rank][0].uuids != self._node.uuids

    def spans_nodes(self):
        return any(map(self.is_remote, range(len(self._members))))

    def seconds(self, source, destination, size):
        (sender, out), (receiver, into) = self._members[source], self._members[destination]
        return size / min(sender.rate(f"{out}>net"), receiver.rate(f"net>{into}"))

    def connect_ring(self):
        size = len(self._members)
        if size > 1:
            self.connect((self._rank - 1) % size, self._rank, index=0)
            self.connect(self._rank, (self._rank + 1) % size, index=0)

    def connect(self, source, destination, index=1):
        """As in NCCL, a connection is logged once, at its first use."""
        if source == destination or (source, destination, index) in self._connected:
            return
        self._connected.add((source, destination, index))
        node, sends = self._node, source == self._rank
        ends = " -> ".join(f"{rank}[{self._members[rank][1]}]" for rank in (source, destination))
        if node.transport != "MNNVL" and self.is_remote(destination if sends else source):
            device = self._nics().index(node.nic(self._members[self._rank][1]))
            path = f"NET/{node.network}/{device}{'/GDRDMA' * node.gpudirect}{'/Shared' * index}"
            self._log(f"Channel 00/{index} : {ends} [{'send' if sends else 'receive'}] via {path}")
        elif sends:
            self._log(f"Channel 00/{index} : {ends} via P2P/{'MNNVL' if node.transport == 'MNNVL' else 'CUMEM'}")

    def _nics(self):
        return sorted({self._node.nic(place) for place in range(len(self._node.uuids))})

    def _start_log(self):
        """NCCL reads its settings, and lists the NICs, once in a process's life."""
        self._started = True
        subsystems = os.environ.get("NCCL_DEBUG_SUBSYS", "INIT")
        has_init = bool(re.search("INIT|ALL", subsystems.upper())) != subsystems.startswith("^")
        if os.environ.get("NCCL_DEBUG") in ("INFO", "TRACE") and has_init and "NCCL_DEBUG_FILE" in os.environ:
            fields = {"%%": "%", "%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid())}
            self._path = Path(re.sub("%[%hp]", lambda field: fields[field[0]], os.environ["NCCL_DEBUG_FILE"]))
            self._path.write_text("")
        self._list_nics()

    def _list_nics(self):
        entries = [f" [{index}]{nic}" for index, nic in enumerate(self._nics())]
        if self._node.network == "IB":
            self._log(f"NET/IB : Using{''.join(f'{entry}/IB' for entry in entries)} [RO]; OOB lo:127.0.0.1<0>")
        elif self._node.network == "Socket":
            self._log(f"NET/Socket : Using{''.join(f'{entry}:127.0.0.1<0>' for entry in entries)}")

    def _log(self, message):
        if self._path:
            with self._path.open("a") as file:
                file.write(f"stand-in:{os.getpid()}:{os.getpid()} [{self._cuda.chosen_gpu}] NCCL INFO {message}\n")
