"""The function with which each command's module adds its parser."""

from argparse import ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable
from typing import TypeAlias

from pytest_fabric.repeated_options import OneValue

Commands: TypeAlias = "_SubParsersAction[ArgumentParser]"


def add_command(commands: Commands, name: str, run: Callable[[Namespace], int], purpose: str) -> ArgumentParser:
    """Returns the command's parser. An option that names no `action` takes one value, and refuses a second."""
    # Abbreviations are off, because one that works today could become ambiguous when an option is added.
    parser = commands.add_parser(
        name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
    )
    for action in (None, "store"):
        parser.register("action", action, OneValue)
    parser.set_defaults(run=run)
    return parser
