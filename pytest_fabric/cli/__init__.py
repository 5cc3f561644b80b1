"""The `pytest-fabric` command. It exits 0 for yes, 1 for no, and 2 for bad input."""

import argparse
import io
import sys
from collections.abc import Sequence

from pytest_fabric import __version__
from pytest_fabric.cli import compare, thresholds
from pytest_fabric.errors import InputError
from pytest_fabric.report.junit import printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pytest-fabric", description="Tools around `pytest --fabric`, which runs the tests."
    )
    parser.add_argument("--version", action="version", version=f"pytest-fabric {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    validate = commands.add_parser("validate", help="check a threshold file, without touching any hardware")
    validate.add_argument("file", metavar="FILE", help="a threshold file or a shipped profile")
    validate.add_argument("--resolved", action="store_true", help="print it with `extends` and defaults applied")
    validate.set_defaults(run=thresholds.validate)
    commands.add_parser("profiles", help="list the shipped profiles").set_defaults(run=thresholds.list_profiles)
    commands.add_parser("schema", help="print the JSON Schema for editors").set_defaults(run=thresholds.print_schema)

    ranking = commands.add_parser("compare", help="rank runs by what a finished job would cost, and how long it takes")
    ranking.add_argument("folders", nargs="+", metavar="DIR", help="a run's folder")
    ranking.add_argument("--job", required=True, metavar="FILE", help="the amount of work, and each run's prices")
    ranking.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    ranking.set_defaults(run=compare.compare)

    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text must print in any locale.
    try:
        status: int = options.run(options)
    except InputError as error:
        print(printable(str(error)), file=sys.stderr)
        return 2
    return status
