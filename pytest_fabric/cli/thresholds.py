"""The commands that deal with threshold files."""

import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path

from pytest_fabric.judge.results import counted
from pytest_fabric.spec.checks import expand_checks
from pytest_fabric.spec.editor_schema import editor_schema
from pytest_fabric.spec.loader import load_thresholds, locate
from pytest_fabric.spec.profiles import shipped_profiles
from pytest_fabric.spec.schema import Thresholds


def validate(options: Namespace) -> int:
    thresholds = load_thresholds(locate(options.file, Path()))
    checks = expand_checks(thresholds, ["NODE"])
    if options.resolved:
        sys.stdout.buffer.write(thresholds.to_yaml().encode())
    else:
        print(f"{options.file} is valid: {_contents(thresholds)}.")
    for family, name, obstacle in dict.fromkeys((check.family, check.name, check.obstacle) for check in checks):
        if obstacle:
            print(f"Note: {family}.{name} will be an error in a run: {obstacle}.", file=sys.stderr)
    return 0


def list_profiles(options: Namespace) -> int:
    profiles = shipped_profiles()
    for name, path in profiles.items():
        print(f"{name:{max(map(len, profiles))}}  {_contents(load_thresholds(path))}")
    return 0


def print_schema(options: Namespace) -> int:
    print(editor_schema(), end="")
    return 0


def _contents(thresholds: Thresholds) -> str:
    families = Counter(check.family for check in expand_checks(thresholds, ["NODE"]))
    parts = ", ".join(f"{count} {family}" for family, count in families.items())
    return f"{counted(families.total(), 'check')} on one {thresholds.device} node ({parts})"
