"""Which node a file is about, where it does not say."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_fabric.importers.model import CollectiveRun, Content, CopyRun, Hardware, PerftestRun, Unreadable

_ONLY_NODE = "node"
_PLACEHOLDER = re.compile(r"\{(file|folder)\}")


def forget_localhost(contents: Iterable[Content]) -> None:
    """It is every node's name."""
    for content in contents:
        if isinstance(content, CollectiveRun | CopyRun):
            devices = content.ranks if isinstance(content, CollectiveRun) else content.devices
            devices[:] = [replace(each, host=None) if each.host == "localhost" else each for each in devices]


def hosts_in(contents: Iterable[Content]) -> Iterator[str]:
    for content in contents:
        if isinstance(content, CollectiveRun | CopyRun):
            devices = content.ranks if isinstance(content, CollectiveRun) else content.devices
            yield from (device.host for device in devices if device.host)
        elif isinstance(content, Hardware | PerftestRun) and content.host:
            yield content.host


class Naming:
    def __init__(self, option: str | None, named: Iterable[str]) -> None:
        """`option` is the value of --node, and `named` the hosts that any of the files name."""
        self._option, self._named = option, sorted(set(named))

    def given(self, path: Path) -> list[str]:
        parts = {"file": path.name.removesuffix(".gz").rsplit(".", 1)[0], "folder": path.absolute().parent.name}
        text = _PLACEHOLDER.sub(lambda found: parts[found[1]], self._option or "")
        return [name.strip() for name in text.split(",") if name.strip()]

    def node(self, path: Path, line: int) -> str:
        given = self.given(path)
        if len(given) > 1:
            raise Unreadable(f"it is about one node, and --node names {len(given)}. Import it apart", line)
        if given:
            return given[0]
        if len(self._named) > 1:
            raise Unreadable(
                f"it does not name its node, and the other files name {len(self._named)}. "
                "Add --node=NAME; `{file}` or `{folder}` in it stands for each file's own",
                line,
            )
        return self._named[0] if self._named else _ONLY_NODE

    def fallback(self, path: Path) -> list[str]:
        """The nodes of an import in which nothing is laid at any node's door."""
        return self.given(path) or self._named or [_ONLY_NODE]

    def ends(self, path: Path, line: int) -> tuple[str, str]:
        """Client and server."""
        given = self.given(path) or ["client", "server"] * (not self._named)
        if len(set(given)) != 2 or len(given) != 2:
            raise Unreadable("perftest does not name its two nodes. Add --node=CLIENT,SERVER", line)
        return given[0], given[1]
