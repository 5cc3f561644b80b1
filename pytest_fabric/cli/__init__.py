"""The `pytest-fabric` command. It exits 0 for yes, 1 for no, and 2 for bad input."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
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
    "manifest": ("manifest",),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text must print in any locale.
    try:
        try:
            options = _parse(sys.argv[1:] if arguments is None else arguments)
            status: int = options.run(options)
        finally:
            print(end="", flush=True)  # A failure to print must show here, and not when Python exits.
    except InputError as error:
        return _fail(str(error))
    except BrokenPipeError:  # The reader has gone, as `head` does.
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(f"{error.filename or 'cannot write the output'}: {error.strerror}.")
    finally:
        _discard_unwritable_output()
    return status


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="pytest-fabric", description="Tools around `pytest --fabric`, which runs the tests."
    )
    parser.add_argument("--version", action="version", version=f"pytest-fabric {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # A command imports only its own module, to start quickly. Help and an unknown command need them all.
    own = [module for module, names in _COMMANDS_BY_MODULE.items() if arguments and arguments[0] in names]
    for module in own or _COMMANDS_BY_MODULE:
        import_module(f"{__name__}.{module}").add_commands(commands)
    return parser.parse_args(arguments)


def _fail(message: str) -> int:
    with suppress(OSError):
        print(printable(message), file=sys.stderr)
    return 2


def _discard_unwritable_output() -> None:
    """Python flushes both streams when it exits. If that failed, it would complain and change the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
