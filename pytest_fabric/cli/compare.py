"""The command that ranks runs by what a finished job costs."""

import json
from argparse import Namespace

from pytest_fabric.cli.commands import Commands, add_command
from pytest_fabric.cli.values import read_folders, read_path, read_report_path
from pytest_fabric.cost.comparison import compare_runs
from pytest_fabric.cost.job import load_job
from pytest_fabric.cost.summary import summarise
from pytest_fabric.cost.terminal import describe


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands, "compare", compare, "rank runs by what a finished job would cost, and how long it takes"
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run's folder")
    parser.add_argument("--job", required=True, metavar="FILE", help="the amount of work, and each run's prices")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--html", metavar="FILE", help="also write a page, with cost against p95 completion")


def compare(options: Namespace) -> int:
    page = None if options.html is None else read_report_path("--html", options.html)
    comparison = compare_runs(read_folders(options.folders), load_job(read_path("--job", options.job)))
    text = json.dumps(summarise(comparison), indent=2, allow_nan=False) if options.json else describe(comparison)
    try:
        print(text)
    finally:
        # The page is written even if the output cannot be, as after `| head`.
        if page:
            from pytest_fabric.cli.compare_page import write_page  # Jinja is slow to import.

            write_page(comparison, page)
    return 0 if comparison.choice else 1
