"""Joins the files of one import into the evidence of one run."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from pytest_fabric import __version__
from pytest_fabric.checks.devices import CUDA
from pytest_fabric.errors import InputError
from pytest_fabric.evidence import records
from pytest_fabric.evidence.inventory import Inventory
from pytest_fabric.importers.files import InputFile
from pytest_fabric.importers.inventory import merge
from pytest_fabric.importers.model import FileEvidence, Hardware, ImportOptions, LoggedTrial, Unreadable
from pytest_fabric.importers.nodes import NodeNames
from pytest_fabric.importers.reading import ParsedFile, read_file, refusal_of_unread_format
from pytest_fabric.text import listing

_MAX_PROBLEMS_SHOWN = 20
_Wave = list[tuple[str, LoggedTrial]]
"""The trials of one run of a tool, each with the file and line that it came from."""


class ImportedRun:
    """The evidence in a set of files.

    The constructor reads every file, converts its contents, and merges each node's hardware. If any file cannot be
    used, it raises an InputError that names them all, and nothing is imported: the file left out might be the one
    that shows a fault. The caller then stores `run_record()`, followed by `other_records()`.
    """

    def __init__(self, files: Sequence[InputFile], options: ImportOptions) -> None:
        self._problems: list[str] = []
        parsed: list[tuple[Path, ParsedFile]] = []
        for file in files:
            with self._collecting_problems(file.path):
                parsed.append((file.path, read_file(file.location)))
        contents = [content for _, file in parsed for content in file.contents]
        names = NodeNames(
            options.node,
            [path for path, _ in parsed],
            in_output=(host for content in contents for host in content.named_hosts()),
            in_prompts=(host for content in contents for host in content.prompt_hosts()),
        )
        self._files = list(self._convert(parsed, names, options))
        if not contents:
            for path, each in parsed:
                self._add_problem(path, refusal_of_unread_format(each.unread))
        self._require_a_run_of(options.op)
        self._inventories = self._merge_hardware()
        if problems := self._problems:
            if len(problems) > _MAX_PROBLEMS_SHOWN:
                problems[_MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - _MAX_PROBLEMS_SHOWN} more."]
            raise InputError("\n".join([*problems, "Nothing was imported."]))
        self.sources = [file.source for file in self._files]
        self.sources[0].notes += [
            f"{name} and {node} are taken to be one node" for name, node in names.other_spellings()
        ]
        self.nodes = sorted({node for file in self._files for node in file.nodes}) or names.default_nodes(files[0].path)

    def run_record(self) -> records.RunStart:
        # A variable counts as set only if every run shows it, with the same value.
        settings = [set(variables.items()) for file in self._files for variables in file.variables]
        env = dict(sorted(set.intersection(*settings))) if settings else {}
        return records.RunStart(
            version=__version__,
            source="import",
            device=CUDA.name,
            nodes=self.nodes,
            env=env,
            launcher="none",
            files=len(self.sources),
        )

    def other_records(self) -> Iterator[records.Record]:
        yield from self.sources
        for node, inventory in self._inventories.items():
            yield records.Survey(node=node, inventory=inventory)
        for file in self._files:
            yield from file.faults
        numbers = count(1)
        for wave, trials in enumerate(self._waves(), 1):
            for origin, trial in trials:
                start = trial.start_record(next(numbers), wave, origin)
                yield start
                yield from trial.outcome_records(start.id)
        yield records.End()

    @contextmanager
    def _collecting_problems(self, where: Path | str) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            self._add_problem(where, error)

    def _add_problem(self, where: Path | str, error: Unreadable) -> None:
        line, message = f":{error.line}" if error.line else "", str(error).rstrip(".")
        self._problems.append(f"{where}{line}: {message}{'' if message.endswith('?') else '.'}")

    def _convert(
        self, parsed: Sequence[tuple[Path, ParsedFile]], names: NodeNames, options: ImportOptions
    ) -> Iterator[FileEvidence]:
        first_copies: dict[Hashable, FileEvidence] = {}
        for path, file in parsed:
            source = records.Source(path=str(path), sha256=file.sha256, size=file.size, formats=[])
            has_runs = not all(isinstance(content, Hardware) for content in file.contents)
            evidence = FileEvidence(path, source, names, options, has_runs)
            with self._collecting_problems(path):
                original = first_copies.setdefault((file.sha256, *names.from_option(path)), evidence)
                if original is evidence:
                    _add_contents(file, evidence)
                else:
                    source.notes.append(f"it is the same as {original.path}, and is counted once")
                yield evidence

    def _require_a_run_of(self, op: str | None) -> None:
        """--op may be meant for only some of the logs. If it fits none of them, the user is mistaken about them."""
        if not any(op in file.operations for file in self._files):
            for file in self._files:
                for error in file.against_op:
                    self._add_problem(file.path, error)

    def _merge_hardware(self) -> dict[str, Inventory]:
        parts: dict[str, list[tuple[Path, Hardware]]] = defaultdict(list)
        for file in self._files:
            for node, hardware in file.hardware:
                if all(hardware.inventory != each.inventory for _, each in parts[node]):
                    parts[node].append((file.path, hardware))
        inventories: dict[str, Inventory] = {}
        owners: dict[str, str] = {}
        for node in sorted(parts):
            paths = list(dict.fromkeys(str(path) for path, _ in parts[node]))
            with self._collecting_problems(f"{listing(paths)} (node {node})"):
                inventory = inventories[node] = merge([hardware for _, hardware in parts[node]])
                for unique_id in [*(gpu.uuid for gpu in inventory.gpus), *(port.guid for port in inventory.ports)]:
                    if unique_id and unique_id.strip("0x") and owners.setdefault(unique_id, node) != node:
                        raise Unreadable(f"{owners[unique_id]} also has {unique_id}, so the two are one machine")
        return inventories

    def _waves(self) -> Iterator[_Wave]:
        joined: dict[Hashable, tuple[list[str], LoggedTrial]] = {}
        for file in self._files:
            jobs = [[job_trial(tuple(self.nodes))] for job_trial in file.jobs]
            # A failed trial is never joined with others, or their figures would hide its failure.
            failed = [[trial] for trial in file.partial_trials if trial.problem]
            for trials in (*file.waves, *jobs, *failed):
                yield [(f"{file.path}:{trial.line}", trial) for trial in trials]
            for trial in (trial for trial in file.partial_trials if not trial.problem):
                key = (trial.measurement, trial.nodes, trial.ranks)
                origins, whole = joined.setdefault(key, ([], replace(trial, flows={})))
                origins.append(f"{file.path}:{trial.line}")
                whole.extend(trial)
        yield from ([(listing(list(dict.fromkeys(origins))), whole)] for origins, whole in joined.values())


def _add_contents(file: ParsedFile, evidence: FileEvidence) -> None:
    evidence.source.notes += [*file.notes, *file.unread.notes()]
    # What was not read might show a fault, if it is a diagnostic's output or is all that the file holds.
    evidence.source.undecided += [
        part.note for part in file.unread.parts if part.format and (part.format.is_diagnostic or not file.contents)
    ]
    for line, words in file.unread.fault_signs:
        evidence.add_undecided(line, f"this line was not read, and may report a fault (`{words}`)")
    for content in file.contents:
        content.add_to(evidence)
