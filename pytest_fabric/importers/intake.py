"""What one file adds to an import: figures, hardware and nodes, and notes on what was read but not used."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.importers.contents import (
    WAIVED,
    CollectiveRun,
    Content,
    CopyRun,
    Hardware,
    LoggedDevice,
    PerftestRun,
    StepLog,
    Unreadable,
)
from pytest_fabric.importers.logged import Figures
from pytest_fabric.importers.logged_collectives import NCCL_TESTS, collective_figures, fitting_operations
from pytest_fabric.importers.logged_copies import NVBANDWIDTH, copy_figures, is_used
from pytest_fabric.importers.logged_messages import PERFTEST, direction_of, perftest_figures
from pytest_fabric.importers.naming import Naming
from pytest_fabric.importers.reading import ReadFile
from pytest_fabric.text import counted, listing


class Intake:
    """Raises Unreadable."""

    def __init__(self, path: Path, file: ReadFile, naming: Naming, op: str | None) -> None:
        self.path, self._naming, self._op = path, naming, op
        self.source = records.Source(path=str(path), sha256=file.sha256, size=file.size, formats=[], notes=file.notes)
        self.nodes: set[str] = set()
        self.collectives: list[list[Figures]] = []
        """By run."""
        self.flows: list[Figures] = []
        """Of copies and messages, where one trial may take several tests and files."""
        self.step_logs: list[StepLog] = []
        self.hardware: list[tuple[str, Hardware]] = []
        self.variables: list[dict[str, str]] = []
        """By run."""
        self.source.formats = list(dict.fromkeys(map(self._take, file.contents)))
        self.nodes.update(node for node, _ in self.hardware)

    def _take(self, content: Content) -> str:
        """Gives its format."""
        if isinstance(content, Hardware):
            self.hardware.append((content.host or self._naming.node(self.path, content.line), content))
            self.source.notes += content.notes
            return content.format
        self.variables.append(content.variables if isinstance(content, CollectiveRun) else {})
        if content.problem:
            self._note(content, content.problem)
        if isinstance(content, CollectiveRun):
            self._take_collective(content)
            return NCCL_TESTS
        if isinstance(content, CopyRun):
            self._take_copies(content)
            return NVBANDWIDTH
        if isinstance(content, PerftestRun):
            self._take_perftest(content)
            return PERFTEST
        self.step_logs.append(content)
        self.nodes.update(self._naming.given(self.path))
        return content.format

    def _note(self, content: Content, text: str) -> None:
        self.source.notes.append(f"line {content.line}: {text}")

    def _set_aside(self, run: CollectiveRun | CopyRun) -> None:
        """Its list of devices may be cut short, so it cannot be laid at any node's door."""
        self.source.unplaced.append(f"line {run.line}: {run.problem or 'the run has no figure'}")

    def _unnamed(self, devices: Sequence[LoggedDevice], line: int) -> str:
        return "" if all(device.host for device in devices) else self._naming.node(self.path, line)

    def _take_collective(self, run: CollectiveRun) -> None:
        if not (run.rows or run.has_heading):
            self._set_aside(run)
            return
        op = run.op or self._op
        if op is None:
            fitting = " or ".join(f"--op={each}" for each in fitting_operations(run)) if run.ranks and run.rows else ""
            raise Unreadable(f"the log does not name its collective. Add {fitting or '--op=OP'}", run.line)
        if op not in OPERATIONS:
            self._note(run, f"no check can name {op}")
        unnamed = self._unnamed(run.ranks, run.line)
        self.collectives.append(list(collective_figures(run, op, unnamed)))
        for node, gpus in _gpus_by_node(run.ranks, unnamed).items():
            inventory = Inventory(gpus=gpus, gpus_observed=False, ports_observed=False, nccl=run.nccl)
            self.hardware.append((node, Hardware(run.line, NCCL_TESTS, inventory)))

    def _take_copies(self, run: CopyRun) -> None:
        if not (run.matrices or run.without_figures or run.wrong_data):
            self._set_aside(run)
            return
        if not run.devices:
            raise Unreadable("the run lists no devices", run.line)
        unnamed = self._unnamed(run.devices, run.line)
        self.flows += copy_figures(run, unnamed)
        by_node = _gpus_by_node(run.devices, unnamed)
        for node, gpus in by_node.items():
            # Alone on a node it uses every GPU. Elsewhere the launcher chose them.
            inventory = Inventory(gpus=gpus, gpus_observed=len(by_node) == 1, ports_observed=False, driver=run.driver)
            self.hardware.append((node, Hardware(run.line, NVBANDWIDTH, inventory)))
        if others := [test for test in dict.fromkeys(each.test for each in run.matrices) if not is_used(test)]:
            self._note(run, f"no check uses {counted(len(others), 'test')}: {listing(others)}")
        for test, why in run.without_figures.items():
            if is_used(test) or why != WAIVED:
                self._note(run, f"{test} has no figure: {why}")
        if len(by_node) > 1:
            self._note(run, "no check uses the copies between nodes")

    def _take_perftest(self, run: PerftestRun) -> None:
        if run.is_loopback:
            client = server = run.host or self._naming.node(self.path, run.line)
            self._note(run, "no check uses a run with both ends on one machine")
        else:
            client, server = self._naming.ends(self.path, run.line)
        if direction_of(run) != "one":
            self._note(run, "no check uses perftest's latency, or its sum of two directions")
        self.nodes |= {client, server}
        self.flows += perftest_figures(run, client, server)


def _gpus_by_node(devices: Sequence[LoggedDevice], unnamed: str) -> dict[str, list[Gpu]]:
    by_node = defaultdict(list)
    for device in devices:
        by_node[device.host or unnamed].append(Gpu(name=device.name, bus_id=device.bus_id))
    return by_node
