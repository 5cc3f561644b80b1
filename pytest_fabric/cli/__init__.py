"""The `pytest-fabric` command. It exits 0 for yes, 1 for no, and 2 for bad input."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from pytest_fabric import __version__
from pytest_fabric.errors import InputError
from pytest_fabric.text import printable

_COMMANDS_BY_MODULE = {
    "thresholds": ("validate", "profiles", "schema"),
    "init": ("init",),
    "importing": ("import",),
    "gate": ("gate",),
    "signing": ("sign", "verify"),
    "diff": ("diff",),
    "sla": ("sla",),
    "compare": ("compare",),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pytest-fabric", description="Tools around `pytest --fabric`, which runs the tests."
    )
    parser.add_argument("--version", action="version", version=f"pytest-fabric {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    arguments = sys.argv[1:] if arguments is None else arguments
    # A command imports only its own module, to start quickly. Help and an unknown command need them all.
    own = [module for module, names in _COMMANDS_BY_MODULE.items() if arguments and arguments[0] in names]
    for module in own or _COMMANDS_BY_MODULE:
        import_module(f"{__name__}.{module}").add_commands(commands)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text must print in any locale.
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except InputError as error:
        print(printable(str(error)), file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The reader has gone, as `head` does. Without this, Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
