"""The command that writes a first threshold file."""

import os
import shlex
from argparse import Namespace
from pathlib import Path

from pytest_fabric.baseline.limits import Baseline
from pytest_fabric.baseline.starters import from_profiles, starter
from pytest_fabric.cli.commands import Commands, add_command
from pytest_fabric.cli.values import read_path, read_share
from pytest_fabric.errors import InputError
from pytest_fabric.repeated_options import CommaList
from pytest_fabric.text import printable

_MARGIN = "10%"


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "init", init, "write a threshold file: from a good run, a profile, or to start with")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("folder", nargs="?", metavar="DIR", help="a known-good run, live or imported")
    source.add_argument("--profile", action=CommaList, metavar="NAME[,NAME]", help="shipped profiles to extend")
    parser.add_argument(
        "--margin", metavar="PERCENT", help=f"between the run's figures and the limits. Default: {_MARGIN}%"
    )
    parser.add_argument("--out", default="fabric.yaml", metavar="FILE", help="a new file. Default: %(default)s")


def init(options: Namespace) -> int:
    path = read_path("--out", options.out)
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and `init` never overwrites a file. Name another with --out=FILE.")
    if options.margin is not None and options.folder is None:
        raise InputError("--margin is for limits from a run. Name its folder: pytest-fabric init DIR --margin=10%")
    run = f"pytest --fabric {shlex.quote(f'--fabric-thresholds={path}')}"
    if options.folder is not None:
        margin = read_share("--margin", _MARGIN if options.margin is None else options.margin)
        if margin.value >= 1:
            raise InputError("--margin must be below 100%, or no floor would be left.")
        baseline = Baseline(read_path("DIR", options.folder), margin)
        text, lines = baseline.text, [f"Note: {note}" for note in baseline.notes]
        lines.append(f"Wrote {path}, with a margin of {margin.text}. Read it, then: {run}")
    elif options.profile is not None:
        text = from_profiles(list(dict.fromkeys(options.profile)))
        lines = [f"Wrote {path}. Read it, then: {run}"]
    else:
        out = "limits.yaml" if path.name != "limits.yaml" else "fabric.yaml"
        steps = [f"{run} --fabric-out=first-run", f"pytest-fabric init first-run --margin={_MARGIN} --out={out}"]
        text = starter(steps)
        lines = [f"Wrote {path}. No hardware meets its placeholder limits. To get real ones, on nodes that you trust:"]
        lines += [f"  {step}" for step in steps]
    _write_new(path, text)
    print(printable("\n".join(lines)))
    return 0


def _write_new(path: Path, text: str) -> None:
    try:
        file = path.open("xb")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
    try:
        with file:
            file.write(text.encode())
    except OSError as error:
        path.unlink()  # A truncated file could still be valid, with fewer checks.
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
