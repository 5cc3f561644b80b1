"""Names the files in a run's folder, and writes and reads the evidence file."""

import gc
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from pydantic import ValidationError

from pytest_fabric.checks.fields import explain
from pytest_fabric.checks.measurements import UnknownName
from pytest_fabric.errors import InputError
from pytest_fabric.evidence.imported import ImportedEvidence
from pytest_fabric.evidence.index import Evidence
from pytest_fabric.evidence.records import FORMAT, RECORDS, Interruption, Record, RunStart
from pytest_fabric.evidence.upgrading import from_format_1

EVIDENCE = "evidence.jsonl"
THRESHOLDS = "thresholds.yaml"
SUMMARY = "summary.json"
JUNIT = "junit.xml"
REPORT = "report.html"
BAD_NODES = "bad_nodes.txt"

_UPGRADE = "Upgrade pytest-fabric"


def refuse_used_folder(folder: Path) -> None:
    for name in (EVIDENCE, THRESHOLDS, SUMMARY, JUNIT, REPORT, BAD_NODES):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder} already holds {name}, and a run never overwrites one. Choose a new folder.")


def new_folder_under(parent: Path) -> Path:
    """Creates a folder that is named after the present time, with a number added if that name is taken."""
    parent.mkdir(parents=True, exist_ok=True)
    stamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%SZ")
    attempts = count(1)
    while True:
        attempt = next(attempts)
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def _evidence_of(run: RunStart) -> Evidence:
    return ImportedEvidence(run) if run.source == "import" else Evidence(run)


class Recorder:
    """Writes a run's evidence. Each record reaches the file before the judge, so a replay sees all that the run saw."""

    def __init__(self, folder: Path, run: RunStart, listener: Callable[[Record], None] | None = None) -> None:
        """Creates the file. The listener gets each record in the middle of a measurement, so it must return at once."""
        self._listener = listener
        self._file = (folder / EVIDENCE).open("xb", buffering=0)
        self._lock = threading.Lock()
        self._failure: OSError | None = None
        self._write(run)
        self.evidence = _evidence_of(run)

    def add(self, record: Record) -> None:
        with self._lock:
            self._write(record)
            self.evidence.add(record)
            if self._listener:
                self._listener(record)

    def interrupt(self, reason: str) -> None:
        """Records why the run stops.

        If the file cannot be written, the reason is kept in memory for the reports. A replay then finds no `end`
        record, so it cannot accept the run either.
        """
        record = Interruption(reason=reason)
        try:
            self.add(record)
        except OSError:
            self.evidence.add(record)

    def close(self) -> None:
        self._file.close()

    def _write(self, record: Record) -> None:
        # A failed write may have left half a line, which a reader allows only at the end of the file.
        if self._failure:
            raise self._failure
        line = json.dumps(record.model_dump(exclude_none=True), separators=(",", ":"), default=datetime.isoformat)
        rest = memoryview(line.encode() + b"\n")
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._failure = error
            raise


def read_evidence(folder: Path) -> Evidence:
    """Reads a folder's evidence, in any released format. Raises InputError with the line of any damage."""
    path = folder / EVIDENCE
    if not os.path.isfile(path):  # noqa: PTH113 - pathlib's raises on an unreadable path
        raise InputError(f"{folder} is not a run's folder: it has no {EVIDENCE}.")
    evidence = None
    try:
        with path.open("rb") as file, _without_collecting_garbage():
            for number, line in enumerate(file, 1):
                try:
                    evidence = _add_line(evidence, line)
                except (ValueError, RecursionError) as error:
                    if evidence and not evidence.ended and not line.endswith(b"\n"):
                        break  # A kill or a full disk cut the last line. The run has no `end`, so it is not accepted.
                    raise InputError(f"{path}:{number}: {_describe(error)}.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if evidence is None:
        raise InputError(f"{path}: the file is empty.")
    return evidence


def _add_line(evidence: Evidence | None, line: bytes) -> Evidence | None:
    """Adds a line's record to the evidence and returns it. The first line creates the evidence."""
    if not line.strip():
        return evidence
    if evidence:
        record = _record_in(line)
        evidence.add(from_format_1(record) if evidence.run.format == 1 else record)
        return evidence
    written = json.loads(line)
    if not isinstance(written, dict) or written.get("type") != "run":
        raise ValueError("not evidence: the first line must be a `run` record")
    if (found := written.get("format")) not in range(1, FORMAT + 1):
        raise ValueError(f"evidence format {found}; this version reads 1 to {FORMAT}. {_UPGRADE}")
    run = RunStart.model_validate(written)
    return _evidence_of(from_format_1(run) if run.format == 1 else run)


def _record_in(line: bytes) -> Record:
    try:
        return RECORDS.validate_json(line)
    except ValidationError:
        # `json.loads` is slower, but reads all that `json.dumps` writes, such as a lone surrogate in a job's output.
        return RECORDS.validate_python(json.loads(line))


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """Pauses the garbage collector, which would scan the millions of objects that reading creates again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _describe(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        path, message = explain(first)
        where = ".".join(map(str, path))
        # Other unknown fields are ignored, but one in a measurement could change what its figures mean.
        if first["type"] == "extra_forbidden":
            return f"this version does not know the field {where}, which says what was measured. {_UPGRADE}"
        if isinstance(first.get("ctx", {}).get("error"), UnknownName):
            return f"{message}. {_UPGRADE}"
        return ": ".join(filter(None, ("a damaged record", where, message.removesuffix("."))))
    return "a damaged line, which is not JSON" if isinstance(error, json.JSONDecodeError) else str(error)
