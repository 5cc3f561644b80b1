"""Files from other tools, put together as the evidence of one run."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from pytest_fabric import __version__
from pytest_fabric.checks.entries import OPERATIONS
from pytest_fabric.errors import InputError
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.importers.formats.nccl_tests.run import NCCL_TESTS, collective_figures, fitting_operations
from pytest_fabric.importers.formats.nvbandwidth.run import NVBANDWIDTH, copy_figures, is_used
from pytest_fabric.importers.formats.perftest import PERFTEST, direction_of, perftest_figures
from pytest_fabric.importers.inventory import merge
from pytest_fabric.importers.model import (
    WAIVED,
    CollectiveRun,
    Content,
    CopyRun,
    Figures,
    Hardware,
    LoggedDevice,
    PerftestRun,
    StepLog,
    Unreadable,
    step_figures,
)
from pytest_fabric.importers.naming import Naming, forget_localhost, hosts_in
from pytest_fabric.importers.reading import ReadFile, read_file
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


_MAX_PROBLEMS_SHOWN = 20
_Run = list[tuple[str, Figures]]
"""Figures that were taken together, each with where it is from."""


class Import:
    """Raises InputError, which names every file that cannot be used. One left out could be the one that fails."""

    def __init__(self, paths: Sequence[Path], op: str | None, node: str | None) -> None:
        self._problems: list[str] = []
        files: dict[Path, ReadFile] = {}
        for path in paths:
            with self._reporting(path):
                files[path] = read_file(path)
                forget_localhost(files[path].contents)
        naming = Naming(node, hosts_in(content for file in files.values() for content in file.contents))
        self._intakes = list(self._take_in(files, naming, op))
        self._inventories = self._merge_hardware()
        if problems := self._problems:
            if len(problems) > _MAX_PROBLEMS_SHOWN:
                problems[_MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - _MAX_PROBLEMS_SHOWN} more."]
            raise InputError("\n".join([*problems, "Nothing was imported."]))
        self.sources = [intake.source for intake in self._intakes]
        self.nodes = sorted({node for intake in self._intakes for node in intake.nodes}) or naming.fallback(paths[0])

    @contextmanager
    def _reporting(self, where: Path | str) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            line, message = f":{error.line}" if error.line else "", str(error).rstrip(".")
            self._problems.append(f"{where}{line}: {message}{'' if message.endswith('?') else '.'}")

    def _take_in(self, files: dict[Path, ReadFile], naming: Naming, op: str | None) -> Iterator[Intake]:
        first_with: dict[Hashable, Path] = {}
        for path, file in files.items():
            if (twin := first_with.setdefault((file.sha256, *naming.given(path)), path)) != path:
                file = replace(file, contents=[], notes=[f"the same as {twin}, and counted once"])
            with self._reporting(path):
                yield Intake(path, file, naming, op)

    def _merge_hardware(self) -> dict[str, Inventory]:
        parts: dict[str, list[tuple[Path, Hardware]]] = defaultdict(list)
        for intake in self._intakes:
            for node, hardware in intake.hardware:
                if all(hardware.inventory != each.inventory for _, each in parts[node]):
                    parts[node].append((intake.path, hardware))
        inventories: dict[str, Inventory] = {}
        owners: dict[str, str] = {}
        for node in sorted(parts):
            with self._reporting(f"{listing(list(dict.fromkeys(str(path) for path, _ in parts[node])))} (node {node})"):
                inventory = inventories[node] = merge([hardware for _, hardware in parts[node]])
                for mark in [*(gpu.uuid for gpu in inventory.gpus), *(port.guid for port in inventory.ports)]:
                    if mark and mark.strip("0x") and owners.setdefault(mark, node) != node:
                        raise Unreadable(f"it has {mark}, and so has {owners[mark]}: the two are one machine")
        return inventories

    def run_record(self) -> records.RunStart:
        settings = [set(variables.items()) for intake in self._intakes for variables in intake.variables]
        env = dict(sorted(set.intersection(*settings))) if settings else {}
        return records.RunStart(
            version=__version__, source="import", device="cuda", nodes=self.nodes, env=env, launcher="none"
        )

    def other_records(self) -> Iterator[records.Record]:
        yield from self.sources
        for node, inventory in self._inventories.items():
            yield records.Survey(node=node, inventory=inventory)
        numbers = count(1)
        for wave, run in enumerate(self._runs(), 1):
            for origin, figures in run:
                trial_start = figures.start(next(numbers), wave, origin)
                yield trial_start
                yield from figures.outcome_records(trial_start.id)
        yield records.End()

    def _runs(self) -> Iterator[_Run]:
        joined: dict[Hashable, tuple[list[str], Figures]] = {}
        for intake in self._intakes:
            # A job's log does not say where it ran, so it stands for all the nodes.
            jobs = [[step_figures(log, tuple(self.nodes))] for log in intake.step_logs]
            # Apart from the rest, or another run's figures would cover for them.
            broken = [[figures] for figures in intake.flows if figures.problem]
            for run in (*intake.collectives, *jobs, *broken):
                yield [(f"{intake.path}:{figures.line}", figures) for figures in run]
            for figures in (figures for figures in intake.flows if not figures.problem):
                key = (figures.measurement, figures.nodes, figures.ranks)
                origins, whole = joined.setdefault(key, ([], replace(figures, flows={})))
                origins.append(f"{intake.path}:{figures.line}")
                whole.take_in(figures)
        yield from ([(listing(list(dict.fromkeys(origins))), whole)] for origins, whole in joined.values())
