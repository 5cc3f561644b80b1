"""Topology checks on RDMA ports. Storage and front-end ports, which can be down or slow by design, are ignored."""

import numpy as np

from pytest_fabric.checks.checks import Check
from pytest_fabric.checks.fields import PCI_DISTANCES
from pytest_fabric.checks.topology import Nics, closeness
from pytest_fabric.evidence.inventory import Inventory, Port
from pytest_fabric.judge.hardware.observed import gpu_label, not_observable
from pytest_fabric.judge.hardware.ports import closed_ports, describe, qualifies, why_ports_are_unseen
from pytest_fabric.judge.hardware.rails import Rails, count_physical, find_rails
from pytest_fabric.judge.results import Result
from pytest_fabric.text import counted, listing

GIVE_RDMA_DEVICES = (
    "give the job the files in /dev/infiniband. For Docker, add `--device=/dev/infiniband`; on Kubernetes, request "
    "the RDMA device plugin's resource for every port. `ibv_devinfo -l` lists the devices that can be opened."
)


def _is_usable(port: Port, expected: Nics) -> bool | None:
    """Whether the port counts, or None if that is unknown.

    A port that the job cannot open is unknown, so it neither passes a check nor fails one.
    """
    is_fit = qualifies(port, expected)
    return None if is_fit and port.can_open is False else is_fit


def _kind(expected: Nics) -> str:
    rate = f" of at least {expected.rate.text}" if expected.rate else ""
    return f"active {expected.link_layer or 'RDMA'} ports{rate}"


def rails_of(expected: Nics, inventory: Inventory) -> Rails | None:
    ports = [port for port in inventory.ports if _is_within_reach(port, expected)]
    return find_rails(ports, len(inventory.gpus), lambda port: qualifies(port, expected), expected.link_layer)


def ports_promised(expected: Nics, inventory: Inventory) -> int:
    """Returns how many ports the thresholds require: `count`, or one for each GPU if `distance` is set."""
    return max(expected.count or 0, len(inventory.gpus) if expected.distance else 0)


def cannot_be_opened(check: Check, ports: list[Port]) -> Result:
    statement = f"not observable: the job cannot open {listing([port.name for port in ports])}"
    return Result(check, "error", statement, advice=GIVE_RDMA_DEVICES, is_own_setup=True)


def _closed(expected: Nics, inventory: Inventory) -> list[Port]:
    return [port for port in closed_ports(inventory.ports) if qualifies(port, expected)]


def _with_unseen_bonds(check: Check, expected: Nics, inventory: Inventory) -> Result | None:
    """Returns an error if the ports may be bonds whose full rate is hidden.

    ibstat, and a pod that cannot see a bond's interfaces, give the rate of only one member.
    """
    bonds = [
        port
        for port in inventory.ports
        if "_bond_" in port.name and not port.members and qualifies(port, expected.model_copy(update={"rate": None}))
    ]
    if len(bonds) < ports_promised(expected, inventory) or any(qualifies(port, expected) for port in inventory.ports):
        return None
    return not_observable(check, f"the members of these bonds are not shown, and the rate is of one: {describe(bonds)}")


def _is_within_reach(port: Port, expected: Nics) -> bool:
    """Whether the port may be within `distance` of some GPU.

    One that is not serves storage or the front end, however fast it is.
    """
    if not (expected.distance and port.distances):
        return True
    return any(each is None or closeness(each) >= closeness(expected.distance) for each in port.distances)


def ports_that_count(expected: Nics, inventory: Inventory) -> list[Port]:
    return [port for port in inventory.ports if _is_usable(port, expected) and _is_within_reach(port, expected)]


def without_ports(check: Check, expected: Nics, inventory: Inventory) -> Result | None:
    """Returns the error for a limit on every counted port, if there is no such port or it is unknown which count."""
    unsure = [port for port in inventory.ports if qualifies(port, expected) is None]
    if reason := why_ports_are_unseen(inventory):
        return not_observable(check, reason)
    if names := [port.name for port in unsure if _is_within_reach(port, expected)]:
        return not_observable(check, f"the state, rate or link layer of {listing(names)} is not given")
    ports = ports_that_count(expected, inventory)
    closed = [port for port in _closed(expected, inventory) if _is_within_reach(port, expected)]
    # A pod is often given the rails and not the storage ports, so closed ports matter only if the rest are too few.
    if closed and not 0 < ports_promised(expected, inventory) <= count_physical(ports):
        return cannot_be_opened(check, closed)
    return None if ports else not_observable(check, f"there are no {_kind(expected)}")


def judge_port_mtu(check: Check, expected: Nics, inventory: Inventory) -> Result:
    assert expected.mtu
    ports = ports_that_count(expected, inventory)
    mtus = {port.name: port.mtu for port in ports if port.mtu}
    small = [f"{name} has an MTU of {mtu} B" for name, mtu in mtus.items() if mtu < expected.mtu.value]
    if not small and (error := without_ports(check, expected, inventory)):
        return error
    if not small and (unknown := [port.name for port in ports if not port.mtu]):
        return not_observable(check, f"the MTU of {listing(unknown)} takes libibverbs and /dev/infiniband to read")
    least = min(mtus.values())
    found = listing(small) or f"the smallest MTU on {counted(len(ports), 'port')} is {least} B"
    statement = f"{found}; required at least {expected.mtu.text}"
    hint = "see active_mtu in `ibv_devinfo`. For RoCE, the network interface's MTU must be about 100 bytes larger."
    return Result(check, "fail" if small else "pass", statement, advice=hint, measured=f"{least} B", value=least)


def judge_port_count(check: Check, expected: Nics, inventory: Inventory) -> Result:
    least = expected.count or 0
    found = len({port.physical for port in inventory.ports if _is_usable(port, expected)})
    possible = len({port.physical for port in inventory.ports if _is_usable(port, expected) is not False})
    if found < least and (reason := why_ports_are_unseen(inventory)):
        return not_observable(check, reason)
    if found < least <= possible and (closed := _closed(expected, inventory)):
        return cannot_be_opened(check, closed)
    if found < least and (error := _with_unseen_bonds(check, expected, inventory)):
        return error
    if found < least <= possible:
        unknown = counted(possible - found, "port")
        return not_observable(check, f"the state, rate or link layer of {unknown} is not given")
    statement = f"{_kind(expected)}: {found}; required at least {least}"
    others = [port for port in inventory.ports if not qualifies(port, expected)]
    if found < least and others:
        statement += f". Not counted: {describe(others)}"
    if found < least and (closed := _closed(expected, inventory)):
        statement += f". With the {count_physical(closed)} that the job cannot open, there are still too few"
    hint = "see `ibstat`; in a container, check that /sys/class/infiniband shows the devices."
    return Result(check, "pass" if found >= least else "fail", statement, advice=hint, measured=str(found), value=found)


def judge_port_distance(check: Check, expected: Nics, inventory: Inventory) -> Result:
    limit = expected.distance or ""
    for distance in PCI_DISTANCES[: PCI_DISTANCES.index(limit) + 1]:
        if not _gpus_left_out(expected, distance, inventory):
            statement = f"every GPU has its own port within {distance}; required {limit} or nearer"
            return Result(check, "pass", statement, measured=distance, value=distance)
    if reason := why_ports_are_unseen(inventory):
        return not_observable(check, reason)
    surely_left_out = _gpus_left_out(expected, limit, inventory, trust_unknown=True)
    if not surely_left_out and (closed := _closed(expected, inventory)):
        return cannot_be_opened(check, closed)
    if error := _with_unseen_bonds(check, expected, inventory):
        return error
    if not surely_left_out:
        return not_observable(check, "the PCIe tree, or the ports' state, is not shown")
    left_out = [gpu_label(index, inventory.gpus[index]) for index in surely_left_out]
    reached = next((each for each in PCI_DISTANCES if not _gpus_left_out(expected, each, inventory)), "none")
    statement = (
        f"among the {_kind(expected)}, none is left for {listing(left_out)}; required one per GPU, {limit} or nearer"
    )
    rails = rails_of(expected, inventory)
    if unfit := rails.dead if rails else inventory.ports:
        statement += f". Not counted: {describe(unfit)}"
    hint = "see the NIC columns of `nvidia-smi topo -m`. PIX and PXB are equally near to NCCL."
    return Result(check, "fail", statement, advice=hint, measured=reached, value=reached)


def _gpus_left_out(expected: Nics, limit: str, inventory: Inventory, *, trust_unknown: bool = False) -> list[int]:
    """Returns the GPUs that have no port of their own within `limit`.

    Two ports can be equally near two GPUs, so this needs a bipartite matching.
    """
    # Imported here: it would add a tenth of a second to every run.
    from scipy.optimize import linear_sum_assignment

    columns = {physical: column for column, physical in enumerate({port.physical: 0 for port in inventory.ports})}
    # One more match outweighs any gain in nearness. Nearness only makes sure that the GPU left out is the one whose
    # port is gone.
    match_worth = len(PCI_DISTANCES) * len(inventory.gpus)
    worth = np.zeros((len(inventory.gpus), len(columns)), dtype=int)
    for port in inventory.ports:
        is_usable = _is_usable(port, expected)
        if is_usable or (is_usable is None and trust_unknown):
            for gpu, distance in enumerate(port.distances):
                # Even if the PCIe tree is hidden, no port is farther than SYS.
                if closeness(distance or (limit if trust_unknown else "SYS")) >= closeness(limit):
                    worth[gpu, columns[port.physical]] = match_worth + closeness(distance or limit)
    matches = zip(*linear_sum_assignment(worth, maximize=True), strict=True)
    served = {gpu for gpu, column in matches if worth[gpu, column]}
    return [gpu for gpu in range(len(inventory.gpus)) if gpu not in served]
