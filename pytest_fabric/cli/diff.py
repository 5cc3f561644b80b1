"""The command that shows what changed between two runs."""

from argparse import Namespace

from pytest_fabric.baseline.changes import ComparedRun, changes_between
from pytest_fabric.baseline.draft import on_one_line
from pytest_fabric.cli.commands import Commands, add_command
from pytest_fabric.cli.values import read_folders, read_share

_MOST_LINES = 15


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "diff", diff, "show what changed between two runs: figures, versions, GPUs")
    parser.add_argument("folders", nargs=2, metavar="DIR", help="a run's folder, live or imported; the earlier first")
    parser.add_argument("--tolerance", default="5%", metavar="PERCENT", help="how far a figure may move. Default: 5%%")
    parser.add_argument("--all", action="store_true", help=f"do not stop at {_MOST_LINES} lines under each heading")


def diff(options: Namespace) -> int:
    tolerance = read_share("--tolerance", options.tolerance, allow_zero=True)
    before, after = map(ComparedRun.read, read_folders(options.folders))
    sections = changes_between(before, after, tolerance)
    lines = [f"From {before}", f"to   {after}"]
    old, new = (side.evidence.run.profile_revision for side in (before, after))
    if old != new:
        lines.append(f"The first run used revision {old} of the shipped profiles, and the second revision {new}.")
    for heading, changes in sections.items():
        shown = changes if options.all else changes[:_MOST_LINES]
        lines += ["", heading, *(f"  {change}" for change in shown)]
        if more := len(changes) - len(shown):
            lines.append(f"  and {more:,} more, which --all shows")
    if not sections:
        lines += ["", f"Nothing of note changed, and no figure moved by more than {tolerance.text}."]
    print("\n".join(map(on_one_line, lines)))
    return 1 if sections else 0
