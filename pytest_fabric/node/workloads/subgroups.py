"""The subgroups and meshes of one probe, which are destroyed when the probe ends."""

from itertools import count
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from ..group import TIMEOUT

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_mesh_numbers = count()


class Subgroups:
    """Every rank must make the same calls, in the same order."""

    def __init__(self, torch_device: torch.device) -> None:
        self._torch_device = torch_device
        self._groups: list[dist.ProcessGroup] = []
        self._meshes: list[DeviceMesh] = []

    def consecutive(self, size: int) -> dist.ProcessGroup:
        """Split the ranks into blocks of `size` consecutive ranks, and return this rank's block."""
        return self._create_groups(
            [list(range(first, first + size)) for first in range(0, dist.get_world_size(), size)]
        )

    def replicas(self, size: int) -> dist.ProcessGroup | None:
        """Return the ranks that have this rank's position in each such block, or None if there is only one block."""
        ranks = dist.get_world_size()
        return self._create_groups([list(range(place, ranks, size)) for place in range(size)]) if size < ranks else None

    def mesh(self, size: int) -> "DeviceMesh":
        from torch.distributed.device_mesh import DeviceMesh

        # DTensor's caches take equal meshes for the same, and would hand back one whose group has ended.
        names = (f"mesh{next(_mesh_numbers)}",)
        self._meshes.append(
            DeviceMesh.from_group(self.consecutive(size), self._torch_device.type, mesh_dim_names=names)
        )
        return self._meshes[-1]

    def close(self) -> None:
        while self._meshes:
            # Those caches also keep the mesh, and through it the group's sockets and threads.
            getattr(self._meshes.pop(), "_pg_registry", {}).clear()
        while self._groups:
            dist.destroy_process_group(self._groups.pop())

    def _create_groups(self, partition: list[list[int]]) -> dist.ProcessGroup:
        if len(partition) == 1:
            assert dist.group.WORLD is not None
            return dist.group.WORLD
        for ranks in partition:
            group = dist.new_group(ranks, timeout=TIMEOUT)
            if dist.get_rank() in ranks:
                self._groups.append(group)
        # NCCL connects on first use, which needs every member. A pipeline's first message has only two.
        ones = torch.ones(1, device=self._torch_device)
        dist.all_reduce(ones, group=self._groups[-1])
        ones.item()
        return self._groups[-1]
