"""What a format must provide, so that `reading` can find and parse it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_fabric.importers.model import Content


class Reader(ABC):
    """Parses one format of text, line by line.

    Each process that wrote to a file gets its own reader. The reader sees other tools' lines too, and ignores them.
    """

    def __init__(self, notes: list[str] | None = None) -> None:
        """`notes` collects remarks about lines that were recognised but not used."""
        self._notes = [] if notes is None else notes

    @abstractmethod
    def feed(self, number: int, line: str, is_whole: bool = True) -> bool | None:
        """Reads one line, and raises Unreadable if it is damaged. `is_whole` is false if it may be cut short.

        Returns True if the line is part of this format's output. Lines that no reader claims get a note.
        """

    @abstractmethod
    def finish(self) -> list[Content]:
        """Returns all that was found, at the end of the file."""

    def feed_prefix(self, number: int, prefix: str) -> None:  # noqa: B027 - only a job's log needs the time stamps
        """Reads what a launcher or a logger wrote before the line that `feed` is given next."""

    def feed_omission(self, number: int) -> None:  # noqa: B027 - most formats show by themselves that lines are missing
        """Called before `feed` for a line such as `...`, if it follows a line that this reader claimed."""

    def job_formats(self) -> list[str]:
        """Returns the formats in which it has found a job of several ranks. Any rank may print why that failed."""
        return []

    def feed_failure_of_other_rank(self, number: int, line: str) -> bool | None:
        """Reads another process's line that matches `TextOutput.failure`, and returns True if it reports that."""
        return False


class FileReader(ABC):
    """Reads lines that any process in the file may print about a run, such as NCCL's debug messages."""

    @abstractmethod
    def feed(self, number: int, line: str) -> bool:
        """Reads one whole line, and returns whether it is of this kind."""

    @abstractmethod
    def add_to(self, contents: list[Content]) -> None:
        """Adds what it read to the runs that the other readers found."""


@dataclass(frozen=True)
class TextOutput:
    """A tool's text. No reader sees a process's lines until one of them has some format's `opening` or `marks`."""

    reader: type[Reader]
    opening: str | None = None
    """A pattern for the start of any line that the output may begin with."""
    marks: tuple[str, ...] = ()
    """Strings that identify the output wherever they are in a line. A line that has one counts as read."""
    failure: str | None = None
    """A pattern for what any rank may print when the job fails."""
    labels: str | None = None
    """A pattern for the start of its own lines that look as if they began with a host, such as `step: 1`."""
    file_reader: type[FileReader] | None = None


@dataclass(frozen=True)
class JsonOutput:
    """A tool's JSON object."""

    parse: Callable[[dict[str, Any], int, list[str]], Content]
    """Takes the object, the number of its first line, and the file's notes."""
    first_keys: tuple[str, ...]
    """The keys that the object may begin with."""
    signature: str
    """A pattern that tells this tool's JSON from other programs', even if it is cut off."""


@dataclass(frozen=True)
class XmlOutput:
    """A tool's XML document."""

    parse: Callable[[bytes], list[Content]]
    """Takes the document in UTF-8. The lines in its results and errors count from the start of the document."""
    root: str
    """The name of the root element."""


@dataclass(frozen=True)
class Format:
    """One tool, and the kinds of output that are read from it."""

    title: str
    """How an error names it, after "expected the output of"."""
    text: TextOutput | None = None
    json: JsonOutput | None = None
    xml: XmlOutput | None = None
