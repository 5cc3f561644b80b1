"""A worker's membership of one process group. Each group has its own TCPStore for the rendezvous."""

import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from .devices.base import Device
from .network import family_of

# The agent's deadlines must expire before this one, because NCCL answers a time-out by killing the process.
TIMEOUT = timedelta(hours=2)


class GroupMembership:
    def __init__(self) -> None:
        self._store: dist.TCPStore | None = None

    def host_store(self, address: str) -> int:
        """Open the store on a free port of that address, and return the port."""
        # Left to itself, TCPStore listens on every interface. Only its older backend takes a socket in torch 2.4.
        listener = socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
        port: int = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,
        )
        return port

    def join(self, device: Device, address: str, port: int, rank: int, size: int) -> None:
        device.require_backend()
        if self._store is None or self._store.port != port:
            self._store = dist.TCPStore(address, port, is_master=False, timeout=TIMEOUT, use_libuv=False)
        excepthook = sys.excepthook
        # device_id is left out: in torch 2.7.0 it selects NCCL's non-blocking mode, which hangs at random.
        dist.init_process_group(device.backend, store=self._store, rank=rank, world_size=size, timeout=TIMEOUT)
        sys.excepthook = excepthook  # torch wraps it once more for every group, and never unwraps it.
        ones = torch.ones(1, device=device.torch_device)
        dist.all_reduce(ones)  # NCCL connects on first use.
        if (total := ones.item()) != size:
            raise RuntimeError(f"the group should have {size} ranks, but a one from each adds up to {total:g}")

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
        self._store = None
