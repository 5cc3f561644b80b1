"""The command that says in how many windows each clause was met."""

import json
from argparse import Namespace
from datetime import datetime, timedelta, timezone
from fractions import Fraction

from pytest_fabric.audit.agreement import agreed_thresholds
from pytest_fabric.audit.sla import sla_record
from pytest_fabric.audit.sla_reports import sla_lines, sla_summary
from pytest_fabric.audit.windows import Schedule
from pytest_fabric.cli.commands import Commands, add_command
from pytest_fabric.cli.values import read_folders, read_period, read_share, read_time
from pytest_fabric.errors import InputError
from pytest_fabric.text import one_line


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "sla", sla, "say in how many windows each clause was met, over many runs")
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run's folder")
    parser.add_argument(
        "--target",
        default="100%",
        metavar="PERCENT",
        help="the share of windows in which each clause must be met. Default: %(default)s",
    )
    parser.add_argument(
        "--thresholds",
        metavar="FILE",
        help="the agreed file, or a shipped profile. Default: the one that all runs share",
    )
    parser.add_argument("--every", metavar="DURATION", help="a window's length, so that one with no run counts")
    parser.add_argument("--from", dest="start", metavar="TIME", help="with --every, the start of the period, in UTC")
    parser.add_argument("--until", dest="end", metavar="TIME", help="with --every, the end of the period, in UTC")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")


def sla(options: Namespace) -> int:
    target, schedule = _target(options.target), _schedule(options)
    named = None if options.thresholds is None else agreed_thresholds(options.thresholds)
    record = sla_record(read_folders(options.folders), named, target, schedule, datetime.now(timezone.utc))
    print(json.dumps(sla_summary(record), indent=2) if options.json else "\n".join(map(one_line, sla_lines(record))))
    return 1 if record.unattained else 0


def _target(text: str) -> Fraction:
    """Reads --target as an exact fraction, so that 99 windows of 100 meet 99%."""
    target = Fraction(read_share("--target", text).text.removesuffix("%")) / 100
    if target > 1:
        raise InputError(f"--target: `{text}` must be at most 100%.")
    return target


def _schedule(options: Namespace) -> Schedule | None:
    start = None if options.start is None else read_time("--from", options.start)
    end = None if options.end is None else read_time("--until", options.end)
    if options.every is None:
        if start or end:
            raise InputError("--from and --until need the length of a window. Add --every=DURATION.")
        return None
    if start and end and start >= end:
        raise InputError("--from must be before --until.")
    return Schedule(timedelta(seconds=read_period("--every", options.every).value), start, end)
