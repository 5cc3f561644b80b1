"""Files from other tools, put together as the evidence of one run."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from pytest_fabric import __version__
from pytest_fabric.errors import InputError
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.importers.contents import Hardware, Unreadable
from pytest_fabric.importers.intake import Intake
from pytest_fabric.importers.logged import Figures, step_figures
from pytest_fabric.importers.merging import merge
from pytest_fabric.importers.naming import Naming, forget_localhost, hosts_in
from pytest_fabric.importers.reading import ReadFile, read_file
from pytest_fabric.text import listing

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
