"""The function with which each command's module adds its parser."""

from argparse import ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable
from typing import TypeAlias

Commands: TypeAlias = "_SubParsersAction[ArgumentParser]"


def add_command(commands: Commands, name: str, run: Callable[[Namespace], int], purpose: str) -> ArgumentParser:
    # Abbreviations are off, because one that works today could become ambiguous when an option is added.
    parser = commands.add_parser(
        name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(run=run)
    return parser
