"""Turns a node's bare Python into an agent, with nothing installed there.

The launcher runs a one-line stub. The stub writes a greeting, reads one order from stdin, and runs it. An order holds
the source of `loader.py` and names the function in it to call: `restart` sets the environment and runs the stub again,
and `serve` imports the agent from an archive of `node/` and its subpackages.
"""

import base64
import functools
import hashlib
import importlib.metadata
import json
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pytest_fabric.node
from pytest_fabric import __version__
from pytest_fabric.node.protocol import MARK, SILENCE_LIMIT, encode

OLDEST_PYTHON = (3, 10)

# Every version of Python can run the stub as far as its greeting, so the controller can report one that is too old.
# The stub has no line break, single quote, backslash or exclamation mark, which some login shells mangle.
_STUB = ";".join(
    [
        "import sys",
        # This drops the current folder, so that a user's `torch.py` or `random.py` is not imported.
        "sys.path[:]=filter(None,sys.path)",
        "import json,os,signal",
        "signal.signal(signal.SIGALRM,signal.SIG_DFL)",
        f"signal.alarm({SILENCE_LIMIT})",
        'hello=json.dumps({"op":"hello","python":sys.version_info[:3],"path":sys.executable,"tty":os.isatty(0)})',
        f"os.write(1,bytearray({list(MARK)})+hello.encode()+bytearray([10]))",
        'line=sys.stdin.buffer.readline() or sys.exit("its stdin is closed. kubectl exec and docker exec need -i")',
        f"order=json.loads(line[{len(MARK)}:])",
        'exec(order["source"])',
        'globals()[order["function"]](**order["arguments"])',
    ]
)
_THIS_PYTHON_OR_PYTHON3 = 'test -x "$1" && exec "$1" -c "$2"; exec python3 -c "$2"'


def python_command(python: str | None) -> list[str]:
    """Return the command that runs the stub. By default it tries the controller's Python's path, and then python3."""
    return [python, "-c", _STUB] if python else ["sh", "-c", _THIS_PYTHON_OR_PYTHON3, "sh", sys.executable, _STUB]


def restart_order(defaults: Mapping[str, str], variables: Mapping[str, str]) -> bytes:
    """Return the order that starts the stub again, in the agent's environment."""
    return _order("restart", stub=_STUB, defaults=dict(defaults), variables=dict(variables))


@functools.cache
def serve_order(silence_limit: int) -> bytes:
    """Return the order that carries the agent's code and runs it."""
    archive = base64.b64encode(zlib.compress(json.dumps(_sources()).encode())).decode()
    return _order("serve", archive=archive, silence_limit=silence_limit)


@functools.cache
def build_id() -> str:
    """Return the version and a digest of the agent's code, which can differ between two checkouts of one version."""
    code = sorted((name, text) for name, text in _sources().items() if name != "pynvml.py")
    return f"{__version__}+{hashlib.sha256(json.dumps(code).encode()).hexdigest()[:8]}"


def _order(function: str, **arguments: object) -> bytes:
    source = Path(__file__).with_name("loader.py").read_text(encoding="utf-8")
    return encode({"source": source, "function": function, "arguments": arguments})


def _sources() -> dict[str, str]:
    folder = Path(pytest_fabric.node.__file__).parent
    files = {f"fabric_node/{path.relative_to(folder)}": path for path in folder.rglob("*.py")}
    # pynvml is found by its distribution, since another one uses the same name. If it is absent, nodes use their own.
    with suppress(importlib.metadata.PackageNotFoundError):
        files["pynvml.py"] = Path(str(importlib.metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")))
    return {name: path.read_text(encoding="utf-8") for name, path in files.items() if path.is_file()}
