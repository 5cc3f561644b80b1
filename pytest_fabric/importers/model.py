"""The types that all formats share: what a reader returns, and the evidence that it is converted to.

Values are in bytes, seconds and bytes per second. A `line` counts from 1.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_fabric.checks.measurements import Measurement
from pytest_fabric.checks.scopes import Scope
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.importers.commands import Command

if TYPE_CHECKING:
    from pytest_fabric.importers.nodes import NodeNames


class Unreadable(Exception):
    """The text is in no known format, or is damaged at `line`."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Content(ABC):
    """One run of a benchmark, one job's log or one hardware dump, as a reader found it."""

    line: int
    """Where it starts in its file."""
    command: Command | None = field(default=None, kw_only=True)
    """The last command line above it in the file. It is set before `resolve_hosts` is called."""
    captions: Sequence[str] = field(default=(), kw_only=True, repr=False, compare=False)
    """Some lines above it that may mention its node. They may hold secrets, so they are never stored or shown."""

    @abstractmethod
    def add_to(self, file: "FileEvidence") -> None:
        """Converts it to evidence. Raises Unreadable if it cannot be used."""

    def resolve_hosts(self, prefix_host: str | None) -> None:  # noqa: B027 - not every tool's output is about a host
        """Called once after reading, with the host that pdsh or clush wrote before each line, if there is one."""

    def named_hosts(self) -> list[str]:
        """The hosts that the output or its prefix names."""
        return []

    def prompt_hosts(self) -> list[str]:
        """The hosts that only its command line names."""
        return [self.command.host] if self.command and self.command.host else []


@dataclass
class OneHostContent(Content):
    """Output that comes from one host and does not name it, so that only the prefix of its lines can."""

    host: str | None = field(default=None, kw_only=True)

    def resolve_hosts(self, prefix_host: str | None) -> None:
        self.host = prefix_host

    def named_hosts(self) -> list[str]:
        return [self.host] if self.host else []


@dataclass
class Hardware(Content):
    """What one tool shows of one node's hardware."""

    format: str
    inventory: Inventory
    notes: list[str] = field(default_factory=list)
    host: str | None = None
    has_last_line: bool = True
    """False for output that still looks whole when some devices are left out of it."""

    def resolve_hosts(self, prefix_host: str | None) -> None:
        self.host = prefix_host
        if not self.has_last_line and self.command and self.command.leaves_out_devices:
            self.inventory.gpus_observed = self.inventory.ports_observed = False
            self.notes.append(f"line {self.command.line}: this command may not show all of the node's devices")

    def named_hosts(self) -> list[str]:
        return [self.host] if self.host else []

    def add_to(self, file: "FileEvidence") -> None:
        # A job's script often runs nvidia-smi on one of its nodes. That must not stop the import of the job.
        node = file.node_if_known(self, self.host) if file.has_runs else file.node_of(self, self.host)
        for problem in self.inventory.lost_gpus:
            fault = records.HardwareFault(node=file.node_of_fault(self, self.host), tool="nvidia-smi", message=problem)
            file.add_fault(self.line, fault)
        if node:
            file.add_hardware(node, self)
            file.source.notes += self.notes
        elif any(map(_shows_damage, self.inventory.gpus)):
            file.add_undecided(self.line, "this output shows a GPU with errors, and not its node. Add --node=NAME")
        else:
            file.add_note(self.line, "no check uses this output, because it does not name its node. Add --node=NAME")


def _shows_damage(gpu: Gpu) -> bool:
    repairs = (gpu.channel_repair_pending, gpu.tpc_repair_pending, gpu.unrepairable_memory)
    memory = (gpu.ecc_errors, gpu.remap_pending, gpu.remap_failed, gpu.sram_threshold_exceeded, *repairs)
    return any((*memory, gpu.nvlinks_down, gpu.fabric and gpu.fabric.problem))


@dataclass(frozen=True)
class LoggedDevice:
    """A GPU that a benchmark lists."""

    host: str | None
    index: int
    """Its number on its host."""
    name: str | None
    bus_id: str | None
    pid: int | None = field(default=None, compare=False)

    def with_resolved_host(self, prefix_host: str | None = None) -> "LoggedDevice":
        """Drops the name `localhost`, which does not tell one node from another."""
        host = self.host or prefix_host
        return replace(self, host=None if host == "localhost" else host)


def gpus_by_node(devices: Sequence[LoggedDevice]) -> dict[str, list[Gpu]]:
    """Groups devices that all have a host."""
    by_node = defaultdict(list)
    for device in devices:
        by_node[device.host or ""].append(Gpu(name=device.name, bus_id=device.bus_id))
    return by_node


@dataclass
class LoggedTrial:
    """Figures from a tool's output, in the form of one trial of a live run."""

    measurement: Measurement
    nodes: tuple[str, ...]
    ranks: int
    """How many ranks ran on each node."""
    line: int
    flows: dict[str, list[float]] = field(default_factory=dict)
    """Each flow's samples, in seconds."""
    repeats: int = 1
    """How many operations each sample is the mean of."""
    fault: str | None = None
    """What shows that the data was wrong."""
    caveat: str | None = None
    """What a result should say about the limits of these figures."""
    problem: str | None = None
    """Why the trial has no figure."""
    is_waived: bool = False
    """Whether the tool itself chose not to run this test."""
    channels: dict[tuple[str, int], list[records.NcclChannel]] = field(default_factory=dict)
    """By node and local rank, the paths that NCCL logged to other nodes. Only the first trial of a run has them."""

    def start_record(self, number: int, wave: int, origin: str) -> records.TrialStart:
        return records.TrialStart(
            id=number, measurement=self.measurement, nodes=self.nodes, ranks=self.ranks, wave=wave, origin=origin
        )

    def outcome_records(self, number: int) -> Iterator[records.Record]:
        for (node, rank), channels in self.channels.items():
            yield records.Channels(id=number, node=node, rank=rank, channels=channels)
        faults = [self.fault] if self.fault else []
        for flow, seconds in self.flows.items():
            if seconds:
                yield records.Samples(id=number, flow=flow, look=1, repeats=self.repeats, seconds=seconds)
            yield records.FlowEnd(id=number, flow=flow, samples=len(seconds), faults=faults, caveat=self.caveat)
        if self.problem:
            yield records.TrialAbort(id=number, kind="waived" if self.is_waived else "log", message=self.problem)

    def extend(self, other: "LoggedTrial") -> None:
        """Adds the other's flows. The flows of one measurement may be spread over several tests, runs and files."""
        for flow, seconds in other.flows.items():
            self.flows.setdefault(flow, []).extend(seconds)
        self.fault, self.problem = self.fault or other.fault, self.problem or other.problem


def scope_of(nodes: tuple[str, ...]) -> Scope:
    return "node" if len(nodes) == 1 else "pairs" if len(nodes) == 2 else "cluster"


def caveat_of(*parts: str | None) -> str | None:
    return "; ".join(filter(None, parts)) or None


@dataclass(frozen=True)
class ImportOptions:
    """What the user says about logs that do not show it."""

    op: str | None = None
    node: str | None = None
    ranks_per_node: int | None = None


@dataclass
class FileEvidence:
    """All that one file adds to an import. Each `Content` of the file fills it in, and `assemble` reads it."""

    path: Path
    source: records.Source
    node_names: "NodeNames"
    options: ImportOptions
    has_runs: bool
    """Whether the file holds anything but hardware dumps."""
    nodes: set[str] = field(default_factory=set)
    waves: list[list[LoggedTrial]] = field(default_factory=list)
    """Complete trials, with one list for each run of the tool."""
    partial_trials: list[LoggedTrial] = field(default_factory=list)
    """Trials with only some of their flows. Those of one measurement on the same nodes are joined, across files."""
    jobs: list[Callable[[tuple[str, ...]], LoggedTrial]] = field(default_factory=list)
    """A job's log does not name its nodes. Each of these makes the job's trial from all the nodes of the import."""
    hardware: list[tuple[str, Hardware]] = field(default_factory=list)
    variables: list[dict[str, str]] = field(default_factory=list)
    """The environment variables that each run is shown to have had."""
    faults: list[records.HardwareFault] = field(default_factory=list)
    operations: set[str] = field(default_factory=set)
    """The collective of each run of nccl-tests."""
    against_op: list[Unreadable] = field(default_factory=list)
    """For each run that was not read as --op, the error to raise if no run at all is."""

    def add_run(self, format_name: str, line: int, problem: str | None, variables: dict[str, str]) -> None:
        """Every run of a benchmark or job calls this first. `problem` says why the run did not finish."""
        self.add_format(format_name)
        self.variables.append(variables)
        if problem:
            self.add_note(line, problem)

    def add_hardware(self, node: str, hardware: Hardware) -> None:
        self.add_format(hardware.format)
        self.hardware.append((node, hardware))
        self.nodes.add(node)

    def add_note(self, line: int, text: str) -> None:
        self.source.notes.append(f"line {line}: {text}")

    def add_fault(self, line: int, fault: records.HardwareFault) -> None:
        """Records a fault that a node's own hardware or diagnostic reported. It rejects the import."""
        self.faults.append(fault.model_copy(update={"origin": f"{self.path}:{line}"}))
        if fault.node:
            self.nodes.add(fault.node)
        self.add_note(line, f"{fault.node or 'on a node that it does not name'}: {fault.message}")

    def add_undecided(self, line: int, text: str) -> None:
        """Records something that may be a fault. It prevents a pass and blames no node."""
        self.source.undecided.append(f"line {line}: {text}")
        self.add_note(line, text)

    def add_run_without_nodes(self, line: int, problem: str | None) -> None:
        """Records a run that failed before its list of devices was complete. It prevents a pass and blames no node."""
        self.source.unplaced.append(f"line {line}: {problem or 'the run has no figure'}")

    def node_of(self, content: Content, host: str | None) -> str:
        """Returns the node of output that is about one node. `host` is the name that the output gives, if any."""
        if host:
            return self.node_names.canonical(host)
        prompt_host = content.command.host if content.command else None
        return self.node_names.one_node(self.path, content.line, prompt_host, content.captions)

    def node_if_known(self, content: Content, host: str | None) -> str | None:
        """Like `node_of`, but returns None if the output could be from any of several nodes."""
        try:
            return self.node_of(content, host)
        except Unreadable:
            return None

    def node_of_fault(self, content: Content, host: str | None) -> str | None:
        """A fault rejects the import anyway, so a prompt's host may add a node that no other output names."""
        node = self.node_if_known(content, host)
        if node is None and content.command and content.command.host:
            return self.node_names.prompts_node(content.command.host, content.captions)
        return node

    def placed(self, content: Content, devices: Sequence[LoggedDevice]) -> list[LoggedDevice]:
        """Returns the devices with the name of its node as each one's host."""
        nodes = {host: self.node_of(content, host) for host in {device.host for device in devices}}
        return [replace(device, host=nodes[device.host]) for device in devices]

    def add_format(self, name: str) -> None:
        if name not in self.source.formats:
            self.source.formats.append(name)
