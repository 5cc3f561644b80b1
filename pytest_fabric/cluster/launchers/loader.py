"""This module is sent to the node as text. It sets the agent's environment, and imports the agent from memory."""

import base64
import importlib
import json
import os
import sys
import zlib
from importlib.machinery import ModuleSpec
from types import ModuleType


def restart(stub: str, defaults: dict[str, str], variables: dict[str, str]) -> None:
    """Run the stub in a new Python, because the dynamic loader and Python read some variables only at start-up."""
    os.execve(sys.executable, [sys.executable, "-c", stub], {**defaults, **os.environ, **variables})


def serve(archive: str, silence_limit: int) -> None:
    sys.meta_path.insert(0, _ArchiveImporter(json.loads(zlib.decompress(base64.b64decode(archive)))))
    importlib.import_module("fabric_node.agent").main(silence_limit)


class _ArchiveImporter:
    """Finds and loads modules, given their sources by path."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources
        self._paths = {path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for path in sources}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._paths:
            return None
        is_package = self._paths[name].endswith("/__init__.py")
        return ModuleSpec(name, self, origin=f"shipped:{self._paths[name]}", is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = f"shipped:{self._paths[module.__name__]}"
        exec(compile(self.get_source(module.__name__), module.__file__, "exec", dont_inherit=True), module.__dict__)

    def get_source(self, name: str) -> str:
        """Tracebacks get their lines from this."""
        return self._sources[self._paths[name]]
