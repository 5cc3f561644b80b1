"""A worker's place in one measured group. Each group meets on a store of its own."""

import socket
from datetime import timedelta

import torch.distributed as dist

from .devices.base import Device
from .network import family_of

# Only a backstop. The agent's deadlines come first, because NCCL answers a time-out by killing the process.
_TIMEOUT = timedelta(hours=2)


class Group:
    def __init__(self) -> None:
        self._store: dist.TCPStore | None = None

    def host_store(self, address: str) -> int:
        """Open the store on a free port of that address, and give the port."""
        # Left to itself, TCPStore listens on every interface. Only its older backend takes a socket in torch 2.4.
        listener = socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
        port: int = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,
        )
        return port

    def join(self, device: Device, address: str, port: int, rank: int, size: int) -> None:
        if self._store is None:
            self._store = dist.TCPStore(address, port, is_master=False, timeout=_TIMEOUT, use_libuv=False)
        # No device_id: in torch 2.7.0 it selects NCCL's non-blocking mode, which hangs at random.
        dist.init_process_group(device.backend, store=self._store, rank=rank, world_size=size, timeout=_TIMEOUT)
        device.barrier()  # NCCL connects on first use.

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
        self._store = None
