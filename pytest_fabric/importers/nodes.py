"""Decides which node each piece of output is about, and gives every node one name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_fabric.errors import InputError
from pytest_fabric.importers.files import ARCHIVE_SUFFIX
from pytest_fabric.importers.model import Unreadable
from pytest_fabric.text import listing

_DEFAULT_NODE = "node"
_PLACEHOLDER = re.compile(r"\{(file|folder)\}")
_ADD_NODE = "Add --node=NAME. In NAME, `{file}` and `{folder}` stand for each file's name and folder"


def check_node_option(option: str) -> None:
    """Raises InputError for a value of --node that would become the name of a node that does not exist."""
    if not option.strip(", "):
        raise InputError("--node is empty. Was it meant to come from a variable that is not set?")
    if re.search(r"[][{}]", _PLACEHOLDER.sub("", option)):
        raise InputError(
            f"--node={option} is not understood. Write each name in full, with commas between them. "
            "The only placeholders are {file} and {folder}."
        )


def is_same_host(one: str, other: str) -> bool:
    """Whether the names differ only in case, or in how much of the domain they have. `N1` is `n1.example.org`."""
    shorter, longer = sorted((_labels(one), _labels(other)), key=len)
    return longer[: len(shorter)] == shorter


def other_host(node: str, texts: Sequence[str]) -> str | None:
    """Returns the last name in the texts that differs from the node's only in its numbers, as n2 does from n1.

    Returns None if there is none, or if the node's own name comes after it.
    """
    name = node.partition(".")[0]
    if name.isdecimal():
        return None
    shape = r"\d+".join(map(re.escape, re.split(r"\d+", name)))
    found = re.findall(rf"(?<![A-Za-z0-9]){shape}(?![A-Za-z0-9])", "\n".join(texts))
    return found[-1] if found and found[-1] != name else None


def _labels(host: str) -> list[str]:
    name = host.casefold().rstrip(".")
    return [name] if name.partition(".")[0].isdecimal() else name.split(".")  # An IP address has no domain.


class NodeNames:
    """The nodes of one import. A name in the output comes first, then --node, then the host in a shell prompt."""

    def __init__(
        self, option: str | None, paths: Iterable[Path], in_output: Iterable[str], in_prompts: Iterable[str]
    ) -> None:
        """`option` is the value of --node."""
        self._option = option
        in_output, in_prompts = set(in_output), set(in_prompts)
        # A prompt in a container shows the container's name, so prompts add no node to those that the output names.
        named = in_output or (set() if option else in_prompts)
        self._spellings: dict[str, list[str]] = defaultdict(list)
        for name in sorted(named.union(*map(self._given, paths)), key=lambda name: (len(name), name.swapcase())):
            self._spellings[_labels(name)[0]].append(name)
        self._named = sorted({self._shortest(name) for name in named})

    def canonical(self, host: str) -> str:
        """Returns the one name of this host's node. Raises Unreadable if it could be either of two nodes."""
        alike = [name for name in self._spellings.get(_labels(host)[0], []) if is_same_host(name, host)]
        if different := [name for name in alike if not is_same_host(name, alike[-1])]:
            raise Unreadable(f"{host} could be {different[0]} or {alike[-1]}. Import those two separately")
        return self._shortest(host)

    def other_spellings(self) -> list[tuple[str, str]]:
        """Returns each name that is not its node's, with the node's name."""
        names = (name for spellings in self._spellings.values() for name in spellings)
        return [(name, self._shortest(name)) for name in names if self._shortest(name) != name]

    def from_option(self, path: Path) -> list[str]:
        """Returns the nodes that --node gives this file."""
        return [self.canonical(name) for name in self._given(path)]

    def one_node(self, path: Path, line: int, prompt_host: str | None, captions: Sequence[str]) -> str:
        """Returns the node from --node, or else from the prompt, or else the only one that any file names.

        The last two are refused if the file's path or the `captions` above the output mention another node.
        """
        given = self.from_option(path)
        if len(set(given)) > 1:
            raise Unreadable(f"it is about one node, and --node names {len(given)}. Import it separately", line)
        if given:
            return given[0]
        node = self._inferred_node(line, prompt_host)
        if other := other_host(node, [str(path), *captions]):
            raise Unreadable(f"it does not name its node, and may be from {other} and not {node}. {_ADD_NODE}", line)
        return node

    def _inferred_node(self, line: int, prompt_host: str | None) -> str:
        if prompt_host:
            if self.canonical(prompt_host) not in self._named:
                others = listing(self._named)
                raise Unreadable(f"its prompt shows {prompt_host}, and the logs name only {others}. {_ADD_NODE}", line)
            return self.canonical(prompt_host)
        if len(self._named) > 1:
            raise Unreadable(
                f"it does not name its node, and the other files name {len(self._named)}. {_ADD_NODE}", line
            )
        return self._named[0] if self._named else _DEFAULT_NODE

    def prompts_node(self, host: str, captions: Sequence[str]) -> str | None:
        """Returns the host in a prompt, unless a later caption mentions another node."""
        return None if other_host(host, captions) else host

    def is_named(self, host: str) -> bool:
        return self.canonical(host) in self._named

    @property
    def has_names(self) -> bool:
        """Whether any file names a node."""
        return bool(self._named)

    def default_nodes(self, path: Path) -> list[str]:
        """Returns the nodes of an import in which no figure and no hardware belongs to a particular node."""
        return list(dict.fromkeys(self.from_option(path))) or self._named or [_DEFAULT_NODE]

    def _shortest(self, host: str) -> str:
        return next((name for name in self._spellings.get(_labels(host)[0], []) if is_same_host(name, host)), host)

    def _given(self, path: Path) -> list[str]:
        folder = ARCHIVE_SUFFIX.sub("", path.absolute().parent.name)
        parts = {"file": path.name.removesuffix(".gz").rsplit(".", 1)[0], "folder": folder}
        text = _PLACEHOLDER.sub(lambda found: parts[found[1]], self._option or "")
        return [name.strip() for name in text.split(",") if name.strip()]
