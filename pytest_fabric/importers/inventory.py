"""Merges what several tools show of one node into one inventory."""

from collections import Counter
from collections.abc import Sequence

from pytest_fabric.checks.profiles import model_of
from pytest_fabric.evidence.inventory import Gpu, Inventory, Port
from pytest_fabric.importers.formats import ibstat, nvidia_smi_topo, nvidia_smi_xml
from pytest_fabric.importers.formats.nvbandwidth.run import NAME as NVBANDWIDTH
from pytest_fabric.importers.model import Hardware, Unreadable

_COMMANDS = {
    nvidia_smi_xml.NAME: "`nvidia-smi -q -x`",
    nvidia_smi_topo.NAME: "`nvidia-smi topo -m`",
    ibstat.NAME: "`ibstat`",
}
_LISTS_EVERY_GPU = (nvidia_smi_xml.NAME, nvidia_smi_topo.NAME, NVBANDWIDTH)


def merge(parts: Sequence[Hardware]) -> Inventory:
    """Raises Unreadable if the parts contradict each other, and so cannot be from one machine."""
    xml, matrix, stat = (_single_dump(parts, kind) for kind in (nvidia_smi_xml.NAME, nvidia_smi_topo.NAME, ibstat.NAME))
    with_gpus = [part for part in parts if part.inventory.gpus or part.format == nvidia_smi_xml.NAME]
    whole = [part for part in with_gpus if _lists_every_gpu(part)]
    count = _gpu_count(whole, with_gpus)
    _check_models([part for part in with_gpus if part.format != nvidia_smi_topo.NAME])
    benchmarks = [part.inventory for part in with_gpus if part.format not in _COMMANDS]
    facts = (xml or Inventory()).model_dump(exclude={"gpus", "gpu_links", "p2p", "ports"})
    facts |= {
        "gpus": xml.gpus if xml else _gpus_of_benchmarks(benchmarks, count, needs_pci_order=matrix is not None),
        "gpus_observed": bool(whole) or any(each.gpus_observed and len(each.gpus) == count for each in benchmarks),
        # The matrix and the XML number the GPUs in the same order.
        "gpu_links": matrix.gpu_links if matrix else [],
        "ports": _ports(matrix.ports if matrix else [], stat.ports if stat else []),
    }
    # If the matrix has a NIC that ibstat lacks, then ibstat's list is incomplete.
    facts["ports_observed"] = stat is not None and stat.ports_observed and len(facts["ports"]) == len(stat.ports)
    # Software may change between runs on one machine. If the parts disagree, the version is unknown.
    for key in ("driver", "cuda", "nccl"):
        versions = {getattr(part.inventory, key) for part in parts} - {None}
        facts[key] = versions.pop() if len(versions) == 1 else None
    return Inventory.model_validate(facts)


def _name(part: Hardware) -> str:
    return _COMMANDS.get(part.format, part.format)


def _contradiction(what: str) -> Unreadable:
    return Unreadable(
        f"{what}, so they are not of one machine at one time. Import them separately, or name their nodes"
    )


def _single_dump(parts: Sequence[Hardware], kind: str) -> Inventory | None:
    dumps = [part.inventory for part in parts if part.format == kind]
    if any(dump != dumps[0] for dump in dumps):
        uuids = {tuple(gpu.uuid for gpu in dump.gpus) for dump in dumps}
        how = "show different GPUs" if len(uuids) > 1 else "differ"
        raise _contradiction(f"two dumps of {_COMMANDS[kind]} {how}")
    return dumps[0] if dumps else None


def _lists_every_gpu(part: Hardware) -> bool:
    """A run of nccl-tests lists only the GPUs that it was given, which may be one of the node's eight."""
    return part.format in _LISTS_EVERY_GPU and part.inventory.gpus_observed


def _gpu_count(whole: Sequence[Hardware], with_gpus: Sequence[Hardware]) -> int:
    most = max(with_gpus, key=lambda part: len(part.inventory.gpus), default=None)
    if most is None:
        return 0
    count = len(most.inventory.gpus)
    for part in whole:
        if len(part.inventory.gpus) != count:
            raise _contradiction(f"{_name(most)} shows {count} GPUs and {_name(part)} shows {len(part.inventory.gpus)}")
    return count


def _models(gpus: Sequence[Gpu]) -> Counter[str]:
    return Counter(model_of(gpu.name) for gpu in gpus if gpu.name)


def _check_models(parts: Sequence[Hardware]) -> None:
    """Compares GPU models and not bus ids, which logs shorten or omit, and which change in a virtual machine."""
    if not parts:
        return
    most = max(parts, key=lambda part: _models(part.inventory.gpus).total())
    known = _models(most.inventory.gpus)
    unnamed = max(len(part.inventory.gpus) for part in parts) - known.total()
    for part in parts:
        if (others := _models(part.inventory.gpus) - known).total() > unnamed:
            raise _contradiction(f"{_name(most)} shows {' and '.join(known)} and {_name(part)} shows {min(others)}")


def _gpus_of_benchmarks(benchmarks: Sequence[Inventory], count: int, *, needs_pci_order: bool) -> list[Gpu]:
    lists = [each.gpus for each in benchmarks if len(each.gpus) == count]
    gpus = max(lists, key=lambda gpus: sum(bool(gpu.name) + bool(gpu.bus_id) for gpu in gpus), default=None)
    if gpus is None:
        return [Gpu() for _ in range(count)]
    if not needs_pci_order:
        return gpus
    # The matrix is in PCI order and a benchmark in CUDA's, so only bus ids can match them.
    addresses = [_address(gpu.bus_id) for gpu in gpus]
    if all(addresses) and len(set(addresses)) == count:
        return sorted(gpus, key=lambda gpu: _address(gpu.bus_id))
    names = {gpu.name for gpu in gpus}
    return [Gpu(name=gpus[0].name if len(names) == 1 else None) for _ in gpus]


def _address(bus_id: str | None) -> tuple[int, ...]:
    """The PCI domain, bus and device. It is empty without the domain, as a bus number alone does not give the order."""
    try:
        numbers = tuple(int(part, 16) for part in (bus_id or "").partition(".")[0].split(":"))
    except ValueError:
        return ()
    return numbers if len(numbers) == 3 else ()


def _ports(nics: Sequence[Port], ports: Sequence[Port]) -> list[Port]:
    distances = {nic.name: nic.distances for nic in nics}
    devices = [port.name.rpartition(":")[0] for port in ports]
    named = [nic.name for nic in nics if not nvidia_smi_topo.is_alias(nic.name)]
    if ports and nics and len(named) == len(nics) and not distances.keys() & set(devices):
        raise _contradiction(f"`nvidia-smi topo -m` shows {named[0]} and `ibstat` {devices[0]}, and no NIC is in both")
    joined = [
        port.model_copy(update={"distances": distances.get(device, [])})
        for port, device in zip(ports, devices, strict=True)
    ]
    return joined + [nic for nic in nics if nic.name not in devices]
