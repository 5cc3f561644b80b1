"""Finds which of a node's RDMA ports are its GPUs' rails, whether or not they work.

Nothing on a port says what it is for, and a port with no cable reads the same as one whose link has died. But the rails
of a node are alike: cards of one model and link layer, equally near to their GPUs. So the rails are taken to be the
best such group, and a port that is down matters only if it belongs to that group and would give a GPU one more port.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_fabric.checks.topology import closeness
from pytest_fabric.evidence.inventory import Port
from pytest_fabric.judge.hardware.ports import closed_ports

_SAME_SWITCH = closeness("PXB")
"""NCCL takes PIX and PXB as equally near."""
_UNKNOWN = closeness("SYS") - 1


class _Kind(NamedTuple):
    nearness: int
    """The `closeness` of the port to its nearest GPU."""
    link_layer: str | None
    model: str | None


def _nearness(distance: str | None) -> int:
    return _UNKNOWN if distance is None else min(closeness(distance), _SAME_SWITCH)


def _kind_of(port: Port) -> _Kind:
    return _Kind(max(map(_nearness, port.distances)), port.link_layer, port.model)


def count_physical(ports: Sequence[Port]) -> int:
    return len({port.physical for port in ports})


@dataclass(frozen=True)
class Rails:
    gpus: int
    nearness: int
    working: list[Port]
    closed: list[Port]
    """The rails that work, but that the job cannot open."""
    dead: list[Port]
    """The rails that are down or too slow."""
    farther: list[Port]
    """Working cards of the rails' model that lie farther from the GPUs."""

    @property
    def per_gpu(self) -> int:
        """The number of rails for each GPU.

        It is rounded down, because a storage card or two can be of the rails' model and share a switch with a GPU.
        """
        return max(1, count_physical(self.working + self.closed + self.dead) // self.gpus)

    @property
    def are_on_gpu_switches(self) -> bool:
        return self.nearness == _SAME_SWITCH

    def serving(self, ports: Sequence[Port], per_gpu: int | None = None) -> int:
        """Returns how many of those ports serve a GPU, if each GPU takes at most `per_gpu` of the ports near it."""
        # Imported here: it would add a tenth of a second to every run.
        from scipy.optimize import linear_sum_assignment

        if not ports:
            return 0
        is_near = {port.physical: [_nearness(each) >= self.nearness for each in port.distances] for port in ports}
        table = np.tile(list(is_near.values()), per_gpu or self.per_gpu)
        return int(table[linear_sum_assignment(table, maximize=True)].sum())

    def lack_closed_ports(self) -> bool:
        """Whether the GPUs would have more ports if the job could open them all."""
        return bool(self.closed) and self.serving(self.working + self.closed) > self.serving(self.working)


def find_rails(
    ports: Sequence[Port], gpus: int, is_fit: Callable[[Port], bool | None], link_layer: str | None = None
) -> Rails | None:
    """Returns the rails, or None if there is no GPU or no candidate port.

    `link_layer` is that of the rails, if it is known.
    """
    if not gpus:
        return None
    kinds: dict[_Kind, list[Port]] = defaultdict(list)
    for port in ports:
        kinds[_kind_of(port)].append(port)
    fit = {kind: [port for port in members if is_fit(port)] for kind, members in kinds.items()}

    def likelihood(kind: _Kind) -> tuple[float, ...]:
        size, rate = count_physical(kinds[kind]), sum(port.rate or 0 for port in fit[kind])
        return min(size, gpus), kind.nearness, kind.link_layer == "InfiniBand", rate, size

    def could_all_be_down(kind: _Kind) -> bool:
        return count_physical(kinds[kind]) >= gpus and link_layer in (None, kind.link_layer)

    best = max((kind for kind in kinds if fit[kind] or could_all_be_down(kind)), key=likelihood, default=None)
    if best is None:
        return None
    alive, members = fit[best], kinds[best]
    if count_physical(members) < gpus:
        # A card that was replaced can be of another model, and a port that is down can show another link layer.
        alive = [port for kind in kinds if kind._replace(model=best.model) == best for port in fit[kind]]
        if best.nearness == _SAME_SWITCH:
            members = [port for kind in kinds if kind.nearness == best.nearness for port in kinds[kind]]
    closed, living = closed_ports(alive), {port.physical for port in alive}
    same_model = [kind for kind in kinds if best.model and kind._replace(nearness=best.nearness) == best]
    return Rails(
        gpus,
        best.nearness,
        working=[port for port in alive if port.can_open is not False],
        closed=closed,
        dead=[port for port in members if is_fit(port) is False and port.physical not in living],
        farther=[port for kind in same_model if kind != best for port in fit[kind]],
    )
