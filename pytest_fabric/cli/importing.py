"""The command that turns other tools' output into evidence."""

import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_fabric.checks.entries import NCCL_TESTS_NAMES, OPERATIONS
from pytest_fabric.cli.commands import Commands, add_command
from pytest_fabric.cli.values import read_path
from pytest_fabric.errors import InputError, suggest
from pytest_fabric.evidence import storage
from pytest_fabric.evidence.records import Source
from pytest_fabric.importers.assemble import ImportedRun
from pytest_fabric.importers.files import FileFinder
from pytest_fabric.importers.model import ImportOptions
from pytest_fabric.importers.nodes import check_node_option
from pytest_fabric.report.hosts import fold
from pytest_fabric.text import counted, printable

_MAX_NOTES_SHOWN = 30
_MAX_RANKS_PER_NODE = 1024


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands, "import", import_files, "turn the output of nccl-tests and other stock tools into evidence"
    )
    parser.add_argument(
        "paths", nargs="+", metavar="FILE_OR_DIR", help="a tool's output, or a folder or archive of them"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder for the evidence")
    parser.add_argument("--op", metavar="OP", help="the collective, for logs that do not name it")
    parser.add_argument(
        "--node",
        metavar="NAME",
        help="the node, for files that do not name it; CLIENT,SERVER for perftest. It may hold {file} and {folder}",
    )
    parser.add_argument(
        "--ranks-per-node",
        type=int,
        metavar="N",
        help="for nccl-tests without its `Rank` lines; --node lists the nodes",
    )


def import_files(options: Namespace) -> int:
    folder = read_path("--out", options.out)
    storage.refuse_used_folder(folder)
    if options.node is not None:
        check_node_option(options.node)
    if options.ranks_per_node is not None and not 1 <= options.ranks_per_node <= _MAX_RANKS_PER_NODE:
        raise InputError(f"--ranks-per-node must be from 1 to {_MAX_RANKS_PER_NODE}.")
    given = ImportOptions(_operation(options.op), options.node, options.ranks_per_node)
    with TemporaryDirectory(prefix="pytest-fabric-") as scratch:
        finder = FileFinder(Path(scratch))
        files = [
            file for path in dict.fromkeys(options.paths) for file in finder.files_at(read_path("FILE_OR_DIR", path))
        ]
        imported = ImportedRun(list(dict.fromkeys(files)), given)
    run = imported.run_record()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with closing(storage.Recorder(folder, run)) as recorder:
            for record in imported.other_records():
                recorder.add(record)
    except OSError as error:
        if not isinstance(error, FileExistsError):
            with suppress(OSError):
                (folder / storage.EVIDENCE).unlink()  # Half of the evidence would only block the next try.
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}.") from None
    for line in (*_notes(imported.sources), _summary_line(imported.sources, imported.nodes)):
        print(printable(line))
    evidence = shlex.quote(f"--fabric-evidence={folder}")
    print(printable(f"Judge it with: pytest --fabric {evidence} --fabric-thresholds=FILE"))
    return 0


def _operation(name: str | None) -> str | None:
    op = NCCL_TESTS_NAMES.get(name or "", name)
    if op is not None and op not in OPERATIONS:
        raise InputError(f"--op={op} is not known. {suggest(op, OPERATIONS)}")
    return op


def _notes(sources: Sequence[Source]) -> Iterator[str]:
    notes = [f"Note: {source.path}: {note.rstrip('.')}." for source in sources for note in source.notes]
    yield from notes[:_MAX_NOTES_SHOWN]
    if len(notes) > _MAX_NOTES_SHOWN:
        yield f"The evidence's `source` records have {counted(len(notes) - _MAX_NOTES_SHOWN, 'more note')}."


def _summary_line(sources: Sequence[Source], nodes: Sequence[str]) -> str:
    formats = Counter(name for source in sources for name in source.formats)
    kinds = ", ".join(f"{count} {name}" for name, count in formats.items())
    return f"Imported {counted(len(sources), 'file')} ({kinds}) about {counted(len(nodes), 'node')}: {fold(nodes)}."
